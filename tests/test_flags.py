import inspect
import json
import re
import subprocess
import sys
from dataclasses import dataclass

import pytest
from helpers import refusal, run_main
from store import current_commands

import finetune
import finetune_decoder
import predict
import prepare
import train_mlm
import train_mup
import train_ul2
from lmsprint.errors import InputError
from lmsprint.flags import Command
from lmsprint.help import HEADINGS, _field_comments, comments
from train_mlm import configure


def test_groups_equals_signs_booleans_and_lists():
    words = """--train.num_steps 5 --model.model_dim=64 --compile false --unet --train_data a b
        --valid_tokens 1e3"""
    flags, config = configure(words.split())
    assert (flags.num_steps, flags.compile, flags.train_data, flags.valid_tokens) == (
        5,
        False,
        ("a", "b"),
        1000,
    )
    assert (config.model_dim, config.unet, flags.preset) == (64, True, "cpu")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("flag", [[], ["--config"]])
def test_flags_override_a_config_file(tmp_path, flag, encoding):
    path = tmp_path / "my config.json"
    content = {
        "preset": "smoke",
        "train": {"seed": 3},
        "model.unet": False,
        "num_steps": 7,
        "save_every": None,
    }
    path.write_text(json.dumps(content), encoding)
    flags, config = configure([*flag, str(path), "--num_steps", "9"])
    assert (flags.preset, flags.seed, flags.num_steps, flags.save_every, config.unet) == (
        "smoke",
        3,
        9,
        None,
        False,
    )


def test_kberts_command_carries_over():
    words = """--preset base --train.input_bin t_*.bin --train.input_valid_bin v_*.bin
        --train.max_length 4096 --train.warmup_steps 10 --train.cooldown_steps 20
        --train.grad_accum_per_device 4 --train.lr_head None --train.max_epochs 2
        --train.muon_momentum_warmup_steps 300 --model.tokenizer_uri a/b --model.logit_softcap 30"""
    flags, config = configure(words.split())
    assert (flags.train_data, flags.valid_data, flags.tokenizer) == (
        ("t_*.bin",),
        ("v_*.bin",),
        "a/b",
    )
    assert (config.global_window, config.logit_softcap, flags.warmup_steps) == (4096, 30, 10)


def test_a_learning_rate_means_adamw_and_says_so(capsys):
    flags, _ = configure(["--lr", "3e-4"])
    assert not flags.uses_muon and flags.lr_of("embedding") == flags.lr_of("hidden") == 3e-4
    assert "means AdamW" in capsys.readouterr().err


def test_flags_do_what_they_say_or_say_that_they_do_nothing(capsys):
    words = "--mask_prob 0.15 --tie_head false --lr_head 0 --max_length 64 --layer_pattern L"
    flags, _ = configure(words.split())
    assert (flags.mask_prob_end, flags.lr_of("head")) == (0.15, 0)
    assert "--global_window has no effect" in capsys.readouterr().err
    assert configure(["--preset", "base", "--mask_prob", "0.3"])[0].mask_prob_end == 0.12


def test_help_explains_every_flag_with_the_presets_default(capsys):
    with pytest.raises(SystemExit) as stop:
        configure(["--help", "--preset", "base"])
    lines = [
        line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  --")
    ]
    assert stop.value.code == 0 and ["--batch_size", "393216"] in [line[:2] for line in lines]
    assert all(len(line) > 2 or line[1].startswith("--") for line in lines)


def help_sections(capsys, command):
    with pytest.raises(SystemExit):
        command.exit_if_help(["--help"])
    found = re.findall(r"^(.+):\n((?:  --.*\n)+)", capsys.readouterr().out, re.MULTILINE)
    return {heading: re.findall(r"^  --(\w+)", lines, re.MULTILINE) for heading, lines in found}


@pytest.mark.parametrize(
    "script", [train_mlm, train_ul2, train_mup, finetune, finetune_decoder, predict, prepare]
)
def test_help_opens_with_the_most_used_flags_and_shows_each_flag_once(script, capsys):
    command = script.COMMAND
    sections = help_sections(capsys, command)
    heading, first = next(iter(sections.items()))
    assert heading == "Most used" and first == command.common.split() and 8 <= len(first) <= 12
    shown = [name for names in sections.values() for name in names]
    assert sorted(shown) == sorted({*command.known, *command.all_aliases})
    last = [f"{original.name}'s names" for original in command.originals] or ["Other names"]
    assert list(sections)[-len(last) :] == last


def test_help_groups_flags_by_subject(capsys):
    sections = help_sections(capsys, train_mlm.COMMAND)
    expected = {
        "This command's own": "mask_prob",
        "Data": "train_bpe",
        "Length and batch": "epochs",
        "Optimizer and learning-rate schedule": "muon_momentum",
        "The speedrun's model": "qk_norm",
        "Tricks that the speedrun's model leaves off": "value_residual",
        "Other families' settings": "rope_kept",
        "Running, saving and logging": "keep_checkpoints",
        "KBERT's names": "input_bin",
    }
    assert [heading for heading, name in expected.items() if name not in sections[heading]] == []
    flags = {name for command in current_commands().values() for name in command.known}
    assert set(" ".join(HEADINGS.values()).split()) <= flags


def test_a_flag_that_a_user_adds_is_shown_with_its_neighbours(capsys):
    @dataclass
    class Edited:
        copy_tokens: bool = True  # known
        new_layer: bool = False  # beside it

        apart: int = 0  # after a blank line

    assert help_sections(capsys, Command("", {"model": Edited})) == {
        "This command's own": ["apart"],
        "The speedrun's model": ["copy_tokens", "new_layer"],
    }


def test_a_flag_that_a_subclass_declares_again_has_the_subclasses_help(capsys):
    with pytest.raises(SystemExit):
        run_main(finetune, "--task", "gpt", "--help")
    assert re.search(r"^  --train_data .*Megatron", capsys.readouterr().out, re.MULTILINE)


def test_help_is_any_comment_on_a_fields_lines_or_just_above():
    # fmt: off
    @dataclass
    class Odd:
        """A docstring.
        tight: int = 0  # no help"""

        tight:int=0#no spaces
        text: str = "a  # b"  # the real one
        # Above it,
        # on two lines.
        above: int = 0
        # A heading.
        wrapped: tuple[  # begins here
            int, ...
        ] = ()  # and ends here
        linted: int = 0  # type: ignore[misc]  # for people
        bare: int = 0
    # fmt: on

    assert comments(Odd) == {
        "tight": "no spaces",
        "text": "the real one",
        "above": "Above it, on two lines.",
        "wrapped": "begins here and ends here",
        "linted": "for people",
        "bare": "",
    }


@pytest.mark.parametrize("width", [20, 320])
def test_every_flag_has_its_own_help_however_the_source_is_wrapped(width):
    """Class by class, so that no flag can borrow its help from a base."""
    groups = {
        group for command in current_commands().values() for group in command.classes.values()
    }
    classes = list({base for group in groups for base in group.__mro__[:-1]})
    sources = [inspect.getsource(cls) for cls in classes]
    ruff = sys.executable, "-m", "ruff", "format", "--line-length", str(width), "-"
    whole = subprocess.check_output(ruff, input="#---\n".join(sources), text=True)
    wrapped = whole.split("# ---\n")
    for cls, before, after in zip(classes, sources, wrapped, strict=True):
        helps = _field_comments(before)
        assert inspect.get_annotations(cls).keys() - helps.keys() <= {"_"}, cls  # `_: KW_ONLY`
        assert _field_comments(after) == helps


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--num_step 5", "did you mean --num_steps"),
        ("--model.seed 5", "did you mean --train.seed"),
        ("--num_steps", "needs a value"),
        ("--num_steps -1", "0 or more"),
        ("--num_steps 1.5", "whole number"),
        ("--num_steps 1 2", "one value"),
        ("--lr_hidden nan", "a number"),
        ("--compile maybe", "true, false"),
        ("--preset huge", "smoke, cpu, gpu, base"),
        ("--batch_size 0", "greater than 0"),
        ("--batch_size 1000", "multiple of --row_length"),
        ("--row_length 2", "at least 3"),
        ("--num_layers 0", "must be positive"),
        ("--num_attention_heads 7", "does not divide"),
        ("--layer_pattern LX", "letters L and G"),
        ("--mask_prob 0.9 --keep_replace_prob 0.1", "at most 1"),
        ("--mask_prob_end 0 --keep_replace_prob_end 0", "above 0"),
        ("--cooldown_fraction 2", "from 0 to 1"),
        ("--ramp_fraction 2", "from 0 to 1"),
        ("--ramp_fraction 0", "greater than 0"),
        ("--depth 0", "greater than 0"),
        ("--adam_beta2 1", "less than 1"),
        ("--encoding klingon", "is unknown"),
        ("--epochs 1 --num_steps 5", "conflict"),
        ("--lr 1e-3 --lr_hidden 0.02", "conflict"),
        ("--lr 1e-3 --optimizer muon", "means AdamW"),
        ("--tokenizer a --tokenizer_uri b", "conflict"),
        ("--base_model x --model_dim 64", "conflict"),
        ("--model.head_dropout 0.5", "no meaning here"),
        ("--vocab_size 100", "--train_bpe"),
        ("missing.json", "cannot read the config file"),
    ],
)
def test_impossible_flags_get_one_message(capsys, words, expected):
    assert expected in refusal(capsys, train_mlm, *words.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [('{\n"a": }', "line 2"), ("[1]", "one JSON object"), ('{"sed": 1}', "--seed")],
)
def test_a_bad_config_file_is_named(capsys, tmp_path, text, expected):
    (tmp_path / "bad.json").write_text(text)
    message = refusal(capsys, train_mlm, tmp_path / "bad.json")
    assert "bad.json" in message and expected in message


@pytest.mark.parametrize("recipe", [train_mlm, train_ul2, train_mup])
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--lr_head 0.1", "--lr_head has no effect"),
        ("--learning_rate 0.001 --muon_momentum 0.9", "--muon_momentum has no effect"),
        ("--optimizer adamw", "--lr_hidden suits muon"),
        ("--optimizer adamw --lr_hidden 0.001", None),
    ],
)
def test_flags_that_would_mislead_get_a_warning(recipe, words, expected, capsys):
    recipe.configure(words.split())
    said = capsys.readouterr().err
    assert expected in said if expected else "warning" not in said


def test_a_config_file_that_is_not_unicode_is_named_and_not_printed(tmp_path):
    (tmp_path / "a.json").write_bytes('{\n"output_dir": "café"}'.encode("cp1252"))
    with pytest.raises(InputError, match=r"line 2 is not UTF-8; save it as UTF-8$"):
        configure([str(tmp_path / "a.json")])
