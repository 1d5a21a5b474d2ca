import errno
import os

import pytest
import torch
from safetensors import SafetensorError

from lmsprint import files
from lmsprint.errors import RunError
from lmsprint.training import checkpoint


def test_state_of_any_shape_and_dtype_comes_back(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    state = {
        "a/rows": matrix[:, :1], "a/turned": matrix.T, "a/count": torch.tensor(7),
        "a/none": torch.empty(0, 4), "a/narrow": matrix.bfloat16(),
        "a/spread": torch.ones(1).expand(5),
    }  # fmt: skip
    checkpoint.save(tmp_path, state, {"step": 1}, 1)
    torch.testing.assert_close(checkpoint.load_newest(tmp_path)[0], state, atol=0, rtol=0)


@pytest.mark.slow
def test_a_progress_past_the_headers_limit_is_saved_and_checked(tmp_path, capsys):
    progress = {"step": 2, "best": "0" * 10**8}
    checkpoint.save(tmp_path, {"a": torch.ones(2)}, {"step": 1}, 2)
    path = checkpoint.save(tmp_path, {"a": torch.ones(2)}, progress, 2)
    tensors, loaded = checkpoint.load_newest(tmp_path)
    assert (list(tensors), loaded == progress) == (["a"], True)
    with path.open("r+b") as file:
        file.seek(10**7)
        file.write(b"1")
    assert checkpoint.load_newest(tmp_path)[1] == {"step": 1}
    assert "is damaged" in capsys.readouterr().err
    path.unlink()


@pytest.mark.parametrize(
    ("error", "full"),
    [
        (SafetensorError("Error while serializing: header too large"), False),
        (OSError(errno.EACCES, os.strerror(errno.EACCES)), False),
        (SafetensorError("I/O error: No space left on device (os error 28)"), True),
    ],
)
def test_only_a_full_disk_is_blamed_on_the_disk(tmp_path, error, full):
    with pytest.raises(RunError) as raised, files.atomically(tmp_path / "a"):
        raise error
    assert ("free some space" in str(raised.value)) == full


def test_a_result_of_88_mb_is_read_but_no_such_settings(tmp_path):
    (path := tmp_path / "result.json").write_text('{"steps": 1' + " " * 88_000_000 + "}")
    assert files.read_json(path) == {"steps": 1}
    with pytest.raises(ValueError, match="has over"):
        files.read_json(path := path.rename(tmp_path / "config.json"))
    path.unlink()
