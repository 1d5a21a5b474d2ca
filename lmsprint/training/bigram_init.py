"""--bigram_init_tokens: embeddings that start from the training text's counts of adjacent tokens.

A short run spends much of its time finding out which tokens are alike. Counting finds that in about
a second: tokens are alike if the same tokens stand before and after them. The method is canonical
correlation analysis of the counts' square roots (Stratos, Collins and Hsu, 2015).
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMOOTHING = 20  # added to each token's count, so that a rare token's few neighbours weigh little
POWER_ITERATIONS = 3
LENGTH = 1.2  # of a token's vector, as a multiple of the random vectors' mean length
NOISE = 0.1  # the share of the random embedding that is kept, so that no two tokens start alike


def neighbour_matrix(rows: np.ndarray, vocab: int) -> Tensor:
    """Sparse (V, 2 V): for each token, how strongly each token follows it, and then precedes it."""
    pairs, counts = np.unique(rows[:, :-1] * vocab + rows[:, 1:], return_counts=True)
    first, second = np.divmod(pairs, vocab)
    as_first, as_second = (np.bincount(ids, counts)[ids] + SMOOTHING for ids in (first, second))
    strength = np.sqrt(counts / np.sqrt(as_first * as_second)).astype(np.float32)
    places = torch.from_numpy(np.concatenate([[first, second], [second, vocab + first]], axis=1))
    values, size = torch.from_numpy(strength).repeat(2), (vocab, 2 * vocab)
    return torch.sparse_coo_tensor(places, values, size, check_invariants=True)


def start_from_bigrams(table: Tensor, rows: np.ndarray) -> None:
    """Changes a random embedding (V, width) in place, given token ids (rows, row_length).
    A token that does not occur, such as [MASK], keeps its random vector."""
    vocab, width = table.shape
    matrix = neighbour_matrix(rows.astype(np.int64), vocab)
    # Subspace iteration finds the leading left singular vectors (V, width + 1).
    basis = torch.randn(vocab, width + 1)
    for _ in range(POWER_ITERATIONS):
        basis = torch.linalg.qr(matrix @ (matrix.T @ basis)).Q.contiguous()
    vectors = basis[:, 1:]  # the first only says how common a token is, as the head's bias does
    # A random rotation spreads the strongest directions over all channels, and so over all heads.
    rotation = nn.init.orthogonal_(torch.empty(vectors.shape[1], width))
    vectors = F.normalize((vectors - vectors.mean(dim=0)) @ rotation)
    seen = torch.from_numpy(np.bincount(rows.ravel(), minlength=vocab) > 0)
    table[seen] = NOISE * table[seen] + LENGTH * table.norm(dim=1).mean() * vectors[seen]
