"""predict.py beside transformers. Each side is a whole process, as its user would start it."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import predict
from lmsprint.bench.measure import Results, median_and_range
from lmsprint.errors import RunError
from lmsprint.text.corpus import Corpus

NEW_TOKENS = 32  # generated after each prompt
WORDS = range(5, 60)  # in a sentence
THEIR_SCRIPT = Path(__file__).with_name("their_predict.py")
# A child's peak memory starts at that of its parent, so a small process stands between.
GO_BETWEEN = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print("peak", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)"""


class Outcome(NamedTuple):
    seconds: float  # of the whole process
    answering: float  # the seconds after the model had loaded
    mebibytes: float  # the most resident memory
    answers: list[Any]
    messages: str


def sentences(corpus: Corpus, count: int) -> list[str]:
    """From the training text, repeated if that has too few."""
    tokens = corpus.train.read(0, 100 * count + 1000)
    text = corpus.tokenizer.decode(tokens[corpus.tokenizer.is_ordinary[tokens]])
    split = (sentence.split()[: WORDS.stop] for sentence in re.split(r"(?<=\.) |\n", text))
    found = [" ".join(words) for words in split if len(words) >= WORDS.start]
    return [found[i % len(found)] for i in range(count)]


def answer_of(output: dict[str, Any]) -> Any:
    """What both sides should agree on, but for rounding."""
    if "entities" in output:
        return [(entity["label"], entity["end"]) for entity in output["entities"]]
    if "text" in output:
        return output["text"]
    return output["label"] if "label" in output else round(output["score"], 1)


def run(*words: object) -> Outcome:
    command, start = [sys.executable, *map(str, words)], time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", GO_BETWEEN, *command], capture_output=True, text=True, check=False
    )
    took = time.perf_counter() - start
    if done.returncode:
        raise RunError(f"`{' '.join(command)}` failed:\n{done.stderr[-2000:]}")
    (answering,) = re.findall(r"answered in ([\d.]+) s", done.stderr)
    peak = int(done.stderr.split()[-1]) / (2**20 if sys.platform == "darwin" else 2**10)
    answers = [answer_of(json.loads(line)) for line in done.stdout.splitlines()]
    return Outcome(took, float(answering), peak, answers, done.stderr)


def beside_transformers(
    task: str, model: str, texts: Path, ours: str, theirs: Sequence[str], rounds: int
) -> Results:
    """`ours` is predict.py's --precision. The peer tries each of `theirs`, and the fastest counts.
    Both sides' answers are checked against the peer's in fp32."""
    words = [predict.__file__, "--model", model, "--input", texts, "--precision", ours]
    if task == "generation":
        words += ["--chat", "false", "--max_new_tokens", NEW_TOKENS]

    def run_theirs(precision: str) -> Outcome:  # -P keeps the script's folder off its path
        return run("-P", THEIR_SCRIPT, task, model, texts, precision, NEW_TOKENS)

    def agreement(outcome: Outcome) -> float:
        pairs = zip(outcome.answers, tried["fp32"].answers, strict=True)
        return float(np.mean([a == b for a, b in pairs]))

    tried = {precision: run_theirs(precision) for precision in theirs}
    # Loading takes about as long in either precision, and is the noisier part.
    best = min(tried, key=lambda precision: tried[precision].answering)
    turns = [(run_theirs(best) if i else tried[best], run(*words)) for i in range(rounds)]
    peer, own = turns[0]
    their_whole, their_answering, their_memory = np.array([x[:3] for x, _ in turns]).T
    whole, answering, memory = np.array([x[:3] for _, x in turns]).T
    yield {
        "predict.py": task,
        "texts": len(own.answers),
        "precision": re.findall(r"computing in (\w+)", own.messages)[0],
        "the peer's": best,
        "seconds": float(np.median(whole)),
        "times the peer": median_and_range(their_whole / whole),
        "after loading": median_and_range(their_answering / answering),
        "peak MiB": memory.max(),
        "the peer's MiB": their_memory.max(),
        "answers as in fp32": agreement(own),
        "the peer's answers": agreement(peer),
    }
