"""What an edit to the recipe or to a block may rely on."""

import pytest
import torch
from helpers import as_batches, losses, random_rows, run_main

import finetune
import finetune_decoder
import model
from lmsprint.decoders.settings import SizeFlags, architecture
from lmsprint.decoders.sharded_adamw import ShardedAdamW
from lmsprint.decoders.stage import Stage
from lmsprint.training.checkpoint import checksum


@pytest.fixture
def tune(llama, shard_folder):
    return [
        "--task", "gpt", "--preset", "smoke", "--base_model", llama, "--train_data", shard_folder,
        "--num_steps", 2, "--export", "false",
    ]  # fmt: skip


def test_a_term_added_to_the_loss_stays_out_of_val_loss(tune, tmp_path, monkeypatch):
    run_main(finetune, *tune, "--output_dir", tmp_path / "a")
    plain = finetune_decoder.Decoder.training_loss

    def with_a_term(self, hidden, batch):
        return plain(self, hidden, batch) + 0.7 * batch.target_weight.sum()

    monkeypatch.setattr(finetune_decoder.Decoder, "training_loss", with_a_term)
    run_main(finetune, *tune, "--output_dir", tmp_path / "b")
    assert losses(tmp_path / "b")[1][1] == pytest.approx(losses(tmp_path / "a")[1][1] + 0.7)
    assert losses(tmp_path / "b", "val_loss") == losses(tmp_path / "a", "val_loss")


def test_a_layer_reaches_the_token_ids(tune, tmp_path, monkeypatch):
    looked_up, seen = [], []
    embed, forward = model.Transformer.embed, model.Block.forward

    def noting_embed(self, batch, *more):
        looked_up.append(batch.tokens)
        return embed(self, batch, *more)

    def noting_forward(self, x, context, *more):
        seen.append(torch.equal(context.tokens, looked_up[-1]))
        return forward(self, x, context, *more)

    monkeypatch.setattr(model.Transformer, "embed", noting_embed)
    monkeypatch.setattr(model.Block, "forward", noting_forward)
    run_main(finetune, *tune, "--output_dir", tmp_path)
    assert len(seen) > 6 and all(seen)


def test_optimizer_state_of_other_shapes_resumes(tune, tmp_path, monkeypatch):
    state, extra = ShardedAdamW.state, {"w/rows": torch.rand(5, 1), "w/count": torch.tensor(3.0)}
    monkeypatch.setattr(ShardedAdamW, "state", lambda self: state(self) | extra)
    run_main(finetune, *tune, "--output_dir", tmp_path, "--exit_steps", 1)
    saved, extra = checksum(extra), {name: torch.zeros_like(x) for name, x in extra.items()}
    run_main(finetune, *tune, "--output_dir", tmp_path)
    assert checksum(extra) == saved


def test_a_growing_batch_takes_only_the_passes_that_it_needs(tune):
    words = *tune, "--micro_batch_size", 1, "--global_batch_size", 3, "--num_steps", 4
    flags, config = finetune_decoder.configure([*map(str, words), "--rampup_batch_size", *"112"])
    task, known = finetune_decoder.read_task(flags, config)
    flags, world = (
        finetune_decoder.in_tokens(flags, 128),
        finetune_decoder.World(torch.device("cpu")),
    )
    steps = finetune_decoder.Tuner(flags, config, task, known, world).steps(0)
    assert [len(batches) for _, batches in steps] == [1, 2, 3, 3]


def test_a_micro_batchs_number_is_read_before_fsdp_moves_it_to_the_device():
    """FSDP2's hook moves every tensor among the arguments. A meta tensor cannot be read."""
    stage = Stage(architecture(SizeFlags("llama2", 1, 16, 2), None, 64)).to_empty(device="cpu")
    for param in stage.parameters():
        param.data.normal_(generator=torch.Generator().manual_seed(0))
    stage.batches = as_batches(random_rows([5, 9]), 1)

    def moved(x):
        return x.to("meta") if isinstance(x, torch.Tensor) else x

    stage.register_forward_pre_hook(
        lambda _, args, named: (tuple(map(moved, args)), {k: moved(v) for k, v in named.items()}),
        prepend=True,
        with_kwargs=True,
    )
    number = torch.ones(1)
    assert stage(number, number=number) == stage(None, batch=stage.batches[1])
