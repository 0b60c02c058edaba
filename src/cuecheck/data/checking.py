"""Checks that every image decodes, and reports those that do not."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError
from cuecheck.core.files import Arrays, printable
from cuecheck.core.text import counted
from cuecheck.data.groups import combinations
from cuecheck.data.image_files import UnreadableError
from cuecheck.data.imageset import ATTRIBUTE, FileImages, ListedImages
from cuecheck.results.record import SkippedImage

READ_TWICE = 16  # of each block, where the user's code decodes
_GROUPS_SHOWN = 20
_DIM = 16383 / 65535  # the white of 14 bits


def file_stamp(file: Path) -> list[object]:
    """Returns a file's path, size and times, which change whenever the file does."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return [os.fspath(file)]
    return [os.fspath(file.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def decode_all(data: ListedImages, paths: Sequence[str]) -> Arrays:
    """Decodes each image, and returns its hash, size, any problem, and if deep its `peak` value."""
    rows = []
    for place, path in enumerate(paths):
        try:
            picture = data.picture(path, draft=True)
            digest = data.digest(path, picture)
            twice = data.runs_users_code and place < READ_TWICE
            if twice and data.digest(path, data.picture(path, draft=True)) != digest:
                raise data.unstable_error(path)
            rows.append((digest, *picture.size, picture.peak, ""))
        except UnreadableError as error:
            rows.append(("", 0, 0, np.nan, printable(str(error))))
    names = "digest", "width", "height", "peak", "problem"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def check_brightness(data: ListedImages, peaks: NDArray[Any]) -> tuple[str, ...]:
    """Refuses deep images that are nearly black, as 12 bits in 16 are. Otherwise returns a note."""
    deep = peaks[np.isfinite(peaks)]
    if data.decoder.value_range or not len(deep):
        return ()
    found = f"the {counted(len(deep), 'image')} deeper than 8 bits reach {deep.max():.1%} of white"
    if deep.max() <= _DIM + 1e-6:
        raise InputError(
            f"In {data.source}, {found}, so the model would see them nearly black. State black and "
            "white, as in --value-range 0,4095 for 12 bits. If the model was trained on them as "
            "dark as they are, state the whole range: 0,65535, or 0,1 for floats."
        )
    return (f"At their brightest, {found}.",)


def unreadable_by_group(data: ListedImages, lost: NDArray[np.bool_]) -> tuple[str, ...]:
    """Returns a note that counts unreadable images by group, as they are seldom a random sample."""
    if not lost.any():
        return ()
    names = [name for name, values in data.attribute_values.items() if len(values) > 1]
    groups = combinations(data.table["label"], *(data.table[ATTRIBUTE + name] for name in names))
    sizes, counts = np.bincount(groups), Counter(groups[lost].tolist())

    def described(group: int) -> str:
        row = np.argmax(groups == group)
        words = [data.class_names[data.table["label"][row]]]
        for name in names:
            value = (*data.attribute_values[name], "(missing)")[data.table[ATTRIBUTE + name][row]]
            words.append(f"{name} {value}")
        return f"{counts[group]:,} of {sizes[group]:,} in '{', '.join(words)}'"

    shown = [described(group) for group, _ in counts.most_common(_GROUPS_SHOWN)]
    more = len(counts) - len(shown)
    rest = f"; and some in {counted(more, 'other group')}" if more else ""
    return (f"Unreadable, and left out: {'; '.join(shown)}{rest}.",)


def skipped_images(
    data: ListedImages, problems: NDArray[Any], skip_unreadable: bool
) -> list[SkippedImage]:
    """Lists the images whose `problems` are not empty, and stops if they may not be skipped."""
    bad = np.flatnonzero(problems != "")
    if len(bad) and (not skip_unreadable or len(bad) == len(data)):
        mend = (
            "Check the paths: those in a manifest are relative to its folder, or to --root."
            if isinstance(data, FileImages) and set(problems) == {"no such file"}
            else "Replace such files, or read them another way."
            if len(bad) == len(data)
            else "Replace or remove such files, or add --skip-unreadable to leave them out."
        )
        more = f" Nor can {counted(len(bad) - 1, 'other image')}." if len(bad) > 1 else ""
        first = data.place(data.table["path"][bad[0]])
        raise InputError(f"{first} cannot be read: {problems[bad[0]]}.{more} {mend}")
    return [
        SkippedImage(
            path=printable(data.table["path"][row]),
            reason=str(problems[row]),
            label=data.class_names[data.table["label"][row]],
        )
        for row in bad
    ]
