"""An audit's folder: claiming it, filling it, and opening it again."""

import html
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import cuecheck.cues  # noqa: F401, since it tells the reports how to show its cues
from cuecheck.core.errors import InputError
from cuecheck.core.files import all_or_nothing, write_text
from cuecheck.report import scan_words
from cuecheck.report.answer import answer_of, model_name
from cuecheck.report.markdown import summary
from cuecheck.report.page import render
from cuecheck.report.scan import render_scan
from cuecheck.results import per_image, store
from cuecheck.results.record import AuditRecord, Plan, Subject
from cuecheck.results.scan import ScanPlan, ScanRecord, ScanSubject

if TYPE_CHECKING:
    import pandas

REPORT_FILE = "report.html"
SUMMARY_FILE, IMAGES_FILE = "summary.md", "images.csv"
_MEND = "Choose another --out, or add --overwrite to replace it."


class Audit(AuditRecord):
    """The record of an audit, with the fields of `audit.json`. It draws itself in a notebook."""

    def __repr__(self) -> str:
        return f"<Audit of {model_name(self)}: {answer_of(self).sentence}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return framed(render(self))

    def metrics(self) -> dict[str, float]:
        """The figures as one flat dictionary, as MLflow's and Weights & Biases' loggers take."""
        return per_image.metrics(self)

    def to_pandas(self) -> "pandas.DataFrame":
        """`images.csv`: each image's answer, and whether it has and turns on each shortcut."""
        import pandas

        columns = per_image.image_columns(self)
        flags = {name: "boolean" for name in columns if name.startswith(("has:", "turns_on:"))}
        return pandas.DataFrame(columns).astype(flags)


class Scan(ScanRecord):
    """The record of a scan, with the fields of its `audit.json`. It draws itself in a notebook."""

    def __repr__(self) -> str:
        found = " ".join(headline.text for headline in scan_words.headlines(self))
        return f"<Scan of {self.subject.data.source}: {found}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return framed(render_scan(self))


def _write_pages(record: Audit | Scan, folder: Path, no_images: bool = False) -> None:
    """All that is drawn from the record."""
    if isinstance(record, Scan):
        write_text(folder / REPORT_FILE, render_scan(record, no_images))
        return
    write_text(folder / REPORT_FILE, render(record, no_images))
    if record.verdict:  # beside an older audit, files of these names would be the user's own
        write_text(folder / SUMMARY_FILE, summary(record))
        write_text(folder / IMAGES_FILE, per_image.images_csv(record))


def framed(page: str) -> str:
    """A whole report, for a notebook."""
    escaped = html.escape(page, quote=True)
    return f'<iframe srcdoc="{escaped}" style="width:100%;height:48rem;border:0"></iframe>'


def load_audit(folder: str | os.PathLike[str]) -> Audit | Scan:
    """Open the audit or the scan saved in `folder`, by this or any earlier release."""
    path = results_folder(folder)
    return store.load(path, Scan) if store.holds_scan(path) else store.load(path, Audit)


def _earlier(folder: Path) -> Audit | Scan:
    """Without its arrays."""
    if store.holds_scan(folder):
        return store.load_record(folder, Scan)
    return store.load_record(folder, Audit)


def redraw(folder: Path, no_images: bool = False) -> tuple[Audit | Scan, Path]:
    audit = load_audit(folder)
    report = results_folder(folder) / REPORT_FILE
    try:
        _write_pages(audit, report.parent, no_images)
    except OSError as error:
        raise unwritable(report.parent, error) from error
    return audit, report


def save(audit: Audit | Scan, folder: Path, overwrite: bool) -> bool:
    """False if it would have put a failure in the place of a result."""
    try:
        earlier = _earlier(folder)
    except InputError:
        earlier = audit
    failed = audit.failed_probes()
    if not overwrite and any(r.status == "ok" and n in failed for n, r in earlier.results.items()):
        return False
    try:
        with all_or_nothing():
            store.save(audit, folder)
            _write_pages(audit, folder)
        for name in _own_files(earlier) - _own_files(audit):
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from error
    return True


def _own_files(record: Audit | Scan) -> set[str]:
    answered = isinstance(record, Audit) and record.verdict
    return {*record.files(), REPORT_FILE, *((SUMMARY_FILE, IMAGES_FILE) if answered else ())}


def check_writable(folder: Path) -> None:
    """Without making the folder, so that a run that stops early leaves nothing behind."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest) as file:
            file.write(bytes(4096))  # a full disk still takes an empty file
    except OSError as error:
        raise unwritable(folder, error) from error


def _claimant(folder: Path) -> Audit | Scan | None:
    if not (folder / store.RECORD_FILE).exists():
        if (folder / REPORT_FILE).exists():
            raise InputError(f"{folder} holds a {REPORT_FILE} that is not an audit's. {_MEND}")
        return None
    try:
        return _earlier(folder)
    except InputError as error:
        raise InputError(f"{folder} holds an audit.json that cannot be read. {_MEND}") from error


def check_scan_unclaimed(folder: Path, plan: ScanPlan, subject: ScanSubject | None = None) -> None:
    """Only the same scan may write into a folder again. `subject` is known once it has read."""
    if (earlier := _claimant(folder)) is None:
        return
    if isinstance(earlier, Audit):
        raise InputError(f"{folder} already holds a model's audit. {_MEND}")
    if earlier.plan != plan:
        raise InputError(f"{folder} already holds a scan with other settings or seed. {_MEND}")
    if subject and earlier.subject.data.fingerprint != subject.data.fingerprint:
        raise InputError(f"{folder} already holds a scan of other images. {_MEND}")


def check_unclaimed(
    folder: Path, subject: Subject, plan: Plan, given: Collection[tuple[str, str]] = ()
) -> None:
    """Only the same audit may write into a folder again. `given` names the user's settings."""
    if (earlier := _claimant(folder)) is None:
        return
    if isinstance(earlier, Scan):
        raise InputError(f"{folder} already holds a scan. {_MEND}")
    old, new = earlier.subject, subject
    same = {
        "another model": old.model.fingerprint == new.model.fingerprint,
        "other preprocessing": old.model.preprocessing == new.model.preprocessing,
        "other images": old.data.fingerprint == new.data.fingerprint,
        "another class mapping": (old.classes, old.only_present_classes)
        == (new.classes, new.only_present_classes),
        "a model that gives other outputs": len(old.model.signature) == len(new.model.signature)
        and np.allclose(old.model.signature, new.model.signature, rtol=1e-2, atol=1e-2),
        "other probes, settings, seed, precision or further inputs": _same_plan(
            earlier, plan, given
        ),
    }
    for difference, agrees in same.items():
        if not agrees:
            raise InputError(f"{folder} already holds an audit with {difference}. {_MEND}")


def thorough_probes(folder: Path | None) -> set[str]:
    """Of the audit in `folder`, so that repeating a command never puts a lighter one there.

    Releases without that setting were always thorough.
    """
    try:
        probes = store.load_record(folder, Audit).plan.probes if folder else {}
    except InputError:
        return set()
    return {name for name, one in probes.items() if one.settings.get("thorough", True)}


def _same_plan(earlier: Audit, plan: Plan, given: Collection[tuple[str, str]]) -> bool:
    """Whether the same command made both, though a release since may have revised its probes."""
    old, new = earlier.plan, plan
    revised = any(
        name not in earlier.results or one.revision != old.probes.get(name, one).revision
        for name, one in new.probes.items()
    )
    if not revised or (old.seed, old.precision) != (new.seed, new.precision):
        return old == new
    settings = {f"{p}.{name}": new.probes[p].settings[name] for p, name in given if p in new.probes}
    alike = old.probes.keys() == new.probes.keys() or _was_suite(earlier)
    return (
        alike
        and {*old.allowed} <= {*new.allowed}
        and settings == earlier.environment.given_settings
    )


def _was_suite(audit: Audit) -> bool:
    return not (named := audit.environment.given_probes) or bool({"default", "all"} & set(named))


def results_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    return folder.parent if folder.name in (store.RECORD_FILE, REPORT_FILE) else folder


def unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(
        f"{folder} cannot be written: {error.strerror}. "
        "Make room there or choose another --out; finished work stays in the cache."
    )
