"""Advice for a Python caller. Messages name the command's options, and this rewords them."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from cuecheck.core.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CALLED: ContextVar[Collection[str] | None] = ContextVar("called", default=None)
_KEYWORDS = {
    **{"column": "columns", "set": "settings", "model-arg": "arguments"},
    **{"probe": "probes", "remedy": "remedies", "scan": "scans", "class": "target"},
}
_PAIRS = ("columns", "settings", "arguments")
_LISTS = ("probes", "remedies", "scans", "allow")
# Their values may be plain words.
_NAMED = ("split", "root", "device", "precision", "channels", "probes", "remedies", "scans")
_SWITCHES = (
    *("ema", "trust", "thorough", "overwrite", "quiet", "no_images", "skip_unreadable"),
    *("only_present_classes", "leave_one_domain_out", "keep_order"),
)
_LOADERS = {
    "load_images": (
        "split", "columns", "mask_values", "root", "value_range", "max_pixels", "loader"
    ),
    "load_model": (
        *("weights", "classes", "size", "crop", "resize", "channels", "mean", "std"),
        *("interpolation", "arguments", "ema", "trust", "keep_order"),
    ),
}  # fmt: skip
_PROSE = ("out", "is", "and", "or", "has", "must", "cannot", "to", "for", "in", "of", "with")
_COMMAND = r"(?P<command>cuecheck (audit|mitigate|scan|make|export|report|compare) .*?(\. |$))"
_OPTION = r"(?<![^\s(])--(?P<flag>[a-z][a-z-]*)(?P<tail> (?P<value>(?!--)[^\s()]*[^\s().,;:]))?"


def advising_python(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wraps `function` so that its errors name Python keywords in place of options."""
    own = inspect.signature(function).parameters

    @functools.wraps(function)
    def called(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        token = _CALLED.set(own)
        try:
            return function(*args, **kwargs)
        except InputError as error:
            error.args = (in_python(str(error), own),)
            raise
        finally:
            _CALLED.reset(token)

    return called


def for_caller(message: str) -> str:
    """Rewords a message's options during a Python call, and leaves them during a command."""
    return message if (own := _CALLED.get()) is None else in_python(message, own)


def in_python(message: str, own: Collection[str]) -> str:
    """Rewrites the options in `message` as keywords, but leaves whole commands alone.

    `own` are the keywords of the function that was called.
    """

    def reworded(found: re.Match[str]) -> str:
        if found["command"]:
            return found[0]
        keyword = _KEYWORDS.get(found["flag"], found["flag"].replace("-", "_"))
        loader = next((name for name, taken in _LOADERS.items() if keyword in taken), None)
        if keyword not in own and loader is None:
            return found[0]
        value, rest = found["value"] or "", found["tail"] or ""
        if keyword in _SWITCHES:
            argument = f"{keyword}=True"
        elif _is_value(keyword, value):
            argument, rest = f"{keyword}={_literal(keyword, value)}", ""
        else:
            argument = f"{keyword}=" if keyword in own else f"{keyword}=..."
        whole = argument if keyword in own else f"cuecheck.{loader}(..., {argument})"
        return whole + rest

    text = re.sub(f"{_COMMAND}|{_OPTION}", reworded, message)
    return re.sub(r"\b(\w+)=\[([^]]*)\] \1=\[", r"\1=[\2, ", text)  # an option given twice


def _is_value(keyword: str, word: str) -> bool:
    if not word:
        return False
    return bool(re.search(r"[\d=/]|^[A-Z]{2}", word)) or (keyword in _NAMED and word not in _PROSE)


def _literal(keyword: str, value: str) -> str:
    key, equals, inner = value.partition("=")
    if keyword in _PAIRS and equals:
        return f'{{"{key}": {_literal("", inner)}}}'
    bare = re.fullmatch(r"[A-Z]+" if keyword == "split" else r"[A-Z]+|-?\d+(\.\d+)?", value)
    literal = value if bare else f'"{value}"'
    return f"[{literal}]" if keyword in _LISTS else literal
