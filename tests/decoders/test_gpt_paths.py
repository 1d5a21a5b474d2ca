import json

import pytest

import finetune_decoder
from lmsprint.errors import InputError


def test_a_folder_of_splits_means_what_it_does_in_pretraining(llama, tmp_path):
    (data := tmp_path / "data").mkdir()
    for split in ("train", "valid", "test"):
        (data / f"{split}.txt").write_text(f"{split} text\n<|endoftext|>\n" * 50)

    def words_in_each_set(*more):
        flags = "--preset", "smoke", "--load", llama, "--split_on", "<|endoftext|>", *more
        task, _ = finetune_decoder.read_task(*finetune_decoder.configure(list(map(str, flags))))
        sets = [[stream for _, stream in sources] for sources in task.sets.values()]
        texts = ["".join(task.tokenizer.decode(s.read(0, len(s))) for s in own) for own in sets]
        return [[w for w in ("train", "valid", "test", "endof") if w in text] for text in texts]

    assert words_in_each_set("--train_data", data) == [["train"], ["valid"], ["test"]]
    each = "--train_data", data, "--valid_data", data, "--test_data", data
    assert words_in_each_set(*each) == [["train"], ["valid"], ["test"]]
    begun_by_0_1 = {"source": {"corpus.py": ""}, "finished": False, "overwrite": False}
    (tmp_path / "run.json").write_text(json.dumps(begun_by_0_1))
    trained, *_ = words_in_each_set("--train_data", data, "--output_dir", tmp_path)
    assert trained == ["train", "valid", "test"]
    (table := tmp_path / "a.csv").write_text("text~n\n" + "train, twice~1\n" * 50)
    assert words_in_each_set("--train_data", table, "--separator", "~")[0] == ["train"]


def test_a_mistyped_split_on_is_not_taken_for_a_mark(llama):
    words = ["--preset", "smoke", "--load", str(llama), "--task", "gpt", "--train_data", "a.txt"]
    assert finetune_decoder.configure([*words, "--split_on", "Blank"])[0].split_on == "blank"
    with pytest.raises(InputError, match="--split_on takes one of"):
        finetune_decoder.configure([*words, "--split_on", "lines"])
