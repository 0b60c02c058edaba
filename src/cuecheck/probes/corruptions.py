"""The `corruptions` probe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, choices
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import Table, joined
from cuecheck.data.imageset import ImageSet
from cuecheck.evidence import paired
from cuecheck.evidence.pictures import examples
from cuecheck.interventions import corruptions
from cuecheck.interventions.corruptions import ALEXNET_ERROR, BENCHMARK, VALIDATION, Corrupt
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import first_imagenet_output
from cuecheck.plugins import Job, Planned, register
from cuecheck.results import store
from cuecheck.results.finding import Finding
from cuecheck.results.record import AuditRecord, Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Contrast, Measure, Share, Weighted

_ALL = BENCHMARK + VALIDATION
_SEVERITIES = (1, 2, 3, 4, 5)
_ALEXNET_CLEAN_ERROR = 0.435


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
        notes = [corruptions.severity_scale(model.spec.shape)]
        notes += [text for name, text in corruptions.STAND_INS.items() if name in names]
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
            found = run.predict_each(model, part, {str(s): Corrupt(name, s) for s in _SEVERITIES})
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
