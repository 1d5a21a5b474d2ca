"""result.json's digest changes with what validation scores, and with nothing else."""

import pytest
from helpers import launch, result_of, run_main

import train_mlm
import train_mup
import train_ul2
from lmsprint.tasks import validation

SAME = "--seed 1 --batch_size 192 --num_layers 1", "--grad_accum_per_device 16"
OTHER = {
    train_mlm: ["--valid_length 32", "--valid_tokens 500"],
    train_mup: ["--row_length 32", "--valid_tokens 500"],
    train_ul2: ["--row_length 32", "--denoisers R:3:0.1@1 S:0.5@2", "--denoisers R:3:0.15 S:0.5"],
}


def words_for(script, shard_folder):
    more = "--denoisers R:3:0.15@1 S:0.5@2" if script is train_ul2 else ""
    return f"--preset smoke --num_steps 0 --export false {more} --train_data {shard_folder}".split()


@pytest.mark.parametrize("script", OTHER)
@pytest.mark.slow
def test_it_follows_what_is_scored(script, shard_folder, tmp_path):
    def digest(flags=""):
        words = *words_for(script, shard_folder), *flags.split(), "--overwrite_output_dir"
        run_main(script, *words, "--output_dir", tmp_path)
        return result_of(tmp_path)["validation_digest"]

    usual = digest()
    assert {digest(flags) for flags in SAME} == {usual}
    assert len({usual, *map(digest, OTHER[script])}) == 1 + len(OTHER[script])


def test_an_edit_to_the_masking_changes_it(smoke, finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MASK_RATE", 0.1)
    run_main(train_mlm, *smoke, "--num_steps", 0, "--export", "false", "--output_dir", tmp_path)
    assert result_of(tmp_path)["validation_digest"] != result_of(finished_run)["validation_digest"]


@pytest.mark.slow
@pytest.mark.parametrize("script", OTHER)
def test_it_is_the_same_on_three_ranks(script, shard_folder, tmp_path):
    words = *words_for(script, shard_folder), "--output_dir"
    run_main(script, *words, tmp_path / "one")
    launch(f"{script.__name__}.py", *words, tmp_path / "three", ranks=3)
    one, three = (result_of(tmp_path / name)["validation_digest"] for name in ("one", "three"))
    assert one == three
