"""The options of `audit`, `scan` and `mitigate`, from the command line and from `plan.toml`."""

import json
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cuecheck.core.errors import InputError, choices
from cuecheck.core.files import read_text

if TYPE_CHECKING:
    from cuecheck.models.classifier import Classifier
    from cuecheck.runtime.run import Run

_TABLES = {"set": "--set", "column": "--column", "model_arg": "--model-arg"}
_PATHS = ("out", "weights", "classes", "val", "test")
_OF_THE_RUN = {"probe", "set", "out", "seed", "overwrite", "quiet", "fail_on", "processes"}
_LISTS = ("probe", "scan", "remedy", "allow", "fail_on")
_PLURALS = {"probes": "probe", "scans": "scan", "remedies": "remedy"}
_GATES = ("relies", "inconclusive")

Result = TypeVar("Result")


class CommonOptions(BaseModel):
    """Named as on the command line."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), coerce_numbers_to_str=True)

    set: dict[str, Any] = Field(default_factory=dict)
    allow: list[str] = Field(default_factory=list)
    fail_on: list[str] = Field(default_factory=list)
    no_images: bool = False
    overwrite: bool = False
    quiet: bool = False
    seed: int = 0


class ScanOptions(CommonOptions):
    out: Path = Path("cuecheck-scan")
    scan: list[str] = Field(default_factory=list)
    split: str | None = None
    column: dict[str, str] = Field(default_factory=dict)
    skip_unreadable: bool = False


class SharedOptions(CommonOptions):
    """Those of the commands that take a model."""

    probe: list[str] = Field(default_factory=list)
    weights: Path | None = None
    size: str | None = None
    crop: float | None = None
    mean: str | None = None
    std: str | None = None
    classes: Path | None = None
    model_arg: dict[str, Any] = Field(default_factory=dict)
    ema: bool = False
    trust: bool = False
    column: dict[str, str] = Field(default_factory=dict)
    mask_values: str | None = None
    skip_unreadable: bool = False
    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    processes: int | None = None

    def launch(self, work: Callable[["Run"], Result]) -> Result:
        from cuecheck.runtime import torchrun
        from cuecheck.runtime.launch import launch

        started = place.size if (place := torchrun.place()) else 1
        names = {"seed", "device", "precision", "batch_size", "quiet", "skip_unreadable"}
        processes = started if self.processes is None else self.processes
        return launch(work, processes, **self.model_dump(include=names))

    def classifier(self, model: str) -> "Classifier":
        from cuecheck.models.loading import load_model

        names = {"weights", "classes", "size", "crop", "mean", "std", "ema", "trust"}
        return load_model(model, arguments=self.model_arg, **self.model_dump(include=names))


class MitigateOptions(SharedOptions):
    out: Path = Path("cuecheck-fixes")
    remedy: list[str] = Field(default_factory=list)
    val: Path | None = None
    test: Path | None = None
    leave_one_domain_out: bool = False


class AuditOptions(SharedOptions):
    out: Path = Path("cuecheck-audit")
    only_present_classes: bool = False
    split: str | None = None

    def command(self, model: str, data: str) -> list[str]:
        """The words that name this model and data, for the report to build on."""
        words = ["cuecheck", "audit", model, data]
        for name, value in self.model_dump(exclude_defaults=True, exclude=_OF_THE_RUN).items():
            flag = f"--{name.replace('_', '-')}"
            if isinstance(value, dict):
                for key, item in value.items():
                    words += [flag, f"{key}={item if isinstance(item, str) else json.dumps(item)}"]
            elif isinstance(value, list):
                words += [word for item in value for word in (flag, item)]
            else:
                words += [flag] if value is True else [flag, str(value)]
        return words


def gate(fail_on: Iterable[str]) -> set[str]:
    """The verdicts that --fail-on stands for. A gate on doubt also stops certain reliance."""
    verdicts = {word.strip() for entry in fail_on for word in entry.split(",")}
    for word in verdicts - set(_GATES):
        raise InputError(f"An audit has no verdict '{word}' for --fail-on. {choices(word, _GATES)}")
    return verdicts and verdicts | {"relies"}


Options = TypeVar("Options", bound=CommonOptions)


def gather(kind: type[Options], given: Mapping[str, Any], config: Path | None) -> Options:
    """`given` holds the command line's options, None where absent. It wins over the file."""
    options = _read_config(config, kind.model_fields) if config else {}
    for name, value in given.items():
        if name in _TABLES:
            options[name] = {**options.get(name, {}), **_pairs(name, value or ())}
        elif value is not None and value is not False and value not in ([], ()):
            options[name] = value
    try:
        return kind(**options)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{config}: '{first['loc'][0]}' is wrong. {first['msg']}.") from error


def _pairs(name: str, items: Iterable[str]) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    for item in items:
        key, equals, value = (part.strip() for part in str(item).partition("="))
        if not (key and equals):
            raise InputError(f"{_TABLES[name]} {item} lacks a value. Write it as NAME=VALUE.")
        if name == "column" and key == "attribute" and key in pairs:
            value = f"{pairs[key]},{value}"
        pairs[key] = _literal(value) if name == "model_arg" else value
    return pairs


def _literal(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _read_config(path: Path, known: Collection[str]) -> dict[str, Any]:
    try:
        content = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend that line.") from error
    options: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for key, value in content.items():
        name = _PLURALS.get(key, key.replace("-", "_"))
        if name in _TABLES and not isinstance(value, dict):
            value = _pairs(name, value if isinstance(value, list) else [value])
        if name == "set" or (name not in known and isinstance(value, dict)):
            settings |= _dotted(value if name == "set" else {key: value})
        elif name not in known:
            raise InputError(f"{path} has no option '{key}'. {choices(name, known)}")
        elif name in ("size", "mean", "std", "mask_values") and isinstance(value, list):
            options[name] = ("x" if name == "size" else ",").join(map(str, value))
        elif name in _PATHS and isinstance(value, str):
            options[name] = Path(
                value
            ).expanduser()  # from the working folder, as on the command line
        else:
            options[name] = [value] if name in _LISTS and isinstance(value, str) else value
    return {**options, "set": settings}


def _dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = _dotted(value) if isinstance(value, dict) else {"": value}
        flat |= {f"{key}.{name}" if name else key: item for name, item in inner.items()}
    return flat
