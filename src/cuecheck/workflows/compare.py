"""Audits side by side, and a comparison's folder."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cuecheck.core.errors import InputError
from cuecheck.core.files import Arrays, all_or_nothing, printable, write_text
from cuecheck.core.locks import locked
from cuecheck.core.text import names_user
from cuecheck.report import domains as domain_report
from cuecheck.report.comparison.building import Entry, build
from cuecheck.report.comparison.output import headlines, render
from cuecheck.report.comparison.retests import retests_in
from cuecheck.results import domains, store
from cuecheck.results.comparison import SCHEMA_VERSION, ComparisonRecord
from cuecheck.results.record import AuditRecord
from cuecheck.workflows import saved
from cuecheck.workflows.saved import MEND, REPORT_FILE, remove_pictures

COMPARISON_FILE = "comparison.json"
DOMAINS_FILE = "domains.json"
_RECORDS = (COMPARISON_FILE, DOMAINS_FILE)


Folder = str | os.PathLike[str]


class Comparison(ComparisonRecord):
    """The fields of `comparison.json`. It draws itself in a notebook."""

    def __repr__(self) -> str:
        told = " ".join(headline.text for headline in headlines(self))
        return f"<Comparison of {len(self.rows)} rows against {self.baseline}: {told}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return saved.framed(render(self, linked=False))


class DomainComparison(domains.DomainRecord):
    """The fields of `domains.json`. It draws itself in a notebook."""

    def __repr__(self) -> str:
        means = ", ".join(
            f"{name} {domain_report.in_points(row.accuracy) or 'failed'}"
            for name, row in self.rows.items()
        )
        return f"<Accuracy on held-out domains{' (oracle)' * self.oracle}: {means}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return saved.framed(domain_report.render(self, linked=False))


def compare(
    baseline: AuditRecord | Folder,
    *others: AuditRecord | Folder,
    out: Folder | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Set audits against `baseline`, and write `comparison.json` and `report.html` to `out`.

    Each is an audit or its folder. A folder's `seed-K` and `validation` sub-folders are read too.
    Audits of other images, class mappings or plans raise `InputError`.
    """
    if not others:
        raise InputError("There is nothing to compare. Give the baseline and another audit.")
    folder = None if out is None else Path(out).expanduser()
    sources = [_source(given) for given in (baseline, *others)]
    with locked(folder):
        entries = [_entry(source, folder) for source in sources]
        names = _names(sources, entries)
        comparison = compare_entries(dict(zip(names, entries, strict=True)), names[0])
        if folder is not None:
            _check_unclaimed(folder, comparison, overwrite)
            save_comparison(comparison, folder)
    return comparison


def compare_entries(
    entries: Mapping[str, Entry], baseline: str, warnings: Sequence[str] = ()
) -> Comparison:
    """Compares audits in memory. Refuses if they do not match, or the baseline has none."""
    comparison = Comparison(**dict(build(entries, baseline, warnings)))
    if comparison.original:
        audit = entries[comparison.original].audits[0]
        _add_pictures(comparison, audit, audit.arrays.__getitem__)
    return comparison


def _add_pictures(
    comparison: Comparison, audit: AuditRecord, read: Callable[[str], Arrays]
) -> None:
    """Takes the retested cues' pictures from the original's audit, if that has them."""
    for one in retests_in(audit):
        cue = comparison.retests.get(one.key)
        if cue and one.examples and one.fingerprint == cue.fingerprint:
            comparison.pictures[one.key] = read(one.examples)["images"]


def save_comparison(comparison: ComparisonRecord | domains.DomainRecord, folder: Path) -> None:
    """Writes the record and its report, in place of a comparison of either kind."""
    name, other = _RECORDS if isinstance(comparison, ComparisonRecord) else _RECORDS[::-1]
    _write(folder, {name: store.to_json(comparison), REPORT_FILE: _page(comparison)})
    with suppress(InputError):  # a file of that name that is no comparison is the user's own
        _read(folder / other)
        (folder / other).unlink()


def load_comparison(folder: Folder) -> Comparison | DomainComparison:
    """Open the comparison saved in `folder`, by this or any earlier release.

    That of a leave-one-domain-out evaluation has the fields of `domains.json`.
    """
    first, second = (_folder(folder) / name for name in _RECORDS)
    comparison = _read(second if second.is_file() and not first.is_file() else first)
    if isinstance(comparison, Comparison) and comparison.original:
        home = (first.parent / (comparison.rows[comparison.original].link or "")).parent
        with suppress(InputError):  # the numbers stand without an audit that has been moved
            audit = store.load_record(home, AuditRecord)
            _add_pictures(comparison, audit, lambda name: store.read_versioned(home / name))
    return comparison


def _read(path: Path) -> Comparison | DomainComparison:
    if path.name == DOMAINS_FILE:
        return store.read_json(path, DomainComparison, "comparison", domains.SCHEMA_VERSION)
    return store.read_json(path, Comparison, "comparison", SCHEMA_VERSION)


def holds_comparison(path: Path) -> bool:
    folder = _folder(path)
    return any((folder / name).is_file() for name in _RECORDS) and (
        path.name in _RECORDS or not (folder / store.RECORD_FILE).exists()
    )


def redraw_comparison(path: Path) -> tuple[Comparison | DomainComparison, Path]:
    """Writes a saved comparison's report again. Returns the comparison and its folder."""
    comparison, folder = load_comparison(path), _folder(path)
    with locked(folder):
        _write(folder, {REPORT_FILE: _page(comparison)})
    return comparison, folder


def remove_linked_pictures(comparison: Comparison | DomainComparison, folder: Path) -> None:
    """Deletes the pictures of a comparison, and of every audit that it holds or links to."""
    rows = comparison.rows.values() if isinstance(comparison, Comparison) else ()
    homes = [(folder / row.link).parent for row in rows if row.link]
    linked = [one for home in homes for one in saved.with_companions(home)]
    with locked(folder):
        if isinstance(comparison, Comparison) and comparison.retests:
            comparison.pictures.clear()
            _write(folder, {REPORT_FILE: _page(comparison)})
        for audit in (*saved.audits_under(folder / "audits"), *linked):
            remove_pictures(audit)


def _page(comparison: ComparisonRecord | domains.DomainRecord) -> str:
    if isinstance(comparison, ComparisonRecord):
        return render(comparison)
    return domain_report.render(comparison)


def _write(folder: Path, files: Mapping[str, str]) -> None:
    with saved.writing(folder), all_or_nothing():
        for name, text in files.items():
            write_text(folder / name, text)


def _folder(path: Folder) -> Path:
    folder = Path(path).expanduser()
    files = (*_RECORDS, store.RECORD_FILE, REPORT_FILE)
    return folder.parent if folder.name in files else folder


def _source(given: object) -> AuditRecord | Path:
    if isinstance(given, AuditRecord):
        return given
    if isinstance(given, saved.Scan):
        raise InputError("A scan is of data alone and has no model's results. Compare audits.")
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"A {type(given).__name__} cannot be compared. Give each audit, or its folder, as an "
            "argument of its own."
        )
    if holds_comparison(folder := _folder(given)):
        raise InputError(
            f"{folder} holds a comparison. Name audits' folders, such as those that mitigate "
            f"writes in {folder / 'audits'}."
        )
    return folder


def _entry(source: AuditRecord | Path, out: Path | None) -> Entry:
    if isinstance(source, AuditRecord):
        return Entry([source])
    further = [p for p in source.glob("seed-*") if (p / store.RECORD_FILE).is_file()]
    seeds = [source, *sorted(further, key=lambda path: (len(path.name), path.name))]
    validation = [p for seed in seeds if ((p := seed / "validation") / store.RECORD_FILE).is_file()]
    return Entry(
        audits=[store.load(folder, saved.Audit) for folder in seeds],
        validation=[store.load(folder, saved.Audit) for folder in validation],
        link=_link(source / REPORT_FILE, out) if out else None,
    )


def _link(report: Path, out: Path) -> str | None:
    try:
        link = Path(os.path.relpath(report.resolve(), out.resolve())).as_posix()
    except ValueError:  # on another drive
        return None
    return printable(link) if report.is_file() else None


def _names(sources: Sequence[AuditRecord | Path], entries: Sequence[Entry]) -> list[str]:
    """Names each row by the first of these that is unique: remedy, folder, a longer path."""
    offers = []
    for source, entry in zip(sources, entries, strict=True):
        model, part = entry.audits[0].subject.model, entry.audits[0].mitigation
        remedy = [part.row] if part else [model.training.remedy] if model.training else []
        if isinstance(source, Path):
            parts = Path(printable(os.path.normpath(source.absolute()))).parts
            longer = ("/".join(parts[-depth:]) for depth in (2, 3))
            offers.append([*remedy, parts[-1], *(one for one in longer if not names_user(one))])
        else:
            offers.append([*remedy, model.source])
    owners = Counter(name for offer in offers for name in set(offer))
    names: list[str] = []
    for offer in offers:
        name = stem = next((name for name in offer if owners[name] == 1), offer[0])
        number = 1
        while name in names:
            name = f"{stem} ({(number := number + 1)})"
        names.append(name)
    return names


def _check_unclaimed(folder: Path, comparison: Comparison, overwrite: bool) -> None:
    """Refuses a folder that holds any results other than this very comparison."""
    if (folder / store.RECORD_FILE).exists():
        raise InputError(f"{folder} holds an audit and its report. Choose another --out.")
    if overwrite:
        return
    if not any((folder / name).exists() for name in _RECORDS):
        if (folder / REPORT_FILE).exists():
            raise InputError(f"{folder} holds a {REPORT_FILE} that is not a comparison's. {MEND}")
        return
    try:
        earlier = load_comparison(folder)
    except InputError as error:
        raise InputError(f"{folder} holds a comparison that cannot be read. {MEND}") from error
    ignored = {"created"}
    if earlier.model_dump(exclude=ignored) != comparison.model_dump(exclude=ignored):
        raise InputError(f"{folder} already holds another comparison. {MEND}")
