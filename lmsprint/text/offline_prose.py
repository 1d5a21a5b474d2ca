"""English prose that is already on the machine: the documentation strings of Python and torch."""

import importlib.util
import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "testing", "idle_test"}


def source_files() -> list[Path]:
    torch = importlib.util.find_spec("torch")
    assert torch is not None and torch.origin is not None
    return [
        path
        for root in (Path(sysconfig.get_path("stdlib")), Path(torch.origin).parent)
        for entry in sorted(root.iterdir())
        if entry.name not in SKIPPED_FOLDERS
        for path in (sorted(entry.rglob("*.py")) if entry.is_dir() else [entry])
        if path.suffix == ".py" and not SKIPPED_FOLDERS & set(path.relative_to(root).parts)
    ]


def prose(source: str) -> Iterator[str]:
    """The paragraphs of triple-quoted strings that read as sentences, without their markup."""
    for docstring in source.split('"""')[1::2]:
        for paragraph in re.split(r"\n\s*\n", docstring):
            text = " ".join(re.sub(r":\w+:(?=`)|[`~]", "", paragraph).split())
            words = text.split()
            plain = sum(word.strip(".,:;()").isalpha() for word in words)
            if len(words) >= 5 and plain >= 0.75 * len(words) and ">>>" not in text and "." in text:
                yield text


def write_docstrings(path: Path) -> None:
    """JSON Lines with one module a document. No paragraph repeats, so validation text is new."""
    seen: set[str] = set()
    documents = []
    for file in source_files():
        paragraphs = prose(file.read_text(encoding="utf-8", errors="replace"))
        fresh = [text for text in dict.fromkeys(paragraphs) if text not in seen]
        seen.update(fresh)
        if fresh:
            documents.append("\n".join(fresh))
    # Validation takes the corpus's tail, which should not be a single package.
    mixed = [document for start in range(97) for document in documents[start::97]]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in mixed), encoding="utf-8")
