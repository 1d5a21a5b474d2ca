"""The README.md of an export. It holds figures only, and none of the user's text."""

from collections.abc import Mapping
from typing import Any

from lmsprint.hf.configs import head_class
from lmsprint.tokenizer import Tokenizer
from model import Transformer

CARD = """---
library_name: transformers
pipeline_tag: {tag}
tags:
- lmsprint
---

# {title} trained with lmsprint

{parameters:,} parameters, trained on {tokens:,} tokens.

{scores}

```python
{usage}
```

{architecture}
"""
PIPELINE = """from transformers import pipeline

predict = pipeline("{tag}", model="FOLDER_OR_HUB_ID"{trust})
print(predict({example}))"""
BY_CLASS = """from transformers import AutoModel{head}, AutoTokenizer

model = AutoModel{head}.from_pretrained("FOLDER_OR_HUB_ID"{trust})
tokenizer = AutoTokenizer.from_pretrained("FOLDER_OR_HUB_ID"{trust})
inputs = tokenizer({example}, return_tensors="pt")
"""
SPANS = BY_CLASS + "outputs = model(**inputs)\nprint(outputs.start_logits, outputs.end_logits)"
GENERATION = BY_CLASS + "print(tokenizer.decode(model.generate(**inputs)[0]))"


def _scores(result: Mapping[str, Any], names: Mapping[str, str]) -> str:
    """The table of the figures that the run's choices and its training rows flatter least."""
    shown, rows = (result["test"], "test data") if "test" in result else (result, "validation data")
    trivial = shown.get("trivial") or result.get("trivial") or {}
    if "unseen" in shown:
        shown, trivial = shown["unseen"], shown["unseen"].get("trivial") or trivial
        if not shown.keys() & names.keys():
            return f"There is no score, as every row of its {rows} is also in its training data."
        rows += ", without the rows that are also in the training data"
    columns = {"This model": shown} | ({"A trivial answer": trivial} if trivial else {})
    table = [[f"On its {rows}", *columns], ["---"] * (1 + len(columns))]
    for key in (key for key in names if key in shown):
        figures = (own.get(key) for own in columns.values())
        table.append([names[key], *("" if x is None else f"{x:.4f}" for x in figures)])
    return "\n".join(f"| {' | '.join(row)} |" for row in table)


def model_card(
    model: Transformer, tokenizer: Tokenizer, result: Mapping[str, Any], family: str | None
) -> str:
    task = model.task
    if model.encoder:
        title, tag, usage = "An encoder-decoder", "text-generation", GENERATION
        example = repr("A source." if task else "The capital of France is [MASK-0]")
        if "[S2S]" in tokenizer.inner.get_vocab():
            example = f"{'[S2S]' if task else '[NLU]'!r} + {example}"
        names = {"val_loss": "Cross-entropy", "rouge_l": "ROUGE-L", "exact": "Exact match"}
    elif model.config.is_decoder:
        title, tag, usage = "A language model", "text-generation", PIPELINE
        chat = '[{"role": "user", "content": "Name three rivers."}]'
        example = chat if getattr(tokenizer, "template", None) else repr("The river")
        example += ", max_new_tokens=64"
        names = {"val_loss": "Cross-entropy", "perplexity": "Perplexity", "accuracy": "Accuracy"}
    elif task is None:
        title, tag, usage = "A masked language model", "fill-mask", PIPELINE
        example = f'"The capital of France is {tokenizer.special["mask"]}."'
        names = {"val_loss": "Cross-entropy, with 15% of the tokens masked"}
    elif task.pooled:
        title = "A regression model" if task.kind == "regress" else "A text classifier"
        tag, usage = "text-classification", PIPELINE
        pair = '{"text": "A text.", "text_pair": "Another."}'
        example = f"{pair if len(task.fields) == 2 else repr('A text.')}, truncation=True"
        names = {"accuracy": "Accuracy", "f1": "Macro F1", "matthews": "Matthews correlation"}
        names |= {"pearson": "Pearson", "spearman": "Spearman", "mse": "Mean squared error"}
        if task.kind == "multilabel":
            example += ", top_k=None"
            names |= {"micro_f1": "Micro F1", "threshold": "The score from which a label is given"}
    elif task.kind == "tag":
        title, tag, usage = "A tagger", "token-classification", PIPELINE
        example = '"Ada lives in Paris.", aggregation_strategy="simple"'
        names = {"f1": "F1 of whole entities", "precision": "Precision", "recall": "Recall"}
    else:
        title, tag, usage = "A question-answering model", "question-answering", SPANS
        example = '"A question?", "Its context."'
        names = {"exact": "Exact match", "f1": "F1"}
    trust = "" if family else ", trust_remote_code=True"
    return CARD.format(
        title=title,
        tag=tag,
        parameters=result["parameters"],
        tokens=result["tokens"],
        scores=_scores(result, names),
        usage=usage.format(tag=tag, example=example, head=head_class(model), trust=trust),
        architecture=f"The architecture is transformers' `{family}`."
        if family
        else "The architecture is in `model.py`, and its settings in `config.json`.",
    )
