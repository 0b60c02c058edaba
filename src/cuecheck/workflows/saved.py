"""An audit's folder: claiming it, filling it, and opening it again."""

import html
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cuecheck.core.errors import InputError
from cuecheck.core.files import all_or_nothing, partials_of, read_text, write_text
from cuecheck.core.locks import locked
from cuecheck.report.answer import answer_of, model_name
from cuecheck.report.page import render
from cuecheck.report.scan import headlines, render_scan
from cuecheck.report.terminal import summary
from cuecheck.results import store
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import (
    SCHEMA_VERSION,
    AuditRecord,
    Plan,
    Results,
    ScanPlan,
    ScanRecord,
    ScanSubject,
    Subject,
)
from cuecheck.results.store import image_columns, images_csv, metrics

if TYPE_CHECKING:
    import pandas

REPORT_FILE = "report.html"
SUMMARY_FILE, IMAGES_FILE = "summary.md", "images.csv"
MEND = "Choose another --out, or add --overwrite to replace it."


class Audit(AuditRecord):
    """The record of an audit, with the fields of `audit.json`. It draws itself in a notebook."""

    def __repr__(self) -> str:
        return f"<Audit of {model_name(self)}: {answer_of(self).sentence}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return framed(render(self))

    def metrics(self) -> dict[str, float]:
        """The figures as one flat dictionary, as MLflow's and Weights & Biases' loggers take."""
        return metrics(self)

    def to_pandas(self) -> "pandas.DataFrame":
        """`images.csv`: each image's answer, and whether it has and turns on each shortcut."""
        import pandas

        columns = image_columns(self)
        flags = {name: "boolean" for name in columns if name.startswith(("has:", "turns_on:"))}
        return pandas.DataFrame(columns).astype(flags)


class Scan(ScanRecord):
    """The record of a scan, with the fields of its `audit.json`. It draws itself in a notebook."""

    def __repr__(self) -> str:
        found = " ".join(headline.text for headline in headlines(self))
        return f"<Scan of {self.subject.data.source}: {found}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return framed(render_scan(self))


def write_pages(record: Audit | Scan, folder: Path) -> None:
    """Writes the report, and for an audit `summary.md` and `images.csv`."""
    if isinstance(record, Scan):
        write_text(folder / REPORT_FILE, render_scan(record))
        return
    write_text(folder / REPORT_FILE, render(record))
    if record.verdict:  # beside an older audit, files of these names would be the user's own
        write_text(folder / SUMMARY_FILE, summary(record))
        write_text(folder / IMAGES_FILE, images_csv(record))


def framed(page: str) -> str:
    """Wraps a whole report in an iframe, for a notebook."""
    escaped = html.escape(page, quote=True)
    return f'<iframe srcdoc="{escaped}" style="width:100%;height:48rem;border:0"></iframe>'


def load_audit(folder: str | os.PathLike[str]) -> Audit | Scan:
    """Open the audit or the scan saved in `folder`, by this or any earlier release."""
    path = results_folder(folder)
    return store.load(path, Scan) if store.holds_scan(path) else store.load(path, Audit)


def without_arrays(folder: Path) -> Audit | Scan:
    """Loads the audit or scan in `folder`, leaving its .npz files unread."""
    if store.holds_scan(folder):
        return store.load_record(folder, Scan)
    return store.load_record(folder, Audit)


def redraw(folder: Path) -> tuple[Audit | Scan, Path]:
    """Writes the pages of a saved audit or scan again. Returns it, and its report's path."""
    home = results_folder(folder)
    without_arrays(home)  # a wrong folder is refused before it is locked
    with writing(home), locked(home):
        write_pages(audit := load_audit(home), home)
    return audit, home / REPORT_FILE


def save(audit: Audit | Scan, folder: Path, overwrite: bool) -> bool:
    """Writes all or nothing. Returns False if a failure would replace an earlier result."""
    try:
        earlier = without_arrays(folder)
    except InputError:
        earlier = audit
    failed = audit.failed_probes()
    if not overwrite and any(r.status == "ok" and n in failed for n, r in earlier.results.items()):
        return False
    _check_clear(folder, own_files(audit), overwrite)
    with writing(folder):
        with all_or_nothing():
            store.save(audit, folder)
            write_pages(audit, folder)
        remove(folder, [folder / name for name in own_files(earlier) - own_files(audit)])
    return True


def own_files(record: Results) -> set[str]:
    """Names the files that Cuecheck writes for this record, apart from `audit.json`."""
    answered = isinstance(record, Audit) and record.verdict
    return {*record.files(), REPORT_FILE, *((SUMMARY_FILE, IMAGES_FILE) if answered else ())}


def remove(folder: Path, files: Iterable[Path]) -> None:
    """Deletes the files, and any folders inside `folder` that this leaves empty."""
    for file in files:
        file.unlink(missing_ok=True)
        with suppress(OSError):
            for parent in file.relative_to(folder).parents[:-1]:
                (folder / parent).rmdir()


def in_the_way(path: Path, mend: str = "Move it, or choose another --out.") -> InputError:
    return InputError(f"{path} is in the way, and no record of Cuecheck's names it. {mend}")


def _check_clear(folder: Path, names: Iterable[str], overwrite: bool = False) -> None:
    """Refuses if writing `names` would replace a file that is the user's own."""
    ours = _recorded_files(folder)
    for name in sorted(set(names) - ours):
        path = folder / name
        if path.parent != folder and path.parent.is_file():
            raise in_the_way(path.parent)
        if not os.path.lexists(path):
            continue
        # Such names are common among users' files, which --overwrite is not meant for.
        if path.is_dir() or (name in (SUMMARY_FILE, IMAGES_FILE) and not _has_summary(folder)):
            raise in_the_way(path)
        if not overwrite:
            raise in_the_way(path, MEND)


def _recorded_files(folder: Path) -> set[str]:
    """Names the files of the folder's record, or of one that a kill left half-renamed."""
    names: set[str] = set()
    for file in (record := folder / store.RECORD_FILE, *partials_of(record)):
        for kind in (Audit, Scan):
            with suppress(InputError):
                names |= own_files(store.read_json(file, kind, "audit", SCHEMA_VERSION))
    return names


def _has_summary(folder: Path) -> bool:
    try:
        return bool(re.match(r"### . Cuecheck: ", read_text(folder / SUMMARY_FILE)))
    except InputError:
        return False


def _expected_files(probes: Collection[str]) -> list[str]:
    """Names the files that are known before the work starts. `save` checks the rest."""
    return [name for one in probes for name in (f"tables/{one}.npz", f"{one}/{EXAMPLES}.npz")]


def check_writable(folder: Path) -> None:
    """Checks without making the folder, so that a run that stops leaves nothing behind."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with writing(folder), tempfile.TemporaryFile(dir=nearest) as file:
        file.write(bytes(4096))  # a full disk still takes an empty file


def writable_by_first(folder: Path | None, is_first: bool) -> Path | None:
    """Returns the folder, checked, to a run's first process. The others write nothing."""
    if folder is None or not is_first:
        return None
    check_writable(folder)
    return folder


def _earlier_record(folder: Path) -> Audit | Scan | None:
    if not (folder / store.RECORD_FILE).exists():
        if (folder / REPORT_FILE).exists():
            raise InputError(f"{folder} holds a {REPORT_FILE} that is not an audit's. {MEND}")
        return None
    try:
        return without_arrays(folder)
    except InputError as error:
        raise InputError(f"{folder} holds an audit.json that cannot be read. {MEND}") from error


def check_scan_unclaimed(folder: Path, plan: ScanPlan, subject: ScanSubject | None = None) -> None:
    """Refuses a folder with other results. `subject` is known once the images are read."""
    earlier = _earlier_record(folder)
    _check_clear(folder, [ScanRecord.model_fields["table"].default, *_expected_files(plan.scans)])
    if earlier is None:
        return
    if isinstance(earlier, Audit):
        raise InputError(f"{folder} already holds a model's audit. {MEND}")
    if earlier.plan != plan:
        raise InputError(f"{folder} already holds a scan with other settings or seed. {MEND}")
    if subject and earlier.subject.data.fingerprint != subject.data.fingerprint:
        raise InputError(f"{folder} already holds a scan of other images. {MEND}")


def check_unclaimed(folder: Path, subject: Subject, plan: Plan) -> None:
    """Refuses a folder that holds any results other than those of this very audit."""
    earlier, always = _earlier_record(folder), [SUMMARY_FILE, IMAGES_FILE, "tables/clean.npz"]
    _check_clear(folder, [*always, *_expected_files([*plan.probes, "shortcuts", "heat-maps"])])
    if earlier is None:
        return
    if isinstance(earlier, Scan):
        raise InputError(f"{folder} already holds a scan. {MEND}")
    old, new = earlier.subject, subject
    same = {
        "another model": old.model.fingerprint == new.model.fingerprint,
        "other preprocessing": old.model.preprocessing == new.model.preprocessing,
        "other images": old.data.fingerprint == new.data.fingerprint,
        "another class mapping": (old.classes, old.only_present_classes)
        == (new.classes, new.only_present_classes),
        "a model that gives other outputs": len(old.model.signature) == len(new.model.signature)
        and np.allclose(old.model.signature, new.model.signature, rtol=1e-2, atol=1e-2),
        "another release's revision of a probe": all(
            earlier.plan.probes.get(name, one).revision == one.revision
            for name, one in plan.probes.items()
        ),
        "other probes, settings, seed, precision or further inputs": earlier.plan == plan,
    }
    for difference, agrees in same.items():
        if not agrees:
            raise InputError(f"{folder} already holds an audit with {difference}. {MEND}")


def results_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    return folder.parent if folder.name in (store.RECORD_FILE, REPORT_FILE) else folder


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns a failure to write to `folder` into advice."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{folder} cannot be written: {error.strerror}. "
            "Make room there or choose another --out; finished work stays in the cache."
        ) from error


def remove_pictures(folder: Path) -> None:
    """Leaves the audit or scan in `folder` as `--no-images` saves one, but for its CSV files."""
    record = without_arrays(folder)
    if not record.pictured:
        return
    before, record.pictured = set(record.files()), False
    for result in record.results.values():
        result.exhibits.pop(EXAMPLES, None)
        masked = any("/masks/" in name for name in result.files)  # its manifests need those
        result.files = [name for name in result.files if not (masked or name.endswith(".png"))]
    if isinstance(record, Audit):
        record.shortcut_examples = record.heat_maps = None
        for retest in record.mitigation.retests if record.mitigation else ():
            retest.examples = None
    record.arrays.update({n: store.read_versioned(folder / n) for n in record.array_files()})
    with writing(folder), locked(folder), all_or_nothing():
        write_text(folder / store.RECORD_FILE, store.to_json(record))
        write_pages(record, folder)
        # Before the record is replaced, so that a kill leaves no picture that none names.
        remove(folder, [folder / name for name in before - set(record.files())])


def with_companions(folder: Path) -> list[Path]:
    """Lists the audit in `folder`, and those inside it for other seeds and validation."""
    found = (one / sub for one in (folder, *folder.glob("seed-*")) for sub in ("", "validation"))
    return [one for one in found if (one / store.RECORD_FILE).is_file()]


def audits_under(folder: Path) -> Iterator[Path]:
    """Yields the folder of every audit below `folder`, at any depth."""
    return (file.parent for file in sorted(folder.rglob(store.RECORD_FILE)))
