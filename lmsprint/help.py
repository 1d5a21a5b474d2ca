"""The text of `--help`, from the comments beside the flags' fields."""

import ast
import dataclasses
import inspect
import io
import re
import textwrap
import tokenize
from collections.abc import Iterator, Mapping
from typing import Any

FOR_TOOLS = re.compile(r"# *(noqa|type:|fmt:)[^#]*")  # comments that are no help
# The headings of --help, in order. A dataclass, or a part of one between blank lines, goes under
# the first heading that names any of its flags, or else under OWN.
OWN = "This command's own"
HEADINGS = {
    OWN: "",
    "Data": "valid_data split_on encoding eod_mask_loss test_data",
    "Length and batch": "num_steps global_batch_size",
    "Optimizer and learning-rate schedule": "adam_beta1",
    "Sampled softmax": "sampled_logits",
    "The speedrun's model": "copy_tokens",
    "Tricks that the speedrun's model leaves off": "unet",
    "Other families' settings": "post_norm",
    "The model's family and sizes": "model_name",
    "LoRA": "lora_rank",
    "Parallelism": "tensor_model_parallel_size",
    "Running, saving and logging": "save_every tensorboard_dir",
}


def help_text(command: Any, defaults: Mapping[str, str]) -> str:
    """Of a `flags.Command`: its most used flags, the rest by subject, then the originals' names."""
    helps = {name: text for cls in command.classes.values() for name, text in comments(cls).items()}
    lines = {name: f"  {f'--{name} {value}':38} {helps[name]}" for name, value in defaults.items()}
    lines |= {old: f"  --{old:36} --{new}" for old, new in command.all_aliases.items()}
    sections: dict[str, list[str]] = {"Most used": command.common.split()}
    sections |= {heading: [] for heading in HEADINGS}
    for names in (part for cls in command.groups.values() for part in _paragraphs(cls)):
        fitting = (heading for heading, named in HEADINGS.items() if {*names} & {*named.split()})
        sections[next(fitting, OWN)] += names
    sections["Other names"] = list(command.aliases)
    for original in command.originals:
        own = comments(original.flags) if original.flags else ()
        sections[f"{original.name}'s names"] = [*own, *original.aliases]
    parts = [command.about.strip(), "Each flag is shown with its default."]
    for heading, names in sections.items():
        if unshown := [lines.pop(name) for name in names if name in lines]:
            parts.append("\n".join([f"{heading}:", *unshown]))
    return "\n\n".join(parts)


def _paragraphs(cls: type) -> Iterator[list[str]]:
    """Its flags, in the classes that first declare them, split where those have blank lines."""
    unseen = {flag.name for flag in dataclasses.fields(cls)}
    for base in reversed(cls.__mro__[:-1]):
        for text in inspect.getsource(base).split("\n\n"):
            names = [name for name in re.findall(r"(?m)^ +(\w+) *:", text) if name in unseen]
            unseen.difference_update(names)
            yield names


def comments(cls: type) -> dict[str, str]:
    """Each flag's help. One that a subclass declares again with no comment keeps its base's."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__[:-1]):
        found |= _field_comments(inspect.getsource(base))
    return {flag.name: found.get(flag.name, "") for flag in dataclasses.fields(cls)}


def _field_comments(source: str) -> dict[str, str]:
    """Of one class: the comments on any of a field's lines, or else those just above it."""
    source = textwrap.dedent(source)
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    said = {x.start[0]: FOR_TOOLS.sub("", x.string) for x in tokens if x.type == tokenize.COMMENT}
    (cls,) = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    found, end = {}, cls.lineno
    for node in cls.body:
        above = range(end + 1, node.lineno)
        end = node.end_lineno or node.lineno
        for lines in (above, range(node.lineno, end + 1)):
            text = " ".join(said[line][1:].strip() for line in lines if said.get(line))
            if text and isinstance(node, ast.AnnAssign):
                found[ast.unparse(node.target)] = text
    return found
