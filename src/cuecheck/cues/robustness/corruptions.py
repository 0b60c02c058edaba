"""The `corruptions` probe, and the edit that applies one corruption at one severity.

The severities are the constants of ImageNet-C and CIFAR-10-C (Hendrycks and Dietterich, 2019).
"""

from collections.abc import Callable, Mapping, Sequence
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
from cuecheck.cues.robustness import optics, weather
from cuecheck.cues.robustness.optics import Sampler, truncate_
from cuecheck.cues.robustness.view import Baseline, CorruptionsDetails, CorruptionsView
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import first_imagenet_output
from cuecheck.plugins import register
from cuecheck.probing import paired
from cuecheck.probing.probe import Job, Planned
from cuecheck.results import store
from cuecheck.results.finding import Finding
from cuecheck.results.record import AuditRecord, Cost
from cuecheck.stats.measures import Contrast, Measure, Share, Weighted

# Each takes images, a `Sampler` and one severity's constants, and returns a tensor of its own.
EDITS: Mapping[str, Callable[..., Tensor]] = {
    "gaussian_noise": optics.gaussian_noise,
    "shot_noise": optics.shot,
    "impulse_noise": optics.impulse,
    "defocus_blur": optics.defocus,
    "glass_blur": optics.glass,
    "motion_blur": optics.motion,
    "zoom_blur": optics.zoom,
    "snow": weather.snow,
    "frost": weather.frost,
    "fog": weather.fog,
    "brightness": optics.brightness,
    "contrast": optics.contrast,
    "elastic_transform": optics.elastic,
    "pixelate": optics.pixelate,
    "jpeg_compression": optics.jpeg,
    "speckle_noise": optics.speckle,
    "gaussian_blur": optics.gaussian_blur,
    "spatter": weather.spatter,
    "saturate": optics.saturate,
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
    "photographs, so its error can differ from published figures."
}

# Most edits pass over their images many times, so a CPU takes as many as stay in its cache.
CPU_PIXELS = 220_000
_SEVERITIES = (1, 2, 3, 4, 5)
_ALEXNET_CLEAN_ERROR = 0.435

Severities = Mapping[str, Sequence[tuple[float, ...]]]

IMAGENET_SIDE = 224
CIFAR_SIDE = 32
LARGEST_SMALL_SIDE = 64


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
                sampler = Sampler((height, width), scale, seeds[part].tolist(), purpose)
                edited = EDITS[self.name](images[part].float().contiguous(), sampler, *constants)
                corrupted[part] = truncate_(edited)
        return batch.with_images(corrupted)


_ALL = BENCHMARK + VALIDATION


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
        given = baseline if self.baseline else None
        return Job(
            replace(self, names=names),
            Cost(forward_images=len(part) * len(names) * len(_SEVERITIES)),
            partial(_find, model, data, part, run, names, baseline),
            inputs={"baseline": fingerprint(given.model_dump())} if given else {},
            notes=notes,
        )

    def _baseline(
        self, model: Classifier, part: ImageSet, names: tuple[str, ...], notes: list[str]
    ) -> Baseline | None:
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
            return Baseline(
                name="AlexNet", errors=dict(ALEXNET_ERROR), clean_error=_ALEXNET_CLEAN_ERROR
            )
        return None


def _audited_baseline(folder: Path, part: ImageSet) -> Baseline:
    audit = store.load_record(folder.parent if folder.is_file() else folder, AuditRecord)
    result = audit.results.get("corruptions")
    values = {key: e.value for key, e in result.estimates.items()} if result else {}
    errors = {name: values.get(f"error:{name}") or 0.0 for name in BENCHMARK}
    if result is None or not all(errors.values()):
        raise InputError(
            f"{folder} holds no error above zero for some of the 15 corruptions. "
            "Audit the baseline model with --probe corruptions."
        )
    if CorruptionsView().read(result).sample != _sample_name(part):
        raise InputError(
            f"{folder} was measured on other images. Audit both models on the same DATA, with the "
            "same --seed and corruptions.images."
        )
    return Baseline(
        name=audit.subject.model.source, errors=errors, clean_error=values["clean_error"] or 0.0
    )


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
    baseline: Baseline | None,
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
        exhibits=paired.examples(model, part, run, shown, 1),
        details=CorruptionsDetails(
            corruptions=list(names),
            validation=[name for name in names if name in VALIDATION],
            images=len(part),
            sample=_sample_name(part),
            baseline=baseline,
        ).model_dump(),
    )


def _normalised(baseline: Baseline, names: tuple[str, ...], clean: Share) -> dict[str, Measure]:
    """Defines mCE and relative mCE, taking the baseline's errors as exact."""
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


def _each(*values: float) -> list[tuple[float, ...]]:
    return [(value,) for value in values]


IMAGENET: Severities = {
    "gaussian_noise": _each(0.08, 0.12, 0.18, 0.26, 0.38),
    "shot_noise": _each(60, 25, 12, 5, 3),
    "impulse_noise": _each(0.03, 0.06, 0.09, 0.17, 0.27),
    "defocus_blur": [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
    "glass_blur": [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    "motion_blur": [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
    "zoom_blur": [(0.01, 12), (0.01, 16), (0.02, 11), (0.02, 13), (0.03, 11)],
    "snow": [
        (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
        (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
        (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
        (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
    ],
    "frost": [(1, 0.4, 1), (0.8, 0.6, 1), (0.7, 0.7, 1), (0.65, 0.7, 1), (0.6, 0.75, 1)],
    "fog": [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    "brightness": _each(0.1, 0.2, 0.3, 0.4, 0.5),
    "contrast": _each(0.4, 0.3, 0.2, 0.1, 0.05),
    # The form in imagecorruptions, which has no affine part and worsens at every step.
    "elastic_transform": [(alpha, 2.24, 0) for alpha in (14, 18.2, 23.8, 28, 33.6)],
    "pixelate": _each(0.6, 0.5, 0.4, 0.3, 0.25),
    "jpeg_compression": _each(25, 18, 15, 10, 7),
    "speckle_noise": _each(0.15, 0.2, 0.35, 0.45, 0.6),
    "gaussian_blur": _each(1, 2, 3, 4, 6),
    "spatter": [
        (0.65, 0.3, 4, 0.69, 0.6, 0),
        (0.65, 0.3, 3, 0.68, 0.6, 0),
        (0.65, 0.3, 2, 0.68, 0.5, 0),
        (0.65, 0.3, 1, 0.65, 0, 1.5),
        (0.67, 0.4, 1, 0.65, 0, 1.5),
    ],
    "saturate": [(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)],
}

CIFAR: Severities = {
    "gaussian_noise": _each(0.04, 0.06, 0.08, 0.09, 0.1),
    "shot_noise": _each(500, 250, 100, 75, 50),
    "impulse_noise": _each(0.01, 0.02, 0.03, 0.05, 0.07),
    "defocus_blur": [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    "glass_blur": [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
    "motion_blur": [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    "zoom_blur": [(0.01, 7), (0.01, 12), (0.01, 16), (0.01, 21), (0.01, 26)],
    "snow": [
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
    ],
    "frost": [(1, 0.2, 5), (1, 0.3, 5), (0.9, 0.4, 5), (0.85, 0.4, 5), (0.75, 0.45, 5)],
    "fog": [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    "brightness": _each(0.05, 0.1, 0.15, 0.2, 0.3),
    "contrast": _each(0.75, 0.5, 0.4, 0.3, 0.15),
    "elastic_transform": [
        (0, 0, 2.56),
        (1.6, 6.4, 2.24),
        (2.56, 1.92, 1.92),
        (3.2, 1.28, 1.6),
        (3.2, 0.96, 0.96),
    ],
    "pixelate": _each(0.95, 0.9, 0.85, 0.75, 0.65),
    "jpeg_compression": _each(80, 65, 58, 50, 40),
    "speckle_noise": _each(0.06, 0.1, 0.12, 0.16, 0.2),
    "gaussian_blur": _each(0.4, 0.6, 0.7, 0.8, 1),
    "spatter": [
        (0.62, 0.1, 0.7, 0.7, 0.5, 0),
        (0.65, 0.1, 0.8, 0.7, 0.5, 0),
        (0.65, 0.3, 1, 0.69, 0.5, 0),
        (0.65, 0.1, 0.7, 0.69, 0, 0.6),
        (0.65, 0.1, 0.5, 0.68, 0, 0.6),
    ],
    "saturate": [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)],
}


def table_for(shape: tuple[int, int]) -> tuple[Severities, float]:
    """Returns the constants for this (height, width), and the factor that scales their lengths."""
    side = min(shape)
    if side > LARGEST_SMALL_SIDE:
        return IMAGENET, side / IMAGENET_SIDE
    # Many of CIFAR-10-C's lengths are under a pixel already, and would vanish if shrunk.
    return CIFAR, max(1, side / CIFAR_SIDE)


def severity_scale(shape: tuple[int, int]) -> str:
    """Says in a sentence which constants images of this (height, width) get."""
    table, scale = table_for(shape)
    source = "ImageNet-C's" if table is IMAGENET else "CIFAR-10-C's milder"
    scaled = "" if scale == 1 else f", with lengths such as blur radii scaled by {scale:.3g}"
    return f"At {shape[0]}x{shape[1]} the severities use {source} constants{scaled}."
