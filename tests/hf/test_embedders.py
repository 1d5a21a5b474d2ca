"""The manual's way from train_mlm.py to sentence-transformers, run as it is written."""

import re
import shutil

import numpy as np
import pytest
import transformers
from helpers import ROOT, reviews, write_records


@pytest.mark.slow
def test_the_manuals_embedder_and_reranker_learn_and_reload(finished_run, tmp_path, monkeypatch):
    import datasets
    from sentence_transformers import CrossEncoder, SentenceTransformer

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    shutil.copytree(finished_run / "model", "runs/mine/model")
    write_records(tmp_path / "pairs.jsonl", [{"query": a, "answer": b} for a, b in reviews(24)])
    page = (ROOT / "docs/runs.md").read_text().split("## Embeddings")[1].split("\n## ")[0]
    made = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), made)

    texts, trust = ["Who won the race?", "Ada won the race."], {"trust_remote_code": True}
    embedder = SentenceTransformer("runs/embedder/model", **trust)
    np.testing.assert_allclose(embedder.encode(texts), made["vectors"], atol=1e-5)
    reranker = CrossEncoder("runs/reranker/model", **trust)
    best = next(x["score"] for x in made["ranking"] if x["corpus_id"] == 1)
    np.testing.assert_allclose(reranker.predict([texts]), [best], atol=1e-5)

    # Mean pooling of a padded batch is that of each text alone.
    alone = transformers.AutoModel.from_pretrained("runs/embedder/model", **trust)
    for text, vector in zip(texts, made["vectors"], strict=True):
        hidden = alone(**embedder.tokenizer(text, return_tensors="pt")).last_hidden_state
        np.testing.assert_allclose(hidden[0].mean(dim=0).detach(), vector, atol=1e-5)
    before = transformers.AutoModel.from_pretrained("runs/mine/model", **trust)
    name = "model.blocks.0.attention.query.weight"
    for tuned in (alone, reranker.model):  # the gradient reaches the first block
        assert (tuned.get_parameter(name) - before.get_parameter(name)).abs().max() > 1e-3
