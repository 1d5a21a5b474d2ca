import pytest
from helpers import refusal

import finetune_decoder
from data import plan_steps
from lmsprint.decoders.steps import in_tokens

NEW = "--preset smoke --data_path text --seq_length 64"


def configure(words):
    return finetune_decoder.configure(f"{NEW} {words}".split())[0]


def test_a_ramp_gives_megatrons_steps():
    """Three increments share 24 samples, so the batch grows after 8, 16 and 24 of them."""
    ramp = "--rampup_batch_size 2 2 24 --global_batch_size 8"
    flags = configure(f"{ramp} --train_samples 50 --lr_warmup_samples 16 --lr_decay_samples 40")
    assert (flags.warmup_steps, flags.lr_decay_iters) == (6, 9)
    assert list(map(len, plan_steps(in_tokens(flags, 64), 999))) == [2, 2, 2, 2, 4, 4, 6, 6, 8, 8]
    for length in (1.0, 20.5, 41.0, 55.0):  # of conversations, which are packed
        packed = in_tokens(flags, length)
        sizes = list(map(len, plan_steps(packed, 999)))
        assert sizes == sorted(sizes) and sizes[-1] * 64 == packed.batch_size


def test_flags_are_honoured_or_reported(capsys):
    flags = configure(
        "--exit_duration_in_mins 5 --wandb_name mine --DDP_impl local --timing_log_level 2 "
        "--no_query_key_layer_scaling --weight_decay_incr_style constant --img_h 224"
    )
    assert (flags.exit_minutes, flags.wandb_name) == (5, "mine")
    assert capsys.readouterr().err.count("no effect here: ") == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--use_post_ln", "is not supported: no family"),
        ("--weight_decay_incr_style cosine", "stays constant"),
        ("--skip_iters 3 4", "no step is left out"),
        ("--wandb_api_key sesame", "wandb login"),
        ("--train_samples 9", "need a --global_batch_size"),
        (f"--train_samples {10**12} --global_batch_size 8", "past the limit"),
        (f"--lora_rank {10**12}", "past the limit"),
        ("--train_samples 9 --train_iters 9", "conflict"),
        ("--rampup_batch_size 2 4 9 --global_batch_size 8", "an increment that leads"),
    ],
)
def test_flags_are_refused_with_the_reason(words, message, capsys):
    assert message in refusal(capsys, finetune_decoder, *f"{NEW} {words}".split())
