"""The options of `audit`, `scan` and `mitigate`, from the command line and from `plan.toml`."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cuecheck.cli.plan_file import TABLES, pairs, read_plan
from cuecheck.core.errors import InputError

if TYPE_CHECKING:
    from cuecheck.models.classifier import Classifier
    from cuecheck.runtime.run import Run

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
    """Those of the commands that take a model."""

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
        from cuecheck.runtime import torchrun
        from cuecheck.runtime.launch import launch

        started = place.size if (place := torchrun.place()) else 1
        names = {"seed", "device", "precision", "batch_size", "quiet", "skip_unreadable"}
        processes = started if self.processes is None else self.processes
        options = self.model_dump(include=names)
        return launch(work, processes, keep_pixels=self.keeps_pixels(), **options)

    def keeps_pixels(self) -> bool:
        """Whether the cache may hold pictures."""
        return False

    def reading(self) -> dict[str, Any]:
        """The options of `load_images`."""
        names = {"mask_values", "root", "value_range", "max_pixels", "loader"}
        return {"columns": self.column, **self.model_dump(include=names)}

    def classifier(self, model: str) -> "Classifier":
        from cuecheck.models.loading import load_model

        names = {"weights", "classes", "size", "crop", "mean", "std", "ema", "trust"}
        names |= {"resize", "interpolation", "channels", "keep_order"}
        return load_model(model, arguments=self.model_arg, **self.model_dump(include=names))


class MitigateOptions(SharedOptions):
    out: Path = Path("cuecheck-fixes")
    remedy: list[str] = Field(default_factory=list)
    val: Path | None = None
    test: Path | None = None
    leave_one_domain_out: bool = False

    def keeps_pixels(self) -> bool:
        return not self.no_images  # stylised copies are slow to draw, and too many for memory


class AuditOptions(SharedOptions):
    out: Path = Path("cuecheck-audit")
    only_present_classes: bool = False
    budget: float | None = None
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


Options = TypeVar("Options", bound=CommonOptions)


def gather(kind: type[Options], given: Mapping[str, Any], config: Path | None) -> Options:
    """`given` holds the command line's options, None where absent. It wins over the file."""
    options = read_plan(config, kind.model_fields) if config else {}
    for name, value in given.items():
        if name in TABLES:
            options[name] = {**options.get(name, {}), **pairs(name, value or ())}
        elif value is not None and value is not False and value not in ([], ()):
            options[name] = value
    try:
        return kind(**options)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{config}: '{first['loc'][0]}' is wrong. {first['msg']}.") from error
