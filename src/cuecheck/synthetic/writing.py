"""Saving any benchmark as PNG files and manifests, or as files of vectors."""

import contextlib
import csv
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cuecheck.core.errors import InputError
from cuecheck.core.files import atomic, printable, write_arrays, write_text
from cuecheck.core.text import escape_formula
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import ImageSet
from cuecheck.data.npz import Vectors
from cuecheck.data.pooling import values_of
from cuecheck.engine.progress import Progress
from cuecheck.synthetic.benchmark import (
    BLANK,
    RECORD_FILE,
    SOURCE,
    Benchmark,
    BenchmarkRecord,
    Split,
    blocks,
    read,
    read_record,
)

CLEAN, UNFINISHED = "clean", "unfinished.json"


def mask_column(name: str) -> str:
    return "mask" if name == OBJECT else f"mask_{name}"


def paths_of(split: str, row: int, masks: Sequence[str]) -> list[str]:
    """Returns the path of a row's image, and then those of its masks."""
    # A user's name for a region may not be safe as a folder's.
    folders = [
        name if re.fullmatch(r"object|co_object(_\d)?", name) else f"region_{index}"
        for index, name in enumerate(masks)
    ]
    return [f"{top}/{split}/{row:06}.png" for top in ("images", *(f"masks/{f}" for f in folders))]


def files_of(record: BenchmarkRecord) -> Iterator[str]:
    """Every file that a record may own besides itself, with the manifests first."""
    roots = () if record.holds_vectors else ("", f"{CLEAN}/") if record.clean else ("",)
    yield from (f"{root}{split}.csv" for root in roots for split in record.splits)
    yield from record.files
    for root in roots:
        for split, content in record.splits.items():
            for row in range(content.images):
                yield from (root + path for path in paths_of(split, row, content.masks))


def write_benchmark(
    made: Benchmark, record: BenchmarkRecord, folder: Path, overwrite: bool, progress: Progress
) -> None:
    """Writes images and manifests. Files from an equal record are kept, so a repeat resumes."""
    for data in made.splits.values():
        _check_labels(data)
    with _writing(record, folder, overwrite, made):
        _fill(made, record, folder, progress)


def write_vectors(
    splits: Mapping[Split, Vectors], record: BenchmarkRecord, folder: Path, overwrite: bool
) -> None:
    with _writing(record, folder, overwrite):
        for split, vectors in splits.items():
            if not (path := folder / f"{split}.npz").exists():
                write_arrays(path, vectors.arrays())


@contextlib.contextmanager
def _writing(
    record: BenchmarkRecord, folder: Path, overwrite: bool, made: Benchmark | None = None
) -> Iterator[None]:
    try:
        _claim(made, record, folder, overwrite)
        yield
        (folder / UNFINISHED).replace(folder / RECORD_FILE)
    except OSError as error:
        raise InputError(
            f"{error.filename or folder} cannot be written: {error.strerror}. "
            "Check the path, its permissions and the free space, then repeat the command."
        ) from error


def _check_labels(data: ImageSet) -> None:
    for name in data.class_names:
        if not name or name != name.strip() or {"\n", "\r"} & set(name):
            raise InputError(
                f"{data.source} has the class {name!r}, which a manifest would not give back "
                "unchanged. Rename it, without line breaks or spaces at its ends."
            )


def _claim(made: Benchmark | None, record: BenchmarkRecord, folder: Path, overwrite: bool) -> None:
    """Clears the folder for `record` and marks it unfinished, or refuses and changes nothing."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for the benchmark.")
    for path in made.reads if made else ():
        if folder.resolve().is_relative_to(path.resolve()):
            raise InputError(
                f"{folder} lies in {path}, so its images would be read as data next time. "
                "Choose a folder outside it."
            )
    held = next((folder / n for n in (RECORD_FILE, UNFINISHED) if (folder / n).exists()), None)
    earlier = read_record(held) if held else None
    if held and earlier == record and not overwrite:
        held.replace(folder / UNFINISHED)
        return
    if earlier and not overwrite:
        raise InputError(
            f"{folder} holds another benchmark ({_difference(earlier, record)}). "
            "Choose another folder, or add --overwrite."
        )
    if not overwrite and any(folder.glob("[!.]*")):
        raise InputError(f"{folder} is not empty. Choose another folder, or add --overwrite.")
    ours = dict.fromkeys(files_of(earlier) if earlier else ())
    if made:
        _spare_inputs(made, folder, ours)
    for name in files_of(record):
        if name not in ours and os.path.lexists(folder / name):
            raise InputError(
                f"{folder / name} is in the way, and Cuecheck did not write it. "
                "Move it, or choose another folder."
            )
    if held:
        held.replace(folder / UNFINISHED)
        _remove(folder, list(ours))
    write_text(folder / UNFINISHED, record.to_json())


def _difference(earlier: BenchmarkRecord, record: BenchmarkRecord) -> str:
    before, now = (
        {"name": r.benchmark, "seed": r.seed, "revision": r.revision, **r.settings}
        for r in (earlier, record)
    )
    changed = (f"its {k} is {before.get(k)}, not {v}" for k, v in now.items() if before.get(k) != v)
    return next(changed, "made from other files")


def _spare_inputs(made: Benchmark, folder: Path, ours: Iterable[str]) -> None:
    root = folder.resolve()
    doomed = {root / name for name in ours}
    sources = (
        Path(file)
        for data in made.splits.values()
        for column in _source_columns(data)
        for file in data.table[column]
    )
    for path in itertools.chain(made.reads, sources) if doomed else ():
        if path.resolve() in doomed:
            raise InputError(
                f"{path} is an input, and overwriting {folder} would remove it. "
                "Choose another folder."
            )


def _remove(folder: Path, names: Sequence[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
    emptied = {parent for name in names for parent in Path(name).parents[:-1]}
    for inner in sorted(emptied, reverse=True):
        with contextlib.suppress(OSError):  # it holds something of the user's
            (folder / inner).rmdir()


def _fill(made: Benchmark, record: BenchmarkRecord, folder: Path, progress: Progress) -> None:
    sets = [(folder, split, data) for split, data in made.splits.items()]
    sets += [(folder / CLEAN, split, data) for split, data in made.clean.items()]
    with progress.task("Writing images", sum(len(data) for _, _, data in sets)):
        for root, split, data in sets:
            _write_images(root, split, data, made.shape, progress)
    if made.stamp is not None:
        _write_png(folder / "stamp.png", made.stamp)
    if "sources.csv" in record.files:
        _write_csv(folder / "sources.csv", _sources(made))
    for root, split, data in sets:
        _write_csv(root / f"{split}.csv", _manifest(split, data))


def _paths(split: str, data: ImageSet, row: int) -> list[str]:
    """Returns a row's paths, with an empty one for a mask that the image lacks."""
    image, *masks = paths_of(split, row, data.mask_names)
    blank = [BLANK + n in data.table and data.table[BLANK + n][row] for n in data.mask_names]
    return [image, *("" if lacks else path for path, lacks in zip(masks, blank, strict=True))]


def _write_images(
    root: Path, split: str, data: ImageSet, shape: tuple[int, int], progress: Progress
) -> None:
    for rows in blocks(len(data), shape):
        paths = [_paths(split, data, row) for row in rows.tolist()]
        if not all((root / path).exists() for own in paths for path in own if path):
            images, masks = read(data, rows, shape)
            layers = [(images * 255).round().byte().permute(0, 2, 3, 1)]
            layers += [masks[name][:, 0].byte() * 255 for name in data.mask_names]
            for index, own in enumerate(paths):
                for path, layer in zip(own, layers, strict=True):
                    if path:
                        _write_png(root / path, Image.fromarray(layer[index].numpy()))
        progress.advance(len(rows))


def _manifest(split: str, data: ImageSet) -> Iterator[list[str]]:
    columns = {name: values_of(data, name) for name in data.attribute_values}
    if len(np.unique(data.table["unit"])) < len(data):
        # Not digits alone, which a spreadsheet would round.
        columns = {"unit": [f"u{unit:x}" for unit in data.table["unit"].tolist()], **columns}
    yield ["path", "label", *map(mask_column, data.mask_names), *columns]
    for row, label in enumerate(data.table["label"]):
        image, *masks = _paths(split, data, row)
        yield [image, data.class_names[label], *masks, *(cells[row] for cells in columns.values())]


def _source_columns(data: ImageSet) -> list[str]:
    return [column for column in data.table if column.startswith(SOURCE)]


def has_sources(made: Benchmark) -> bool:
    return any(map(_source_columns, made.splits.values()))


def _sources(made: Benchmark) -> Iterator[list[str]]:
    columns = _source_columns(next(iter(made.splits.values())))
    yield ["path", *(column.removeprefix(SOURCE) for column in columns)]
    for split, data in made.splits.items():
        for row in range(len(data)):
            yield [*paths_of(split, row, ()), *(printable(data.table[c][row]) for c in columns)]


def _write_png(path: Path, image: Image.Image) -> None:
    if not path.exists():
        with atomic(path) as file:
            image.save(file, "PNG")


def _write_csv(path: Path, rows: Iterable[list[str]]) -> None:
    if not path.exists():
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
        write_text(path, text.getvalue())
