"""DATA, as users name it."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cuecheck.core.errors import InputError
from cuecheck.data.folders import read_domain_folders, read_folders
from cuecheck.data.imageset import FileImages, ImageSet, Origin
from cuecheck.data.layouts import urbancars
from cuecheck.data.layouts.recognising import layout_of_folder, layout_of_table
from cuecheck.data.manifest import list_manifest, read_manifest
from cuecheck.data.request import Request, parse_mask_values, split_role
from cuecheck.data.sheet import is_table
from cuecheck.data.vectors import refuse_vectors

# ISIC 2017 calls its test set Test_v2.
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing|_v2)?|val(id|idation)?)(?![a-z])", re.IGNORECASE)


def load_images(
    source: str | os.PathLike[str],
    *,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    mask_values: str | Sequence[int] | None = None,
) -> ImageSet:
    """List the images in class folders, a CSV manifest or a published layout. Nothing is decoded.

    `split` picks the rows of a manifest's split column, or a folder of that name. `columns`
    says which heading plays a role, as in `{"path": "file", "label": "breed"}`. `mask_values`
    says which values of a mask mark the object, as in `[1, 3]` for a trimap.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Give the path of a folder or a manifest, not a {type(source).__name__}.")
    origin = Origin(Path(source).expanduser(), split, dict(columns or {}))
    return load_origin(origin, parse_mask_values(mask_values))


def load_beside(path: Path, like: ImageSet, split: str | None = None) -> ImageSet:
    """Another DATA, read with the column roles and mask values of `like` where they apply.

    `split` is taken if the source has several splits; otherwise the source is taken whole.
    """
    known = like if isinstance(like, FileImages) else None
    columns = known.origin.columns if known is not None and known.origin else {}
    origin = Origin(Path(path).expanduser(), split, columns)
    return load_origin(origin, () if known is None else known.mask_values, lenient=True)


def training_images(data: ImageSet) -> ImageSet | None:
    """The training images that plainly belong with `data`, which is held out from them."""
    if not isinstance(data, FileImages) or data.origin is None:
        return None
    origin = data.origin
    if origin.split is not None and split_role(origin.split) == "train":
        return None
    with contextlib.suppress(InputError, OSError):
        for path, lenient in _training_sources(origin):
            with contextlib.suppress(InputError):
                train = load_origin(
                    Origin(path, "train", origin.columns), data.mask_values, lenient
                )
                # The data may be training images itself, as with --split all.
                return None if _nested(data, train) else train
    return None


def _training_sources(origin: Origin) -> Iterator[tuple[Path, bool]]:
    """Where to look, and whether that source may be taken whole."""
    path = origin.path
    if origin.split is not None:
        yield path, False
    if path.is_dir() and (root := urbancars.root_above(path)):
        yield root, False
    path = path if path.name else path.resolve()
    for word in ("train", "training", "Train", "Training"):
        name, folder = (_HELD_OUT.sub(word, part) for part in (path.name, path.parent.name))
        for twin in (path.parent / name, path.parent.parent / folder / name):
            if twin != path and twin.exists():
                yield twin, True


def _nested(one: FileImages, other: FileImages) -> bool:
    same_root = one.root.resolve() == other.root.resolve()
    paths, others = set(one.table["path"]), set(other.table["path"])
    return same_root and (paths <= others or others <= paths)


def load_origin(
    origin: Origin, mask_values: tuple[int, ...], lenient: bool = False, domains: bool = False
) -> FileImages:
    request = Request.of(origin.split, origin.columns, lenient)
    images = list_source(origin.path, dataclasses.replace(request, domains=domains))
    images.origin = origin
    images.mask_values = mask_values
    return images


def list_source(path: Path, request: Request) -> FileImages:
    refuse_vectors(path)
    if path.is_dir():
        if layout := layout_of_folder(path, request):
            return list_manifest(layout, request)
        if request.headings() and not request.lenient:
            raise InputError(f"{path} is a folder, so --column has no meaning. Name the CSV file.")
        if request.domains:
            return read_domain_folders(path)
        return read_folders(path, request.split, request.lenient)
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give a folder of class folders, or a CSV manifest."
        )
    if not is_table(path):
        raise InputError(
            f"{path} is neither a folder nor a CSV or TSV manifest. "
            "Unpack an archive first, and save a spreadsheet as CSV."
        )
    return list_manifest(layout_of_table(path, request) or read_manifest(path, request), request)
