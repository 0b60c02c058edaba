"""`plan.toml`, as people write it."""

import json
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError, choices
from cuecheck.core.files import read_text

TABLES = {"set": "--set", "column": "--column", "model_arg": "--model-arg"}

_MOST_BYTES = 1_000_000
_BACKSLASHES = "Put a path with backslashes in single quotes."
_PATHS = ("out", "weights", "classes", "val", "test", "root")
_LISTS = ("probe", "scan", "remedy", "allow", "fail_on")
_JOINED = {"size": "x", "mean": ",", "std": ",", "mask_values": ",", "value_range": ","}
_PLURALS = {
    "probes": "probe",
    "scans": "scan",
    "remedies": "remedy",
    "settings": "set",
    "columns": "column",
    "model_args": "model_arg",
}


def read_plan(path: Path, known: Collection[str]) -> dict[str, Any]:
    """The options by their names in `known`. Any other table holds settings."""
    options: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for key, value in _content(path).items():
        name = re.sub(r"[-\s]+", "_", key.strip().lstrip("-").casefold())
        name = _PLURALS.get(name, name)
        if name in TABLES and not isinstance(value, dict):
            value = pairs(name, value if isinstance(value, list) else [value])
        if name == "set" or (name not in known and isinstance(value, dict)):
            settings |= _dotted(value if name == "set" else {key: value})
        elif name not in known:
            raise InputError(f"{path} has no option '{key}'. {choices(name, known)}")
        elif name in options:
            raise InputError(f"{path} gives '{key}' twice, in two spellings. Keep one.")
        else:
            options[name] = _as_typed(path, name, value)
    return {**options, "set": settings}


def pairs(name: str, items: Iterable[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for item in items:
        key, equals, value = (part.strip() for part in str(item).partition("="))
        if not (key and equals):
            raise InputError(f"{TABLES[name]} {item} lacks a value. Write it as NAME=VALUE.")
        if name == "column" and key == "attribute" and key in found:
            value = f"{found[key]},{value}"
        found[key] = _literal(value) if name == "model_arg" else value
    return found


def _content(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is over {_MOST_BYTES:,} bytes, too large for a plan. Check it.")
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text
        raise InputError(f"{path} is not valid TOML: {error}. {_mend(line)}") from error


def _mend(line: str) -> str:
    if re.search("[\u2018\u2019\u201c\u201d\u201e\xa0]", line):
        return "It has a word processor's quotes or spaces. Type plain ones."
    if "\\" in line:
        return _BACKSLASHES
    if "=" not in line:
        return "Write NAME = VALUE, and start a title or a comment with #."
    return "Put text in quotes, and write true and false in lower case."


def _as_typed(path: Path, name: str, value: Any) -> Any:
    """As the command line would give it."""
    if name in _JOINED and isinstance(value, list):
        return _JOINED[name].join(map(str, value))
    if name == "column":
        return {
            role: ",".join(map(str, v)) if isinstance(v, list) else v for role, v in value.items()
        }
    if name in _PATHS and isinstance(value, str):
        if re.search(r"[\x00-\x1f]", value):  # "runs\new" is valid TOML, with a line break in it
            raise InputError(f"{path}: '{name}' holds a control character. {_BACKSLASHES}")
        return Path(value.strip()).expanduser()  # from the working folder
    return [value] if name in _LISTS and isinstance(value, str) else value


def _literal(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = _dotted(value) if isinstance(value, dict) else {"": value}
        flat |= {f"{key}.{name}" if name else key: item for name, item in inner.items()}
    return flat
