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
    hub_here, chat_model, status, capsys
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
    assert "taken to have no" not in capsys.readouterr().err


def test_a_mirrors_bare_404_means_absent(hub_here, chat_model):
    hub_here.status = 404
    assert model_file(chat_model, "chat_template.jinja") is None


def test_offline_by_choice_a_file_never_asked_for_is_named(chat_model, capsys):
    download(chat_model, "tokenizer.json", "")
    constants.HF_HUB_OFFLINE = True
    assert load_decoder_tokenizer(chat_model).template is None
    assert "taken to have no chat_template.jinja" in capsys.readouterr().err
    with pytest.raises(InputError, match="cannot be reached"):
        model_file(chat_model, "config.json")


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_says_to_log_in(hub_here, chat_model, status):
    hub_here.status = status
    for fetch in (load_decoder_tokenizer, lambda name: model_file(name, "config.json")):
        with pytest.raises(InputError, match="log in with `hf auth login`"):
            fetch(chat_model)
