"""Which files in the folder of `mitigate` are its own, and which command may add to them."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError
from cuecheck.core.files import read_text, write_text
from cuecheck.models.saved import CONSTANTS, DESCRIPTION, WEIGHTS
from cuecheck.results.comparison import ORIGINAL
from cuecheck.results.store import RECORD_FILE
from cuecheck.workflows import compare, saved
from cuecheck.workflows.mitigation.plan import MitigationPlan
from cuecheck.workflows.mitigation.production import untouched_lists
from cuecheck.workflows.saved import MEND, audits_under
from cuecheck.workflows.settings import flattened

_MODEL_FILES = (WEIGHTS, CONSTANTS, DESCRIPTION)

_CLAIM = "mitigation.json"
_CLAIM_VERSION = 2


def claim(
    plan: MitigationPlan,
    inputs: Mapping[str, object],
    reads: Sequence[Path],
    sources: Sequence[str],
) -> None:
    """Reserves `plan.out` for this command. A repeat may add remedies, and change nothing else.

    `inputs` identify the model and the images. `reads` are the model's files and `sources` the
    images' paths, which no result may replace.
    """
    if (out := plan.out) is None:
        return
    for file in reads:
        if file.is_relative_to((out / "models").resolve()):
            raise InputError(
                f"{file} is an input, and results would go beside or over it. Choose another --out."
            )
    ours = json.loads(json.dumps({**inputs, **plan.identity()}))
    version, earlier = _read_claim(out / _CLAIM)
    if not plan.overwrite:
        _check_repeat(out, version, earlier, ours)
    own = _own_files(out)
    doomed: list[Path] = []
    if plan.overwrite:
        read = {Path(source).resolve() for source in sources}
        doomed = [*own, *(file for file in untouched_lists(out) if file.resolve() not in read)]
    named = (*reads, *sources, *flattened(plan.settings).values())
    texts = (os.path.expanduser(one) for one in named if isinstance(one, str | Path))  # noqa: PTH111
    _check_spared(out, doomed, map(Path, filter(os.path.exists, texts)))
    # A killed run may have left the files of a remedy that it began without a record.
    begun = [name for name in plan.plugins if f"{name} settings" not in earlier]
    _check_clear(out, [ORIGINAL, *begun], own)
    kept = {} if plan.overwrite else earlier
    with saved.writing(out):
        saved.remove(out, doomed)
        _write_claim(out, {**kept, **ours})
    if plan.no_images:  # also from the remedies that this run leaves as they are
        for home, _ in _own_audits(out):
            saved.remove_pictures(home)


def claim_further(plan: MitigationPlan, remedy: str) -> None:
    """Reserves the places of a remedy that was added to the plan after the folder was claimed."""
    if (out := plan.out) is None:
        return
    key = f"{remedy} settings"
    ours = {key: json.loads(json.dumps(plan.identity()[key]))}
    version, earlier = _read_claim(out / _CLAIM)
    _check_repeat(out, version, earlier, ours)
    if key not in earlier:
        _check_clear(out, [remedy], _own_files(out))
        with saved.writing(out):
            _write_claim(out, {**earlier, **ours})


def discard(plan: MitigationPlan, row: Path) -> None:
    """Deletes the model and the audits that an earlier run saved under that name."""
    if (out := plan.out) is not None:
        homes = out / "models" / row, out / "audits" / row
        with saved.writing(out):
            saved.remove(out, [f for f in _own_files(out) if any(map(f.is_relative_to, homes))])


def _write_claim(out: Path, inputs: Mapping[str, object]) -> None:
    content = {"schema_version": _CLAIM_VERSION, "inputs": inputs}
    write_text(out / _CLAIM, json.dumps(content, indent=1) + "\n")


def _read_claim(path: Path) -> tuple[int | None, dict[str, Any]]:
    """Returns the file's format version and inputs, or None and nothing if it cannot be read."""
    try:
        content = json.loads(read_text(path))
        return content["schema_version"], dict(content["inputs"])
    except (ValueError, KeyError, TypeError):
        return None, {}


def _check_repeat(
    out: Path, version: int | None, earlier: Mapping[str, Any], ours: Mapping[str, Any]
) -> None:
    """Refuses a folder that holds the results of any other command."""
    if not (out / _CLAIM).exists():
        records = compare.COMPARISON_FILE, compare.DOMAINS_FILE, RECORD_FILE, saved.REPORT_FILE
        for name in ("models", "audits", *records):
            if (out / name).exists():
                raise InputError(f"{out} already holds {name}. {MEND}")
    elif version is None:
        raise InputError(f"{out / _CLAIM} cannot be read. {MEND}")
    elif version != _CLAIM_VERSION:
        raise InputError(
            f"{out} holds the results of another release of Cuecheck, which this one can open but "
            f"not add to. {MEND}"
        )
    for what, value in ours.items():
        if earlier.get(what, value) != value:
            raise InputError(f"{out} already holds results with other {what}. {MEND}")


def _own_audits(out: Path) -> Iterator[tuple[Path, saved.Audit]]:
    """Yields the audits that `mitigate` wrote, and none that the user made or copied there."""
    for folder in audits_under(out / "audits"):
        with suppress(InputError):
            audit = saved.without_arrays(folder)
            if isinstance(audit, saved.Audit) and audit.environment.command is None:
                part, training = audit.mitigation, audit.subject.model.training
                row = part.row if part else training and training.remedy
                if row and folder.is_relative_to(out / "audits" / row):
                    yield folder, audit


def _own_files(out: Path) -> list[Path]:
    """Lists the files that `mitigate` wrote.

    Each record comes after its files, so that a kill while deleting leaves none unnamed.
    """
    files, records = [], list[tuple[Path, saved.Audit | saved.Scan]](_own_audits(out))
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


def _check_spared(out: Path, doomed: Iterable[Path], inputs: Iterable[Path]) -> None:
    places = {place.resolve() for file in doomed for place in (file, file.parent) if place != out}
    for path in inputs:
        if path.resolve() in places:
            raise InputError(
                f"{path} is an input, and --overwrite would remove it. Choose another --out."
            )


def _check_clear(out: Path, remedies: Iterable[str], ours: Iterable[Path]) -> None:
    """Refuses if a file of the user's is where one of those remedies' results would go."""
    known = set(ours)
    names = {"models": _MODEL_FILES, "audits": (RECORD_FILE, saved.REPORT_FILE, "tables/clean.npz")}
    for remedy in remedies:
        for kind, files in names.items():
            for name in files:
                for file in (out / kind / remedy).rglob(name):
                    if file not in known:
                        raise saved.in_the_way(file)
