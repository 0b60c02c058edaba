"""From images alone to a saved scan. Nothing here imports torch."""

import os
import platform
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from cuecheck.core.errors import InputError, UnmetNeedError, brief, choices
from cuecheck.core.files import Arrays, printable
from cuecheck.core.hashing import fingerprint
from cuecheck.core.locks import locked
from cuecheck.core.text import counted
from cuecheck.core.version import __version__
from cuecheck.data.decoder import Decoder, Loader
from cuecheck.data.imageset import ATTRIBUTE, SPLIT, ImageSet, ListedImages
from cuecheck.data.loading import Source, load_images, origin_of
from cuecheck.data.pooling import Pool, load_pool, pool_of
from cuecheck.engine.progress import Progress
from cuecheck.plugins import description, plugins, spelled
from cuecheck.report.numbers import VERDICT_ORDER, outcome
from cuecheck.results.finding import FILE
from cuecheck.results.record import (
    DataRecord,
    Images,
    ProbeResult,
    ScanEnvironment,
    ScanPlan,
    ScanSubject,
    scan_strength,
)
from cuecheck.scanning import survey as surveying
from cuecheck.scanning.survey import ScanFinding, Survey
from cuecheck.workflows import saved
from cuecheck.workflows.saved import Scan
from cuecheck.workflows.settings import build, group_settings, plan_of


def scan(
    data: Source,
    *,
    scans: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    allow: Sequence[str] = (),
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    root: str | os.PathLike[str] | None = None,
    value_range: str | Sequence[float] | None = None,
    max_pixels: int | None = None,
    loader: Loader | str | None = None,
    out: str | os.PathLike[str] | None = None,
    no_images: bool = False,
    seed: int = 0,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> Scan:
    """Rank the shortcuts that `data` offers, and write `audit.json` and `report.html` to `out`.

    Every split is read together, unless `split` names one. `scans` defaults to all that the data
    allows. The other arguments are those of `audit` and `load_images`. A cue on offer need not be
    one that a model uses: each result's `details["audit"]` is the command that tests that.
    """
    began, progress = time.perf_counter(), Progress(quiet)
    folder = None if out is None else Path(out).expanduser()
    known, asked = plugins("scan"), _names(scans or ())
    built = _build(asked, settings or {})
    if folder:
        saved.check_writable(folder)
    decoding = {"value_range": value_range, "max_pixels": max_pixels, "loader": loader}
    pool = _pool(data, split, columns, root, decoding)
    plans = {name: plan_of(known[name], one) for name, one in built.items()}
    plan = ScanPlan(seed=seed, scans=plans, allowed=_allowed(allow, pool.images))
    with locked(folder):
        if folder and not overwrite:
            saved.check_scan_unclaimed(folder, plan)

        pool, described, skipped = surveying.take_survey(pool, built, skip_unreadable, progress)
        subject = _subject(pool.images)
        if folder and not overwrite:
            saved.check_scan_unclaimed(folder, plan, subject)
        survey = Survey(pool, seed, plan.allowed, pictured=not no_images)
        results: dict[str, ProbeResult] = {}
        arrays: dict[str, Arrays] = {}
        for name, one in built.items():
            started = time.perf_counter()
            found = _examine(name, one, survey, described.pop(name), name in asked)
            result = (
                _filed(name, found, survey, folder, arrays)
                if isinstance(found, ScanFinding)
                else found
            )
            result.description = description(known[name])
            result.cost.seconds = time.perf_counter() - started
            results[name] = result
        order = sorted(results, key=lambda name: _rank(results[name]))
        versions = {"cuecheck": __version__, "python": platform.python_version()}
        record = Scan(
            images=Images(used=len(pool.images), skipped=skipped),
            ranking=[name for name in order if results[name].status == "ok"],
            results={name: results[name] for name in order},
            warnings=_warnings(subject, len(skipped)),
            subject=subject,
            plan=plan,
            environment=ScanEnvironment(
                versions={**versions, "numpy": np.__version__, "pillow": PIL.__version__},
                created=datetime.now(UTC).isoformat(timespec="seconds"),
                seconds=time.perf_counter() - began,
            ),
            pictured=not no_images,
        )
        record.arrays.update({**arrays, record.table: _listing(pool.images)})
        if folder and not saved.save(record, folder, overwrite):
            progress.warn(f"A scan failed, so {folder} keeps its earlier, complete results.")
    return record


def _names(given: Sequence[str]) -> list[str]:
    entries = [given] if isinstance(given, str) else given
    return [spelled(name) for entry in entries for name in entry.split(",") if name.strip()]


def _build(asked: Sequence[str], settings: Mapping[str, Any]) -> dict[str, surveying.Scan]:
    known, given = plugins("scan"), group_settings(settings, "scan")
    for name in asked:
        if name not in known:
            raise InputError(f"There is no scan '{name}'. {choices(name, known)}")
    built = {name: build(plugin, given.get(name, {})) for name, plugin in known.items()}
    return {name: one for name, one in built.items() if name in asked or not asked}


def _pool(
    data: Source,
    split: str | None,
    columns: Mapping[str, str] | None,
    root: str | os.PathLike[str] | None,
    decoding: Mapping[str, Any],
) -> Pool:
    if isinstance(data, str | os.PathLike):
        return load_pool(origin_of(data, split, columns, root, Decoder.of(**decoding)))
    if not isinstance(data, ImageSet):
        data = load_images(data, split=split, columns=columns, root=root, **decoding)
    elif split or columns or root or any(value is not None for value in decoding.values()):
        raise InputError("These images are listed already. Give split and columns with a path.")
    if not isinstance(data, ListedImages):
        raise InputError(
            f"A scan reads image files, which a {type(data).__name__} does not have. "
            "Give the path of a folder or a manifest."
        )
    return pool_of(data)


def _allowed(given: Sequence[str], images: ListedImages) -> list[str]:
    """Returns the scans and attributes of `--allow`. A probe's name stands for its scan."""
    known = {spelled(cue): cue for cue in images.attribute_values}
    known |= {name: name for name in plugins("scan")}
    scans = plugins("scan").items()
    every = {p: name for name, one in scans for p in getattr(one.build, "allowed_by", ())} | known
    for cue in (typed := _names(given)):
        if cue not in every:
            raise InputError(
                f"--allow {cue} names no scan or attribute. {choices(cue, known.values())}"
            )
    return sorted({every[cue] for cue in typed})


def _examine(
    name: str, one: surveying.Scan, survey: Survey, described: Arrays | str, asked: bool
) -> ScanFinding | ProbeResult:
    if isinstance(described, str):
        return ProbeResult(status="failed", reason=described)
    try:
        return one.examine(survey, described)
    except UnmetNeedError as error:
        if asked:
            raise InputError(f"The {name} scan cannot run. {error}") from error
        return ProbeResult(status="skipped", reason=printable(str(error)))
    except Exception as error:  # one scan's crash must not cost the others their results
        return ProbeResult(status="failed", reason=printable(brief(error)))


def _filed(
    name: str, offer: ScanFinding, survey: Survey, folder: Path | None, arrays: dict[str, Arrays]
) -> ProbeResult:
    """Completes a scan's result, and adds its table and exhibits to `arrays`."""
    result = offer.result
    result.cue, result.table = name, f"tables/{name}.npz"
    result.exhibits = {exhibit: f"{name}/{exhibit}.npz" for exhibit in offer.exhibits}
    keys = [key for exhibit in offer.exhibits.values() for key in exhibit]
    result.files = [f"{name}/{key.removeprefix(FILE)}" for key in keys if key.startswith(FILE)]
    arrays[result.table] = dict(offer.table)
    arrays.update({file: offer.exhibits[exhibit] for exhibit, file in result.exhibits.items()})
    data = [*survey.pool.addresses[survey.pool.held_out], *offer.audit]
    if offer.manifest and folder:
        data = [printable(folder / name / offer.manifest), *offer.audit]
    elif offer.manifest:  # it is not on disk
        data = survey.pool.addresses[survey.pool.held_out]
    options = survey.images.decoder.options()
    result.details["audit"] = ["cuecheck", "audit", "MODEL", *data, *options]
    if result.allowed or name in survey.allowed:
        result.allowed, result.verdict, result.images_needed = True, "measured", None
        for judgement in result.classes.values():
            judgement.verdict, judgement.images_needed = "measured", None
    return result


def _rank(result: ProbeResult) -> tuple[int, float]:
    return VERDICT_ORDER.index(outcome(result)), -scan_strength(result)


def _subject(images: ListedImages) -> ScanSubject:
    table = images.table
    counts = np.bincount(table["label"], minlength=len(images.class_names)).tolist()
    splits = np.unique(table[SPLIT], return_counts=True)
    attributes = [table[ATTRIBUTE + name] for name in images.attribute_values]
    data = DataRecord(
        source=images.source,
        fingerprint=fingerprint(
            images.fingerprint(), table[SPLIT], images.attribute_values, attributes
        ),
        units=len(np.unique(table["group"])),
        notes=[printable(note) for note in images.notes],
    )
    return ScanSubject(
        data=data,
        classes=dict(zip(images.class_names, counts, strict=True)),
        splits={str(name): int(count) for name, count in zip(*splits, strict=True) if name},
    )


def _warnings(subject: ScanSubject, skipped: int) -> list[str]:
    warnings = [f"Left out {counted(skipped, 'unreadable image')}."] if skipped else []
    if len(subject.classes) < 2:
        warnings.append("The data has one class, so no cue can tell classes apart.")
    return warnings


def _listing(images: ListedImages) -> Arrays:
    table = images.table
    return {
        "path": np.array([printable(path) for path in table["path"]]),
        "label": table["label"].astype(np.int32),
        "split": table[SPLIT],
        "unit": table["group"].astype(np.int32),
        "copy": table["copy"].astype(np.int32),
        "class_names": np.array(images.class_names),
    }
