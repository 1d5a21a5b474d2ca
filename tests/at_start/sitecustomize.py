"""Python runs this first in each process that a test starts."""

import gc

gc.set_threshold(100_000)  # collecting as usual takes a quarter of the time to import torch
