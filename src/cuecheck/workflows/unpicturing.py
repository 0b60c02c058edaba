"""Taking the user's pixels out of results that were saved with them."""

from collections.abc import Iterator
from pathlib import Path

from cuecheck.core.files import all_or_nothing, write_text
from cuecheck.core.locks import holding
from cuecheck.results import store
from cuecheck.results.finding import EXAMPLES
from cuecheck.workflows import saved


def remove_pictures(folder: Path) -> None:
    """Leaves the audit or scan in `folder` as `--no-images` saves one, but for its CSV files."""
    record = saved.without_arrays(folder)
    if not record.pictured:
        return
    before, record.pictured = set(record.files()), False
    for result in record.results.values():
        result.exhibits.pop(EXAMPLES, None)
        result.files = [name for name in result.files if not name.endswith(".png")]
    if isinstance(record, saved.Audit):
        record.shortcut_examples = None
    record.arrays.update({n: store.read_versioned(folder / n) for n in record.array_files()})
    try:
        with holding(folder), all_or_nothing():
            write_text(folder / store.RECORD_FILE, store.to_json(record))
            saved.write_pages(record, folder)
            # Before the record is replaced, so that a kill leaves no picture that none names.
            saved.remove(folder, [folder / name for name in before - set(record.files())])
    except OSError as error:
        raise saved.unwritable(folder, error) from error


def with_companions(folder: Path) -> list[Path]:
    """The audit in `folder`, and those that `mitigate` puts inside it for seeds and validation."""
    found = (one / sub for one in (folder, *folder.glob("seed-*")) for sub in ("", "validation"))
    return [one for one in found if (one / store.RECORD_FILE).is_file()]


def audits_under(folder: Path) -> Iterator[Path]:
    """The folders of audits, at any depth."""
    return (file.parent for file in sorted(folder.rglob(store.RECORD_FILE)))
