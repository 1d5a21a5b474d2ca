"""The size of a decoder's steps, and of the micro-batches that fit in memory."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import TypeVar

from data import StepFlags
from lmsprint.decoders.base import DecoderDataFlags
from lmsprint.decoders.memory import GIB, Footprint, device_memory
from lmsprint.decoders.parallel import Grid
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from lmsprint.flags import require_positive
from model import ModelConfig

MAX_MICRO_BATCH = {"cuda": 2**14, "cpu": 2**11}  # tokens; more gains no speed


@dataclass(frozen=True)
class DecoderStepFlags(StepFlags, DecoderDataFlags):
    global_batch_size: int | None = None  # in place of --batch_size: rows, or conversations
    micro_batch_size: int | None = None  # the same, at once on a rank; by default as many as fit
    eval_iters: int | None = None  # in place of --valid_tokens: as many steps' worth; 0 is none
    memory_gib: float | None = None  # that a rank may use, in place of what the machine reports
    _: KW_ONLY
    rampup_batch_size: tuple[int, ...] = ()  # the first size, the increment, and over how many

    def __post_init__(self) -> None:
        StepFlags.__post_init__(self)
        DecoderDataFlags.__post_init__(self)
        require_positive(self, "global_batch_size", "micro_batch_size", "memory_gib")


Flags = TypeVar("Flags", bound=DecoderStepFlags)


def choose_row_length(given: int | None, usual: int, config: ModelConfig) -> int:
    context = config.learned_positions or config.context_length
    row = min(usual, context) if given is None else given
    if row > context and config.learned_positions:
        raise InputError(f"--row_length {row} passes the model's {context} learned positions")
    if row > context:
        say(
            f"warning: --row_length {row} passes the model's context of {context}; see "
            "--rope_factor"
        )
    return row


def in_tokens(flags: Flags, example_length: float) -> Flags:
    """Megatron-LLM counts examples. Packed, as many of them fill fewer rows."""

    def rows(examples: int) -> int:
        return max(1, round(examples * example_length / flags.row_length))

    if flags.global_batch_size:
        flags = replace(flags, batch_size=rows(flags.global_batch_size) * flags.row_length)
        say(
            f"--global_batch_size {flags.global_batch_size} makes steps of {flags.batch_size:,} "
            "tokens"
        )
    if flags.rampup_batch_size:
        start, increment, samples = flags.rampup_batch_size
        grown = flags.batch_size // flags.row_length - rows(start)  # rounded, it may not divide
        flags = replace(
            flags,
            batch_size_start=(rows(start) + grown % rows(increment)) * flags.row_length,
            batch_size_increment=rows(increment) * flags.row_length,
            batch_ramp_tokens=max(1, round(samples * example_length)),
        )
    if flags.eval_iters:
        flags = replace(flags, valid_tokens=flags.eval_iters * flags.batch_size)
    return replace(flags, micro_batch_size=flags.micro_batch_size and rows(flags.micro_batch_size))


def micro_batches(flags: DecoderStepFlags, one_row: Footprint, world: World) -> tuple[int, int]:
    """Their rows, and how many a rank has in a step. It refuses what cannot fit."""
    grid, available = one_row.grid, min(world.gather(device_memory(world.device)))
    available = flags.memory_gib * GIB if flags.memory_gib else available
    own = math.ceil(flags.batch_size // flags.row_length / grid.data)
    if flags.batch_size // flags.row_length < grid.data:
        say("warning: a step has fewer rows than there are FSDP2 shards; raise --batch_size")
    if flags.micro_batch_size or flags.grad_accum_per_device:
        rows = min(
            own, flags.micro_batch_size or math.ceil(own / (flags.grad_accum_per_device or 1))
        )
    else:  # a pipeline idles less the more there are
        most = MAX_MICRO_BATCH[world.device.type] // flags.row_length
        most = min(most, own // (4 * grid.pipeline - 3))
        fitting = [n for n in range(1, most + 1) if replace(one_row, rows=n).total <= available]
        rows = math.ceil(own / math.ceil(own / max(fitting, default=1)))
    footprint = replace(one_row, rows=rows)
    if flags.num_steps:
        footprint.require_fit(available)
    say(f"estimated memory: {footprint}")
    return rows, passes(flags, grid, rows)


def passes(flags: StepFlags, grid: Grid, rows: int) -> int:
    """How many micro-batches of so many rows a rank has in a full step."""
    return math.prod(
        grid.rounds(math.ceil(flags.batch_size // flags.row_length / (grid.data * rows)))
    )
