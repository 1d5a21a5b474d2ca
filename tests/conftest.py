import gc
import json
import multiprocessing.forkserver
import os
import tempfile

# Set before the libraries read them. Kernels run in Triton's interpreter, and nothing that the
# tests cache lands in the user's folders.
SCRATCH = tempfile.TemporaryDirectory(prefix="lmsprint-tests-")
os.environ["TRITON_INTERPRET"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["LMSPRINT_CACHE"] = f"{SCRATCH.name}/cache"
os.environ["HF_MODULES_CACHE"] = f"{SCRATCH.name}/modules"
os.environ["LMSPRINT_CHECK_IN_PROCESS"] = "1"  # a fresh process for each export takes seconds
# Else the compiler starts helpers and probes, each of which imports torch.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
gc.set_threshold(100_000)  # as in warm-up

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import chats, documents, run_main, write_jsonl, write_records  # noqa: E402
from released import save_decoder  # noqa: E402
from stand_in_hub import StandInHub  # noqa: E402

import prepare  # noqa: E402
import train_mlm  # noqa: E402
from lmsprint.errors import InputError  # noqa: E402
from lmsprint.tokenizer import load_tokenizer  # noqa: E402


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with one at the end."""
    longest = "test_compiled_training", "test_the_masked_lms_counts", "test_the_wheel"
    items.sort(key=lambda item: not item.name.startswith(longest))


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """A process has only one. If bench.py started it, forks would hold the checkout's modules."""
    multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session")
def shard_folder(tmp_path_factory):
    """Three shards of made-up prose, beside their tokenizer."""
    folder = tmp_path_factory.mktemp("corpus")
    text = write_jsonl(folder / "text.jsonl", documents(300))
    run_main(
        prepare, text, "--output_dir", folder / "shards", "--train_bpe", 400, "--shard_tokens", 8000
    )
    return folder / "shards"


@pytest.fixture(scope="session")
def tokenizer(shard_folder):
    return load_tokenizer(str(shard_folder))


@pytest.fixture(scope="session")
def smoke(shard_folder):
    """The flags of a run of a second. Its 5 rows a step divide among no number of ranks."""
    return [
        "--preset", "smoke", "--train_data", shard_folder, "--batch_size", 320, "--window_start", 8,
    ]  # fmt: skip


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, smoke):
    folder = tmp_path_factory.mktemp("finished") / "run"
    run_main(
        train_mlm, *smoke, "--output_dir", folder, "--valid_loss_every", 5, "--target_loss", 100
    )
    assert json.loads((folder / "run.json").read_text())["finished"]
    return folder


@pytest.fixture(scope="session")
def modernbert(tmp_path_factory, tokenizer):
    """A small one that transformers saved, with large random weights and an odd vocabulary."""
    import transformers

    folder = tmp_path_factory.mktemp("modernbert")
    config = transformers.ModernBertConfig(
        vocab_size=tokenizer.size + 3, hidden_size=32, intermediate_size=48, num_hidden_layers=4,
        num_attention_heads=2, local_attention=8,
        pad_token_id=0, cls_token_id=1, sep_token_id=2, bos_token_id=1, eos_token_id=2,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.ModernBertForMaskedLM(config)
    for param in model.parameters():
        param.data += 0.15 * torch.randn_like(param)
    model.save_pretrained(folder)
    tokenizer.save(folder)
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory, tokenizer):
    """Tied, with grouped heads. Its vocabulary is just its tokenizer's."""
    return save_decoder(
        tmp_path_factory.mktemp("llama"), "llama", tokenizer, tie_word_embeddings=True
    )


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("chats") / "chats.jsonl", chats(200))


@pytest.fixture(scope="session")
def from_hub():
    def load(name):
        try:
            return load_tokenizer(name)
        except InputError as error:
            pytest.skip(f"the Hub cannot be reached: {error}")

    return load


@pytest.fixture
def hub_server(tmp_path):
    with StandInHub(tmp_path / "hf-home") as server:
        yield server
