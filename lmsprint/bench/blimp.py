"""BLiMP: of two sentences, does a masked LM find the grammatical one likelier?"""

import statistics
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from lmsprint.errors import InputError
from lmsprint.tasks.masked_lm import Logits
from lmsprint.text.paths import find_files
from lmsprint.text.tables import TABLE_SUFFIXES, TableFlags, open_table
from lmsprint.tokenizer import Tokenizer

FIELDS = "UID", "sentence_good", "sentence_bad"
DISTRACTORS = "distractor_agreement"  # how those paradigms' names start
ROWS_AT_ONCE = 256

Paradigms = dict[str, list[tuple[str, str]]]


def read_paradigms(pattern: str, pairs: int) -> Paradigms:
    """The first pairs of each."""
    paradigms: Paradigms = defaultdict(list)
    for path in find_files([pattern], TABLE_SUFFIXES):
        table = open_table(path, TableFlags(), FIELDS)
        if None in (columns := [table.find(name) for name in FIELDS]):
            raise InputError(f"{path} is not BLiMP's: it needs the fields {', '.join(FIELDS)}")
        for record in table.records(columns):
            name, good, bad = (record.text(column).strip() for column in columns)
            if not (name and good and bad):
                raise InputError(f"{record.where} has an empty field; fill or delete the row")
            paradigms[name].append((good, bad))
    return {name: found[:pairs] for name, found in paradigms.items()}


@torch.no_grad()
def pseudo_log_likelihoods(
    logits: Logits, tokenizer: Tokenizer, texts: list[str], device: torch.device
) -> np.ndarray:
    """For each text, the sum of its tokens' log-probabilities, each masked alone in its turn."""
    framed = [torch.from_numpy(tokenizer.frame(tokenizer.encode(text))) for text in texts]
    by_length = sorted(range(len(texts)), key=lambda i: len(framed[i]))  # for little padding
    closers = tokenizer.num_special_tokens(1) - 1
    turns = [(i, place) for i in by_length for place in range(1, len(framed[i]) - closers)]
    sums = np.zeros(len(texts))
    for first in tqdm(range(0, len(turns), ROWS_AT_ONCE), "BLiMP", disable=None):
        owners, places = zip(*turns[first : first + ROWS_AT_ONCE], strict=True)
        ids = pad_sequence([framed[i] for i in owners], True, -1).to(device)
        wanted = F.one_hot(torch.tensor(places, device=device), ids.shape[1]).bool()
        scores = logits(ids.clamp(min=0).masked_fill(wanted, tokenizer.mask), ids >= 0, wanted)
        losses = F.cross_entropy(scores.float(), ids[wanted], reduction="none")
        np.subtract.at(sums, list(owners), losses.cpu().numpy())
    return sums


def blimp(
    logits: Logits, tokenizer: Tokenizer, paradigms: Paradigms, device: torch.device
) -> tuple[dict[str, float], dict[str, float]]:
    """The mean accuracy of all paradigms and of the distractors; and each one's. A tie is half."""
    texts = [text for pairs in paradigms.values() for pair in pairs for text in pair]
    good, bad = pseudo_log_likelihoods(logits, tokenizer, texts, device).reshape(-1, 2).T
    ends = np.cumsum([len(pairs) for pairs in paradigms.values()])
    wins = np.split((np.sign(good - bad) + 1) / 2, ends[:-1])
    each = {name: float(own.mean()) for name, own in zip(paradigms, wins, strict=True)}
    means = {"blimp": statistics.fmean(each.values())}
    if distractors := [each[name] for name in each if name.startswith(DISTRACTORS)]:
        means["blimp_distractors"] = statistics.fmean(distractors)
    return means, each
