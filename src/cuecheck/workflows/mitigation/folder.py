"""Which files in the folder of `mitigate` are its own results. Only their records can say."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cuecheck.core.errors import InputError
from cuecheck.core.files import read_text
from cuecheck.models.saved import CONSTANTS, DESCRIPTION, WEIGHTS
from cuecheck.results.store import RECORD_FILE
from cuecheck.workflows import compare, saved
from cuecheck.workflows.unpicturing import audits_under

_MODEL_FILES = (WEIGHTS, CONSTANTS, DESCRIPTION)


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
