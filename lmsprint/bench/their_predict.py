"""predict.py's work, as a careful user of transformers would write it: texts are sorted by length
and padded in batches. It imports nothing of ours, so that its start-up is transformers' own.

    python their_predict.py classes|tags|generation MODEL TEXTS fp32|bf16 NEW_TOKENS
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

BATCH = {"cpu": 32, "cuda": 256}  # texts
HEADS = dict(classes="SequenceClassification", tags="TokenClassification", generation="CausalLM")
Answers = Iterator[dict[str, Any]]


def classes(model: Any, batch: Any) -> Answers:
    labels, logits = model.config.id2label, model(**batch).logits.float()
    if len(labels) == 1:  # such as a reranker
        yield from ({"score": score} for score in logits[:, 0].tolist())
        return
    for probs in logits.softmax(dim=1).tolist():
        scores = {labels[i]: p for i, p in enumerate(probs)}
        yield {"label": max(scores, key=scores.__getitem__), "scores": scores}


def tags(model: Any, batch: Any) -> Answers:
    """A word has the tag of its first token."""
    scores, best = model(**batch).logits.float().softmax(dim=2).max(dim=2)
    for encoding, ids, own in zip(batch.encodings, best.tolist(), scores.tolist(), strict=True):
        found: list[dict[str, Any]] = []
        last_word, open_label = None, ""
        for word, i, score in zip(encoding.word_ids, ids, own, strict=True):
            if word in (None, last_word):
                continue
            place, _, label = model.config.id2label[i].partition("-")
            if label and (place == "B" or label != open_label):
                start, _ = encoding.word_to_chars(word)
                found.append({"label": label, "start": start, "score": score})
            if label:
                found[-1]["end"] = encoding.word_to_chars(word)[1]
            last_word, open_label = word, label
        yield {"entities": found}


def generation(model: Any, batch: Any, tokenizer: Any, new_tokens: int) -> Answers:
    ids = model.generate(
        **batch, max_new_tokens=new_tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id
    )
    new = ids[:, batch.input_ids.shape[1] :]
    return ({"text": text} for text in tokenizer.batch_decode(new, skip_special_tokens=True))


@torch.inference_mode()
def main(task: str, name: str, path: str, precision: str, new_tokens: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    auto = getattr(transformers, f"AutoModelFor{HEADS[task]}")
    model = auto.from_pretrained(name, dtype=dtype).to(device)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    if task == "generation":
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.eos_token

    start = time.perf_counter()
    texts = Path(path).read_text(encoding="utf-8").splitlines()
    lengths = [len(ids) for ids in tokenizer(texts).input_ids]
    order = sorted(range(len(texts)), key=lengths.__getitem__)
    answers: dict[int, dict[str, Any]] = {}
    for first in range(0, len(texts), BATCH[device]):
        rows = order[first : first + BATCH[device]]
        batch = tokenizer([texts[i] for i in rows], padding=True, return_tensors="pt").to(device)
        if task == "generation":
            found = generation(model, batch, tokenizer, int(new_tokens))
        else:
            found = classes(model, batch) if task == "classes" else tags(model, batch)
        answers.update(zip(rows, found, strict=True))
    for i, text in enumerate(texts):
        print(json.dumps({"input": text} | answers[i]))
    print(f"answered in {time.perf_counter() - start:.3f} s", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
