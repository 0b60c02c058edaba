"""The `corruptions` probe, and the edit that applies one corruption at one severity."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError, choices
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.table import Table, joined
from cuecheck.cues.robustness import weather
from cuecheck.cues.robustness.canvas import Canvas, severity_scale, table_for, truncate_
from cuecheck.cues.robustness.optics import (
    brightness,
    contrast,
    defocus,
    elastic,
    gaussian_blur,
    gaussian_noise,
    glass,
    impulse,
    jpeg,
    motion,
    pixelate,
    saturate,
    shot,
    speckle,
    zoom,
)
from cuecheck.cues.robustness.weather import frost, spatter
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import first_imagenet_output
from cuecheck.plugins import register
from cuecheck.probing import paired
from cuecheck.probing.paired import examples
from cuecheck.probing.probe import Job, Planned
from cuecheck.results import store
from cuecheck.results.finding import Finding
from cuecheck.results.record import AuditRecord, Cost
from cuecheck.stats.measures import Contrast, Measure, Share, Weighted

# Each takes images, a `Canvas` and one severity's constants, and returns a tensor of its own.
EDITS: Mapping[str, Callable[..., Tensor]] = {
    "gaussian_noise": gaussian_noise,
    "shot_noise": shot,
    "impulse_noise": impulse,
    "defocus_blur": defocus,
    "glass_blur": glass,
    "motion_blur": motion,
    "zoom_blur": zoom,
    "snow": weather.snow,
    "frost": frost,
    "fog": weather.fog,
    "brightness": brightness,
    "contrast": contrast,
    "elastic_transform": elastic,
    "pixelate": pixelate,
    "jpeg_compression": jpeg,
    "speckle_noise": speckle,
    "gaussian_blur": gaussian_blur,
    "spatter": spatter,
    "saturate": saturate,
}

# Top-1 error on ImageNet-C, as a mean over severities.
ALEXNET_ERROR: Mapping[str, float] = {
    "gaussian_noise": 0.8864,
    "shot_noise": 0.8945,
    "impulse_noise": 0.9226,
    "defocus_blur": 0.8199,
    "glass_blur": 0.8263,
    "motion_blur": 0.7859,
    "zoom_blur": 0.7984,
    "snow": 0.8668,
    "frost": 0.8266,
    "fog": 0.8193,
    "brightness": 0.5646,
    "contrast": 0.8532,
    "elastic_transform": 0.6461,
    "pixelate": 0.7178,
    "jpeg_compression": 0.6065,
}

BENCHMARK: tuple[str, ...] = tuple(ALEXNET_ERROR)
VALIDATION: tuple[str, ...] = tuple(name for name in EDITS if name not in BENCHMARK)

STAND_INS: Mapping[str, str] = {
    "frost": "Frost is a synthetic stand-in: drawn ice crystals replace the benchmark's "
    "photographs, so its error can differ from published figures.",
}

# Most edits pass over their images many times, so a CPU takes as many as stay in its cache.
CPU_PIXELS = 220_000
_SEVERITIES = (1, 2, 3, 4, 5)
_ALEXNET_CLEAN_ERROR = 0.435


@dataclass(frozen=True)
class Corrupt:
    """Apply the corruption `name` at a `severity` from 1 to 5."""

    cue: ClassVar[str] = "corruptions"
    name: str
    severity: int

    def __post_init__(self) -> None:
        if self.name not in EDITS:
            raise InputError(f"Unknown corruption '{self.name}'. " + choices(self.name, EDITS))
        if self.severity not in range(1, 6):
            raise InputError(f"Severity {self.severity!r} does not exist. Use 1, 2, 3, 4 or 5.")

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images = batch.images.detach()
        count, _, height, width = images.shape
        if len(seeds) != count:
            raise ValueError(f"{count} images need as many seeds, not {len(seeds)}.")
        table, scale = table_for((height, width))
        constants = table[self.name][int(self.severity) - 1]
        purpose = derive_seed(self.name, int(self.severity))
        step = max(1, CPU_PIXELS // (height * width) if images.is_cpu else count)
        corrupted = torch.empty_like(images, dtype=torch.float32)
        with torch.autocast(images.device.type, enabled=False):
            for start in range(0, count, step):
                part = slice(start, start + step)
                canvas = Canvas((height, width), scale, seeds[part].tolist(), purpose)
                edited = EDITS[self.name](images[part].float().contiguous(), canvas, *constants)
                corrupted[part] = truncate_(edited)
        return batch.with_images(corrupted)


_ALL = BENCHMARK + VALIDATION


@dataclass(frozen=True)
class _Baseline:
    name: str
    errors: Mapping[str, float]
    clean_error: float


@register("corruptions", revision=1)
@dataclass(frozen=True)
class CorruptionsProbe(Planned):
    """Degrades the images with noise, blur, weather and digital faults, each at five severities.

    These are the common corruptions of Hendrycks and Dietterich, and the control is the same images
    unchanged. The mean corruption error (mCE) divides the error under each corruption by a baseline
    model's error, and averages those ratios. A value below 1 beats the baseline.
    """

    quick: ClassVar[bool] = False

    names: Annotated[
        tuple[str, ...], Field(description="Corruptions to apply. Default: all 15 + 4.")
    ] = ()
    images: Annotated[
        int, Field(ge=1, description="Most images to use. Each is scored up to 95 times.")
    ] = 500
    baseline: Annotated[
        Path | None,
        Field(description="Another model's audit, for mCE. Default: AlexNet, for ImageNet models."),
    ] = None

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        asked = [name.casefold().replace("-", "_") for name in self.names]
        for name in set(asked) - set(_ALL):
            raise InputError(f"There is no corruption '{name}'. {choices(name, _ALL)}")
        names = tuple(name for name in _ALL if name in asked or not asked)
        part = data.select(paired.sampled(data, self.images, run, "corruptions"))
        notes = [severity_scale(model.spec.shape)]
        notes += [text for name, text in STAND_INS.items() if name in names]
        if len(part) < len(data):
            notes.append(
                f"It uses {len(part):,} of {len(data):,} images, as set by corruptions.images."
            )
        baseline = self._baseline(model, part, names, notes)
        return Job(
            replace(self, names=names),
            Cost(forward_images=len(part) * len(names) * len(_SEVERITIES)),
            partial(_find, model, data, part, run, names, baseline),
            inputs={"baseline": fingerprint(vars(baseline))} if self.baseline and baseline else {},
            notes=notes,
        )

    def _baseline(
        self, model: Classifier, part: ImageSet, names: tuple[str, ...], notes: list[str]
    ) -> _Baseline | None:
        if not set(BENCHMARK) <= set(names):
            notes.append("mCE needs all 15 corruptions.")
        elif self.baseline:
            return _audited_baseline(self.baseline, part)
        elif first_imagenet_output(model) is None or min(model.spec.shape) < 224:
            notes.append("For mCE, name another model's audit: --set corruptions.baseline=FOLDER.")
        else:
            if (classes := len(paired.present(part.table))) < 1000:
                notes.append(
                    f"AlexNet's errors are for all of ImageNet, and these images have {classes} "
                    "classes, so this mCE cannot be set beside published ones."
                )
            return _Baseline("AlexNet", dict(ALEXNET_ERROR), _ALEXNET_CLEAN_ERROR)
        return None


def _audited_baseline(folder: Path, part: ImageSet) -> _Baseline:
    audit = store.load_record(folder.parent if folder.is_file() else folder, AuditRecord)
    result = audit.results.get("corruptions")
    values = {key: e.value for key, e in result.estimates.items()} if result else {}
    errors = {name: values.get(f"error:{name}") or 0.0 for name in BENCHMARK}
    if result is None or not all(errors.values()):
        raise InputError(
            f"{folder} holds no error above zero for some of the 15 corruptions. "
            "Audit the baseline model with --probe corruptions."
        )
    if result.details["sample"] != _sample_name(part):
        raise InputError(
            f"{folder} was measured on other images. Audit both models on the same DATA, with the "
            "same --seed and corruptions.images."
        )
    return _Baseline(audit.subject.model.source, errors, values["clean_error"] or 0.0)


def _sample_name(part: ImageSet) -> str:
    return fingerprint(np.sort(part.table["digest"]))


def _error(column: str = "corrupted", /, **among: int) -> Share:
    return Share(column=column, equals="label", among=among, balance="label", differs=True)


def _find(
    model: Classifier,
    data: ImageSet,
    part: ImageSet,
    run: Run,
    names: tuple[str, ...],
    baseline: _Baseline | None,
) -> Finding:
    clean, parts = paired.clean_table(model, data, run, part), []
    with run.progress.task("Corruptions", len(part) * len(names) * len(_SEVERITIES)):
        for code, name in enumerate(names):
            found = run.evaluate(model, part, {str(s): Corrupt(name, s) for s in _SEVERITIES})
            for severity in _SEVERITIES:
                keys = {"corruption": code, "severity": severity, "benchmark": name in BENCHMARK}
                parts.append(
                    {
                        **clean,
                        **paired.columns({"corrupted": found[str(severity)]}),
                        **{key: np.full(len(part), value, np.int8) for key, value in keys.items()},
                    }
                )
    judged = {"benchmark": 1} if set(names) & set(BENCHMARK) else {}
    mean = _error("corrupted", **judged)
    once = _error("clean", corruption=0, severity=1)
    measures: dict[str, Measure] = {
        "clean_error": once,
        "mean_error": mean,
        "gap": Contrast(plus=(mean,), minus=(once,)),
    }
    for code, name in enumerate(names):
        measures[f"error:{name}"] = _error(corruption=code)
        measures |= {f"error:{name}:{s}": _error(corruption=code, severity=s) for s in _SEVERITIES}
    if baseline:
        measures |= _normalised(baseline, names, once)
    shown = {"clean": None, **{name: Corrupt(name, 3) for name in names}}
    return Finding(
        cue="corruptions",
        table=Table(joined(parts)),
        measures=measures,
        rule=None,
        exhibits=examples(model, part, run, shown, 1),
        details={
            "corruptions": list(names),
            "validation": [name for name in names if name in VALIDATION],
            "images": len(part),
            "sample": _sample_name(part),
            "baseline": vars(baseline) if baseline else None,
        },
    )


def _normalised(baseline: _Baseline, names: tuple[str, ...], clean: Share) -> dict[str, Measure]:
    """The baseline's errors count as exact."""
    errors = tuple(_error(corruption=names.index(name)) for name in BENCHMARK)
    theirs = np.array([baseline.errors[name] for name in BENCHMARK])
    found: dict[str, Measure] = {
        "mce": Weighted(shares=errors, factors=tuple(1 / (len(theirs) * theirs)))
    }
    if ((rises := theirs - baseline.clean_error) > 0).all():
        factors = 1 / (len(rises) * rises)
        found["relative_mce"] = Weighted(
            shares=(*errors, clean), factors=(*factors, -factors.sum())
        )
    return found
