"""The options of `audit`, `scan` and `mitigate`, from the command line and from `plan.toml`."""

import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cuecheck.core.errors import InputError, choices
from cuecheck.core.files import read_text
from cuecheck.workflows.settings import flattened

if TYPE_CHECKING:
    from cuecheck.engine.run import Run
    from cuecheck.models.classifier import Classifier

_OF_THE_RUN = {
    "probe",
    "set",
    "budget",
    "out",
    "seed",
    "overwrite",
    "quiet",
    "fail_on",
    "processes",
}
_OF_THE_MODEL = {"weights", "classes", "size", "crop", "mean", "std", "ema", "trust"}
_OF_THE_MODEL |= {"resize", "interpolation", "channels", "keep_order"}

Result = TypeVar("Result")

TABLES = {"set": "--set", "column": "--column", "model_arg": "--model-arg"}

_MOST_BYTES = 1_000_000
_BACKSLASHES = "Put a path with backslashes in single quotes."
_PATHS = ("out", "weights", "classes", "val", "test", "unlabelled", "labelled", "root")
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


class CommonOptions(BaseModel):
    """The options of every command that reads images, named as on the command line."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), coerce_numbers_to_str=True)

    set: dict[str, Any] = Field(default_factory=dict)
    allow: list[str] = Field(default_factory=list)
    fail_on: list[str] = Field(default_factory=list)
    no_images: bool = False
    overwrite: bool = False
    quiet: bool = False
    seed: int = 0
    column: dict[str, str] = Field(default_factory=dict)
    root: Path | None = None
    value_range: str | None = None
    max_pixels: int | None = None
    loader: str | None = None
    skip_unreadable: bool = False


class ScanOptions(CommonOptions):
    out: Path = Path("cuecheck-scan")
    scan: list[str] = Field(default_factory=list)
    split: str | None = None


class SharedOptions(CommonOptions):
    """The options of the commands that take a model."""

    probe: list[str] = Field(default_factory=list)
    thorough: bool = False
    weights: Path | None = None
    size: str | None = None
    crop: float | None = None
    resize: str | None = None
    interpolation: str | None = None
    channels: str | None = None
    mean: str | None = None
    std: str | None = None
    classes: Path | None = None
    keep_order: bool = False
    model_arg: dict[str, Any] = Field(default_factory=dict)
    ema: bool = False
    trust: bool = False
    mask_values: str | None = None
    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    processes: int | None = None

    def launch(self, work: Callable[["Run"], Result]) -> Result:
        """Calls `work` with a `Run` in each process."""
        from cuecheck.engine.launch import launch
        from cuecheck.engine.processes import torchrun_place

        started = place.size if (place := torchrun_place()) else 1
        names = {"seed", "device", "precision", "batch_size", "quiet", "skip_unreadable"}
        processes = started if self.processes is None else self.processes
        options = self.model_dump(include=names)
        options["keep_patches"] = not self.no_images
        return launch(work, processes, keep_pixels=self.keeps_pixels(), **options)

    def keeps_pixels(self) -> bool:
        """Whether the cache may hold pictures."""
        return False

    def reading(self) -> dict[str, Any]:
        """Returns the keywords for `load_images`."""
        names = {"mask_values", "root", "value_range", "max_pixels", "loader"}
        return {"columns": self.column, **self.model_dump(include=names)}

    def classifier(self, model: str) -> "Classifier":
        from cuecheck.models.loading import load_model

        return load_model(model, arguments=self.model_arg, **self.model_dump(include=_OF_THE_MODEL))


class MitigateOptions(SharedOptions):
    out: Path = Path("cuecheck-fixes")
    remedy: list[str] = Field(default_factory=list)
    val: Path | None = None
    test: Path | None = None
    unlabelled: Path | None = None
    labelled: Path | None = None
    leave_one_domain_out: bool = False

    def keeps_pixels(self) -> bool:
        return not self.no_images  # stylised copies are slow to draw, and too many for memory

    def command(self, model: str, train: str) -> list[str]:
        """The words of this run, less its folder and what changes no result."""
        left_out = {"out", "overwrite", "quiet", "fail_on", "processes"}
        given = self.model_dump(exclude_defaults=True, exclude=left_out)
        return ["cuecheck", "mitigate", model, train, *_words(given)]

    def model_words(self, model: str) -> list[str]:
        given = self.model_dump(exclude_defaults=True, include={*_OF_THE_MODEL, "model_arg"})
        return [model, *_words(given)]


class AuditOptions(SharedOptions):
    out: Path = Path("cuecheck-audit")
    only_present_classes: bool = False
    budget: float | None = None
    split: str | None = None

    def command(self, model: str, data: str) -> list[str]:
        """The words that name this model and data, for the report to build on."""
        given = self.model_dump(exclude_defaults=True, exclude=_OF_THE_RUN)
        return ["cuecheck", "audit", model, data, *_words(given)]


def _words(options: Mapping[str, Any]) -> list[str]:
    """Spells options as the command line takes them."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, dict):
            for key, item in value.items():
                if name == "set" and isinstance(item, list):
                    item = ",".join(map(str, item))
                words += [flag, f"{key}={item if isinstance(item, str) else json.dumps(item)}"]
        elif isinstance(value, list):
            words += [word for item in value for word in (flag, item)]
        else:
            words += [flag] if value is True else [flag, str(value)]
    return words


Options = TypeVar("Options", bound=CommonOptions)


def gather(kind: type[Options], given: Mapping[str, Any], config: Path | None) -> Options:
    """Merges the command line's options, None where absent, over those of `--config`."""
    options = read_plan(config, kind.model_fields) if config else {}
    for name in (name for name in kind.model_fields if name in given):
        value = given[name]
        if name in TABLES:
            options[name] = {**options.get(name, {}), **pairs(name, value or ())}
        elif value is not None and value is not False and value not in ([], ()):
            options[name] = value
    try:
        return kind(**options)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{config}: '{first['loc'][0]}' is wrong. {first['msg']}.") from error


def read_plan(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Reads a TOML file's options by their names in `known`. Other tables hold settings."""
    options: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for key, value in _content(path).items():
        name = re.sub(r"[-\s]+", "_", key.strip().lstrip("-").casefold())
        name = _PLURALS.get(name, name)
        if name in TABLES and not isinstance(value, dict):
            value = pairs(name, value if isinstance(value, list) else [value])
        if name == "set" or (name not in known and isinstance(value, dict)):
            settings |= flattened(value if name == "set" else {key: value})
        elif name not in known:
            raise InputError(f"{path} has no option '{key}'. {choices(name, known)}")
        elif name in options:
            raise InputError(f"{path} gives '{key}' twice, in two spellings. Keep one.")
        else:
            options[name] = _as_typed(path, name, value)
    return {**options, "set": settings}


def pairs(name: str, items: Iterable[str]) -> dict[str, Any]:
    """Parses the `NAME=VALUE` items of one option."""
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
    """Converts a TOML value to the form that the command line would give."""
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
