import pytest
from huggingface_hub import constants
from stand_in_hub import hub_here as hub_here

from lmsprint.decoder_tokenizer import load_decoder_tokenizer
from lmsprint.errors import InputError
from lmsprint.hub import download, model_file

TEMPLATE = "{{ messages[0].content }}"


@pytest.fixture
def chat_model(hub_here, shard_folder):
    hub_here.files["owner/chat/tokenizer.json"] = (shard_folder / "tokenizer.json").read_bytes()
    hub_here.files["owner/chat/chat_template.jinja"] = TEMPLATE.encode()
    return "owner/chat"


@pytest.mark.parametrize("status", [429, 500, 503])
def test_an_outage_is_not_an_absent_template_and_a_full_cache_needs_no_hub(
    hub_here, chat_model, status
):
    download(chat_model, "tokenizer.json", "")
    assert model_file(chat_model, "tokenizer_config.json") is None
    hub_here.status = status
    with pytest.raises(InputError, match=r"chat_template\.jinja .* cannot be reached"):
        load_decoder_tokenizer(chat_model)
    hub_here.status = None
    assert load_decoder_tokenizer(chat_model).template == TEMPLATE
    for hub_here.status, constants.HF_HUB_OFFLINE in [(status, False), (None, True)]:
        assert load_decoder_tokenizer(chat_model).template == TEMPLATE


def test_a_mirrors_bare_404_means_absent(hub_here, chat_model):
    hub_here.status = 404
    assert model_file(chat_model, "chat_template.jinja") is None


@pytest.mark.parametrize("mirror", [False, True])
def test_offline_a_template_that_was_never_cached_is_refused(hub_here, chat_model, mirror):
    hub_here.is_mirror = mirror
    download(chat_model, "tokenizer.json", "")
    assert model_file(chat_model, "tokenizer_config.json") is None
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(InputError, match=r"chat_template\.jinja .* without HF_HUB_OFFLINE"):
        load_decoder_tokenizer(chat_model)
    for constants.HF_HUB_OFFLINE in (False, True):
        assert load_decoder_tokenizer(chat_model).template == TEMPLATE


def test_a_second_template_on_the_hub_is_read(hub_here, chat_model):
    hub_here.files["owner/chat/additional_chat_templates/tool_use.jinja"] = b"With tools"
    assert "With tools" in load_decoder_tokenizer(chat_model).template


@pytest.mark.parametrize("local", ["owner", "owner/other", "owner/chat"])
def test_a_folder_without_the_model_does_not_hide_the_hubs(
    chat_model, local, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / local).mkdir(parents=True)
    assert load_decoder_tokenizer(chat_model).template == TEMPLATE
    (tmp_path / chat_model).mkdir(exist_ok=True)
    (mine := tmp_path / chat_model / "chat_template.jinja").touch()
    assert model_file(chat_model, mine.name).resolve() == mine


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_says_to_log_in(hub_here, chat_model, status):
    hub_here.status = status
    for fetch in (load_decoder_tokenizer, lambda name: model_file(name, "config.json")):
        with pytest.raises(InputError, match="log in with `hf auth login`"):
            fetch(chat_model)
