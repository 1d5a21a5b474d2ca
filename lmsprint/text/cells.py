"""Lists and objects inside a cell, also where a CSV file holds them as text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
ARRAY_CALL = re.compile(rf"({STRING})|(?:array|np\.\w+)\(|(?:,\s*dtype=[^)]*)?\)", re.DOTALL)
ITEM = re.compile(rf"""({STRING}|[\d.]+|[\]}}])(\s+(?=['"\d\[{{-]))?""", re.DOTALL)


def structure(cell: Any) -> Any:
    """What a cell spells as JSON, or as Python or NumPy print it. Otherwise the cell itself."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy prints no commas, and Python would join neighbouring strings into one.
    spelled = ARRAY_CALL.sub(lambda match: match[1] or "", cell.strip())
    spelled = ITEM.sub(lambda match: match[1] + "," * bool(match[2]), spelled)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(spelled)
    return cell


def inside(cell: Any, key: str) -> Any:
    """An object's field, a list's item by its number from 0, or that field of all its items."""
    value = structure(cell)
    if isinstance(value, dict):
        alike = (item for name, item in value.items() if str(name).casefold() == key.casefold())
        return value[key] if key in value else next(alike, None)
    if not isinstance(value, list):
        return None
    if key.isdecimal():
        return value[int(key)] if int(key) < len(value) else None
    return [found for item in value if (found := inside(item, key)) is not None]


def leaves(name: str, cell: Any, depth: int = 4) -> list[str]:
    """The dotted names of a cell's innermost fields."""
    if not (depth and isinstance(value := structure(cell), dict)):
        return [name]
    return [x for key, item in value.items() for x in leaves(f"{name}.{key}", item, depth - 1)]


def has_content(cell: Any) -> bool:
    return cell is not None and cell == cell and str(cell).strip() not in ("", "[]", "{}")
