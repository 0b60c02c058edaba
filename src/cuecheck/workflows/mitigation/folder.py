"""Which files in the folder of `mitigate` are its own, and which command may add to them."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError
from cuecheck.core.files import read_text
from cuecheck.models.saved import CONSTANTS, DESCRIPTION, WEIGHTS
from cuecheck.plugins import spelled
from cuecheck.results.record import Environment
from cuecheck.results.store import RECORD_FILE
from cuecheck.workflows import compare, saved
from cuecheck.workflows.request import ALL, DEFAULT, Request
from cuecheck.workflows.saved import audits_under

_MODEL_FILES = (WEIGHTS, CONSTANTS, DESCRIPTION)

TRAIN, PROBES, DOMAINS = "train settings", "probes or their settings", "domain settings"

Claim = Mapping[str, Any]


def own_audits(out: Path) -> Iterator[tuple[Path, saved.Audit]]:
    """Without any that the user has made or copied there under another name."""
    for folder in audits_under(out / "audits"):
        with suppress(InputError):
            audit = saved.without_arrays(folder)
            if isinstance(audit, saved.Audit) and audit.environment.command is None:
                training = audit.subject.model.training
                if training and folder.is_relative_to(out / "audits" / training.remedy):
                    yield folder, audit


def own_files(out: Path) -> list[Path]:
    """Each record comes after its files, so that a kill while deleting leaves none unnamed."""
    files, records = [], list[tuple[Path, saved.Audit | saved.Scan]](own_audits(out))
    with suppress(InputError):
        plain = isinstance(compare.load_comparison(out), compare.Comparison)
        record_file = compare.COMPARISON_FILE if plain else compare.DOMAINS_FILE
        files += [out / saved.REPORT_FILE, out / record_file]
    with suppress(InputError):
        records.append((out, saved.without_arrays(out)))
    for folder, record in records:
        files += [folder / name for name in (*saved.own_files(record), RECORD_FILE)]
    for file in (out / "models").rglob(DESCRIPTION):
        with suppress(ValueError, KeyError, TypeError):
            remedy = json.loads(read_text(file))["training"]["remedy"]
            if file.is_relative_to(out / "models" / remedy):
                files += [file.with_name(name) for name in _MODEL_FILES]
    return [file for file in files if file.is_file()]


def check_spared(out: Path, doomed: Iterable[Path], inputs: Iterable[Path]) -> None:
    places = {place.resolve() for file in doomed for place in (file, file.parent) if place != out}
    for path in inputs:
        if path.resolve() in places:
            raise InputError(
                f"{path} is an input, and --overwrite would remove it. Choose another --out."
            )


def check_clear(out: Path, remedies: Iterable[str], ours: Iterable[Path]) -> None:
    """Refuses if a file of the user's is where one of those remedies' results would go."""
    known = set(ours)
    names = {"models": _MODEL_FILES, "audits": (RECORD_FILE, saved.REPORT_FILE, "tables/clean.npz")}
    for remedy in remedies:
        for kind, files in names.items():
            for name in files:
                for file in (out / kind / remedy).rglob(name):
                    if file not in known:
                        raise saved.in_the_way(file)


def differences(
    earlier: Claim, ours: Claim, built: Claim, request: Request, control: Environment | None
) -> Iterator[str]:
    """`built` has the object behind each entry of settings, and behind each probe.

    `control` is from the control's audit, if that was reached.
    """
    for what, new in ours.items():
        old = earlier.get(what, None if what == DOMAINS else new)
        if what == PROBES:
            same = _same_probes(old, new, built, request, control)
        elif what == TRAIN:
            same = _same_settings(old, new, built[what])
        else:
            same = _same_plugin(old, new, built[what]) if what in built else old == new
        if not same:
            yield what


def _same_probes(
    old: Claim, new: Claim, built: Claim, request: Request, control: Environment | None
) -> bool:
    if old["allow"] != new["allow"] or old["given"].keys() != new["given"].keys():
        return False
    before, now = ({**one, **one["given"]} for one in (old, new))
    if old.keys() != new.keys():
        named = _named(request.probes)
        # Without an audit, it shows only that probes were run, and that no new one is asked for.
        alike = len(old) > 2 and not request.asked & (new.keys() - old.keys())
        if control:
            alike = named == _named(control.given_probes)
        if not (alike and named & {DEFAULT, ALL}):
            return False
    given = {f"{probe}.{name}" for probe, name in request.given}
    given.update(control.given_settings if control else ())
    for probe in before.keys() & now.keys() - {"allow", "given"}:
        one, other = before[probe], now[probe]
        revised = other["settings"] if one["revision"] != other["revision"] else ()
        free = [name for name in revised if f"{probe}.{name}" not in given]
        if not _same_plugin(one, other, built[probe], free):
            return False
    return True


def _named(probes: Collection[str]) -> set[str]:
    return {spelled(name) for name in probes} or {DEFAULT}


def _same_plugin(old: Claim, new: Claim, plugin: Any, free: Collection[str] = ()) -> bool:
    """`free` are the settings whose defaults may have changed."""
    settings = old["settings"]
    if old["revision"] != new["revision"]:  # which may have dropped some
        settings = {n: v for n, v in settings.items() if n in new["settings"]}
    settings = {**settings, **{name: new["settings"][name] for name in free}}
    return old["files"] == new["files"] and _same_settings(settings, new["settings"], plugin)


def _same_settings(old: Claim, new: Claim, owner: Any) -> bool:
    """A setting that did not exist was at its default."""
    fields = [f for f in dataclasses.fields(owner) if f.default is not dataclasses.MISSING]
    defaults = json.loads(json.dumps({f.name: f.default for f in fields}, default=str))
    return bool({**defaults, **old} == {**defaults, **new})
