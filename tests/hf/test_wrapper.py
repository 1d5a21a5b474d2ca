"""Our own architecture in transformers, and in the libraries that build on it."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import random_model
from torch.testing import assert_close

from lmsprint.hf import exports, loading
from lmsprint.tasks.denoisers import with_control_tokens
from lmsprint.tasks.heads import TaskHead, with_head
from model import unpadded_batch, with_source

RESULT = {"parameters": 1, "tokens": 1}
IDS = torch.randint(4, 300, (3, 12), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 12, [0] * 5 + [1] * 7, [1, 1, 0, 1, 1] + [0] * 7])


def export(folder, tokenizer, task=None, **settings):
    sizes = dict(vocab_size=512, num_layers=2, layer_pattern="LG", local_window=3, neighbours=1)
    model = random_model(**sizes | settings, head_bias=True)
    if task:
        with_head(model, task)
    exports.write(folder, model, tokenizer, RESULT, {})
    return model


def load(folder, head="", **settings):
    auto = getattr(transformers, f"AutoModel{head}")
    return auto.from_pretrained(folder, trust_remote_code=True, **settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    export(path := tmp_path_factory.mktemp("wrapped"), tokenizer)
    return path


@pytest.mark.parametrize("tuned", [None, TaskHead("classify", 64, ("a", "b", "c"))])
def test_each_class_gets_a_new_head_of_the_asked_size(tuned, tokenizer, tmp_path):
    export(tmp_path, tokenizer, tuned)
    hidden = load(tmp_path)(IDS).last_hidden_state
    for head, name, features in [
        ("ForSequenceClassification", "classifier", hidden.mean(dim=1)),
        ("ForTokenClassification", "classifier", hidden),
        ("ForQuestionAnswering", "qa_outputs", hidden),
    ]:
        model = load(tmp_path, head, num_labels=5)
        out, layer = model(IDS), getattr(model, name)
        logits = out.logits if "logits" in out else torch.stack(out[:2], dim=2)
        assert logits.shape[-1] == (2 if name == "qa_outputs" else 5)
        assert 0.01 < layer.weight.std() < 0.03 and not layer.bias.any()
        assert_close(logits, layer(features))
        model.save_pretrained(tmp_path / head)
        tokenizer.save(tmp_path / head)
        assert_close(load(tmp_path / head, head)(IDS)[0], out[0])
        ours = exports.document_logits(loading.load_model(str(tmp_path / head))[0], IDS[0])
        assert_close(ours.squeeze(0), logits[0])
    if tuned:
        with pytest.raises(ValueError, match="predicts no tokens"):
            load(tmp_path, "ForMaskedLM")


def test_the_loss_follows_the_labels(folder):
    def run(labels, size):
        return load(folder, "ForSequenceClassification", num_labels=size)(IDS, labels=labels)

    out = run(numbers := torch.tensor([0.5, -1.0, 7.0]), 1)
    assert_close(out.loss, F.mse_loss(out.logits[:, 0], numbers))
    out = run(sets := torch.eye(3), 3)
    assert_close(out.loss, F.binary_cross_entropy_with_logits(out.logits, sets))
    out = run(classes := torch.tensor([2, 0, 1]), 3)
    assert_close(out.loss, F.cross_entropy(out.logits, classes))


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_hidden_states_and_embeddings_as_input(folder, pooling):
    model = load(folder, "ForSequenceClassification")
    model.model.task = TaskHead("classify", 0, ("any",), pooling)
    plain, out = model(IDS, MASK), model(IDS, MASK, output_hidden_states=True)
    assert plain.hidden_states is None and len(out.hidden_states) == 3
    assert_close(out.logits, plain.logits)
    assert_close(out.hidden_states[-1], load(folder)(IDS, MASK).last_hidden_state)
    x, first = model.get_input_embeddings()(IDS).detach().requires_grad_(), model.model.blocks[0]
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    seen = []
    (logits,) = model(attention_mask=MASK, inputs_embeds=x, return_dict=False)
    assert_close(logits, plain.logits)
    assert_close(seen[0], out.hidden_states[0][MASK.bool()])
    logits.sum().backward()
    assert x.grad[MASK == 1].any() and not x.grad[MASK == 0].any()


@pytest.mark.parametrize(
    "given", [{"position_ids": IDS}, {"token_type_ids": IDS}, {"output_attentions": True}, {"x": 1}]
)
def test_no_argument_is_swallowed(folder, given):
    for head in ("", "ForMaskedLM", "ForTokenClassification"):
        with pytest.raises(TypeError, match=f"does not support {next(iter(given))}"):
            load(folder, head)(IDS, **given)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", [400, 520])
def test_the_vocabulary_can_be_resized(tied, size, tokenizer, tmp_path):
    export(tmp_path, tokenizer, tie_head=tied)
    model = load(tmp_path, "ForMaskedLM")
    before = model(IDS).logits
    model.resize_token_embeddings(size)
    model.save_pretrained(tmp_path / "again")
    again = load(tmp_path / "again", "ForMaskedLM")
    assert_close(again(IDS).logits[..., :400], before[..., :400])
    assert again(torch.tensor([[size - 1]])).logits.shape == (1, 1, size)


def test_checkpointing_runs_blocks_again_for_the_same_gradients(folder):
    model, calls, grads = load(folder, "ForMaskedLM").train(), [], []
    model.model.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(2):
        grads.append(torch.autograd.grad(model(IDS, MASK, labels=IDS).loss, model.parameters()))
        model.gradient_checkpointing_enable()
    assert len(calls) == 3
    assert_close(*grads)


@pytest.mark.parametrize("targets", [["value"], ["query", "up"], "all-linear"])
def test_peft_trains_and_saves_lora_with_the_new_head(folder, targets, tmp_path):
    import peft

    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=targets)
    model = peft.get_peft_model(load(folder, "ForSequenceClassification", num_labels=3), settings)
    model(input_ids=IDS, attention_mask=MASK, labels=torch.arange(3)).loss.backward()
    moving = {k: p for k, p in model.named_parameters() if p.requires_grad and "lora_A" not in k}
    assert any("classifier" in name for name in moving) and len(moving) > 2
    for param in moving.values():
        assert param.grad.any()
        param.data -= param.grad
    expected = model(input_ids=IDS, attention_mask=MASK).logits
    model.save_pretrained(tmp_path)
    base = load(folder, "ForSequenceClassification", num_labels=3)
    merged = peft.PeftModel.from_pretrained(base, tmp_path).merge_and_unload()
    assert_close(merged(IDS, MASK).logits, expected)


@pytest.mark.slow
def test_onnxruntime_gives_the_same_on_other_shapes(tokenizer, tmp_path):
    """One export, as that is slow, gives a pooled head's logits and every token's states."""
    import onnxruntime

    export(tmp_path, tokenizer, TaskHead("classify", 64, ("a", "b")), kv_heads=1)
    model = load(tmp_path, "ForSequenceClassification", output_hidden_states=True)
    free = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(model, (IDS, MASK), dynamic_shapes=(free, free))
    # Reading a tensor on the host would leave a symbol of its own, or an operator of ours.
    assert len(program.range_constraints) == 2 and "lmsprint_" not in program.graph_module.code
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session, traced = onnxruntime.InferenceSession(tmp_path / "model.onnx"), program.module()
    for shape in [(1, 1), (1, 5), (4, 150)]:
        ids = torch.randint(300, shape, generator=torch.Generator().manual_seed(0))
        mask = ((ids > 60) | (ids == ids.max(dim=1, keepdim=True).values)).long()
        expected = model(ids, mask)
        out = session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy()})
        flat = [expected.logits, *expected.hidden_states]
        assert_close(list(map(torch.from_numpy, out)), flat, atol=1e-4, rtol=0)
        assert_close(traced(ids, mask), expected, atol=1e-4, rtol=0)


def test_an_encoder_decoder_that_copies_gives_our_logits_in_beam_search(tokenizer, tmp_path):
    settings = dict(causal=True, encoder_layers=1, copy_tokens=True, previous_token=True)
    ours = export(tmp_path, with_control_tokens(tokenizer, 2, False), **settings, local_cross=False)
    theirs = load(tmp_path, "ForSeq2SeqLM")
    asked = dict(return_dict_in_generate=True, output_logits=True, max_new_tokens=4, num_beams=2)
    out = theirs.generate(IDS, attention_mask=MASK, **asked)
    for ids, real, written, beams in zip(IDS, MASK, out.sequences, out.beam_indices, strict=True):
        source = unpadded_batch(ids[real.bool()], real.sum()[None])
        batch = unpadded_batch(written[:4], torch.tensor([4]))
        found = torch.stack([step[beam] for step, beam in zip(out.logits, beams, strict=True)])
        assert_close(found, ours.logits(ours(with_source(batch, source, batch.tokens * 0))))
    hidden = theirs.get_encoder()(IDS).last_hidden_state
    assert hidden.shape == (3, 12, 32)
    with pytest.raises(ValueError, match="lacks token_values"):
        theirs(encoder_outputs=(hidden,), decoder_input_ids=IDS)
