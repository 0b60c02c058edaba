"""Lists a torch or Hugging Face dataset as an image set."""

from __future__ import annotations

import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cuecheck.core.errors import InputError, brief, choices, listing
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.data import image_files
from cuecheck.data.batch import OBJECT
from cuecheck.data.decoder import DecodedImage, Decoder, as_array
from cuecheck.data.image_files import UnreadableError
from cuecheck.data.imageset import FileImages, ListedImages
from cuecheck.data.manifest import Manifest, list_manifest
from cuecheck.data.masks import fitted_mask
from cuecheck.data.request import Request, find_split
from cuecheck.data.tables import NESTED, Sheet, cell_of, check_size, tidy

if TYPE_CHECKING:
    from torch import Tensor

Fields = dict[str, Any]  # by tidied heading

_USUAL = {
    "path": ("image", "img", "pixel_values", "jpg", "png", "x", "path"),
    "label": ("label", "labels", "target", "fine_label", "cls", "y"),
}
_WANTED = "Give a folder, a manifest, or a dataset with a length whose items are (image, label)."
_ONE_READER = threading.Lock()  # datasets are written for worker processes, not for threads


@dataclass(frozen=True)
class DatasetItems:
    """A dataset's fields as columns of text, and which of them are the image, label and masks."""

    names: list[str]
    cells: dict[str, list[str]]
    read: Callable[[int], Fields]
    image: str = "image"
    label: str = "label"
    masks: Mapping[str, str] = field(default_factory=dict)  # the heading of each region
    order: tuple[str, ...] = ()  # of the classes, as the dataset numbers them
    root: Path | None = None  # where `names` are files that the dataset merely opens


def _dataset_items(source: Any, name: str, request: Request) -> DatasetItems:
    _check_kind(source, name)
    base, indices = _unwrapped(source)
    hub = sys.modules.get("datasets")
    of_hub = isinstance(base, getattr(hub, "Dataset", ()))
    classes = _classes(base)
    if files := _image_folder_files(base, indices):
        names, labels, root = files
        labels, order = _label_names(labels, classes, name)
        read = partial(_fields, base, indices)
        return DatasetItems(names, {"label": labels}, read, order=order, root=root)

    names = [f"item {index}" for index in indices]
    if as_stored := of_hub and base.format["type"] != "custom":
        cells, base = _hub_columns(base, indices)
    read = partial(_fields, base, indices)
    first = _read_item(read, 0, name)
    image, label = (_heading(role, first, name, request) for role in ("path", "label"))
    if not as_stored:
        cells = _columns(read, len(indices), name, label)
    masks = _mask_headings(first, request)
    if of_hub:
        features = {tidy(key): kind for key, kind in base.features.items()}
        classes = getattr(features.get(label), "names", ())
        for heading in cells.keys() - {label}:
            words = dict(enumerate(getattr(features.get(heading), "names", ())))
            codes = {str(code): word for code, word in words.items()} | {"-1": ""} if words else {}
            cells[heading] = [codes.get(cell, cell) for cell in cells[heading]]
    cells[label], order = _label_names(cells.get(label, [NESTED]), classes, name)
    kept = {h: v for h, v in cells.items() if h not in (image, *masks.values()) and NESTED not in v}
    return DatasetItems(names, kept, partial(_with_files, read), image, label, masks, order)


def _check_kind(source: Any, name: str) -> None:
    kinds = {kind.__name__ for kind in type(source).__mro__}
    if "DataLoader" in kinds:
        raise InputError("A DataLoader cannot be read by index. Give its .dataset.")
    if "IterableDataset" in kinds:
        raise InputError(f"{name} is a stream, but images are read more than once. {_WANTED}")
    if "DataFrame" in kinds:
        raise InputError("Save the DataFrame as CSV or Parquet, and give that file's path.")
    if kinds & {"ndarray", "Tensor"}:
        raise InputError("An array has no labels. Give a TensorDataset(images, labels).")
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise InputError(f"A {name} holds no images. {_WANTED}")
    if not len(source):
        raise InputError(f"{name} is empty. {_WANTED}")
    check_size(Path(name), rows=len(source))


def _unwrapped(source: Any) -> tuple[Any, list[int]]:
    """The dataset inside any `Subset`, so that an image keeps its id in each."""
    indices = list(range(len(source)))
    while type(source) is getattr(sys.modules.get("torch.utils.data"), "Subset", None):
        indices = [int(source.indices[index]) % len(source.dataset) for index in indices]
        source = source.dataset
    return source, indices


def _classes(base: Any) -> Sequence[str]:
    """The names of the label's numbers, where the dataset has them and they still apply."""
    if getattr(base, "target_transform", None) is not None:
        return ()
    if isinstance(parts := getattr(base, "datasets", None), list):  # a ConcatDataset
        named = {tuple(_classes(_unwrapped(part)[0])) for part in parts}
        if len(named - {()}) > 1:
            raise InputError(
                f"The parts of the {type(base).__name__} number their classes differently. "
                "List the images in a manifest, with their classes' names."
            )
        return max(named, default=())
    names = getattr(base, "wnids", None) or getattr(base, "classes", None)
    return list(map(str, names)) if isinstance(names, list | tuple | np.ndarray) else ()


def _image_folder_files(
    base: Any, indices: list[int]
) -> tuple[list[str], list[str], Path | None] | None:
    """An `ImageFolder`'s names and labels, and its root if it does nothing but open files."""
    folder = sys.modules.get("torchvision.datasets.folder")
    if not folder or type(base).__getitem__ is not folder.DatasetFolder.__getitem__:
        return None
    if base.target_transform is not None:
        return None
    root = Path(base.root).expanduser()
    files, labels = zip(*(base.samples[index] for index in indices), strict=True)
    names = [Path(os.path.relpath(file, root)).as_posix() for file in files]
    plain = base.transform is None and base.loader in (folder.default_loader, folder.pil_loader)
    return names, list(map(_cell, labels)), root if plain else None


def _hub_columns(base: Any, indices: list[int]) -> tuple[dict[str, list[str]], Any]:
    """The columns of single values, and the dataset with its images left as files' bytes."""
    hub, base = sys.modules["datasets"], base.with_format(None)
    plain = [n for n, kind in base.features.items() if isinstance(kind, hub.Value | hub.ClassLabel)]
    plain = [name for name in plain if "binary" not in base.features[name].dtype]
    columns = base.select_columns(plain)[indices] if plain else {}
    for name, kind in base.features.items():
        if isinstance(kind, hub.Image):
            base = base.cast_column(name, hub.Image(decode=False))
    return {tidy(name): list(map(cell_of, values)) for name, values in columns.items()}, base


def _fields(base: Any, indices: list[int], place: int) -> Fields:
    try:
        with _ONE_READER:
            item = base[indices[place]]
    except Exception as error:
        raise UnreadableError(f"the dataset raised {brief(error)}") from error
    if isinstance(item, Mapping):
        return {tidy(str(key)): value for key, value in item.items()}
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise UnreadableError(f"a {type(item).__name__}, where (image, label) or a dict is needed")
    more = {f"field_{number}": value for number, value in enumerate(item[2:], 2)}
    return {"image": item[0], "label": item[1], **more}


def _with_files(read: Callable[[int], Fields], place: int) -> Fields:
    """Paths as `Path`, nested lists as arrays, and Hugging Face's files as bytes or a path."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
            value = value["bytes"] or value["path"]
        if isinstance(value, list) and value and isinstance(value[0], list):
            return np.array(value) if len(set(map(len, value))) == 1 else value
        return (Path(value) if value else None) if isinstance(value, str | os.PathLike) else value

    return {heading: plain(value) for heading, value in read(place).items()}


def _read_item(read: Callable[[int], Fields], place: int, name: str) -> Fields:
    try:
        return read(place)
    except UnreadableError as error:
        raise InputError(
            f"{name}[{place}] gives no label: {error}. Mend it, or leave it out with a Subset."
        ) from error


def _columns(
    read: Callable[[int], Fields], count: int, name: str, label: str
) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for place in range(count):
        for heading, value in _read_item(read, place, name).items():
            if heading not in columns:
                columns[heading] = [""] * count
            columns[heading][place] = _cell(_one_hot_index(value) if heading == label else value)
    return columns


def _cell(value: Any) -> str:
    if hasattr(value, "shape"):
        return cell_of(value.item()) if np.prod(value.shape) == 1 else NESTED
    simple = value is None or isinstance(value, str | int | float | os.PathLike)
    return cell_of(value) if simple else NESTED


def _one_hot_index(label: Any) -> Any:
    """Returns the position of the 1 in a one-hot label, and any other label as it is."""
    values = label.tolist() if hasattr(label, "tolist") else label
    if not isinstance(values, list) or len(values) < 2:
        return label
    return values.index(1) if values.count(1) == 1 == len(values) - values.count(0) else label


def _heading(role: str, first: Fields, name: str, request: Request) -> str:
    usual = [request.named[role]] if role in request.named else _USUAL[role]
    for heading in usual:
        if heading in first:
            return heading
    what = "image" if role == "path" else role
    raise InputError(
        f"{name} has no field '{usual[0]}'; it has {listing(first, 16)}. Say which one holds the "
        f'{what} with columns={{"{role}": NAME}}.'
    )


def _mask_headings(first: Fields, request: Request) -> dict[str, str]:
    pictures = [h for h, value in first.items() if value is None or _cell(value) == NESTED]
    masks = {h.removeprefix("mask_"): h for h in pictures if h.startswith("mask_")}
    if (named := request.named.get("mask")) and named not in first:
        raise InputError(f"There is no field '{named}' for the mask, only {listing(first, 16)}.")
    return {"object": named or "mask", **masks} if named or "mask" in pictures else masks


def _label_names(
    labels: list[str], classes: Sequence[str], name: str
) -> tuple[list[str], tuple[str, ...]]:
    """The labels in words where there are any, and the classes in the order of their numbers."""
    found = set(labels)
    if NESTED in found:
        raise InputError(f"{name} has lists for labels. Multi-label data is not supported.")
    if classes and "-1" in found:
        raise InputError(f"{name} has images with the label -1, for none. Filter those out.")
    if not all(label.isdecimal() for label in found):
        return labels, tuple(classes) if found <= set(classes) else ()
    numbers = sorted(found, key=int)
    if int(numbers[-1]) >= len(classes) or len(set(classes)) < len(classes):
        return labels, tuple(numbers)
    # A folder named 10 is output 10, wherever ImageFolder's sorting puts it.
    order = () if all(word.isdecimal() for word in classes) else tuple(classes)
    return [classes[int(label)] for label in labels], order


class DatasetImages(ListedImages):
    """A dataset's images, read on demand. `path` holds a name for each, such as `item 17`."""

    def __init__(self, listed: FileImages, held: DatasetItems) -> None:
        super().__init__(listed.source, listed.class_names, listed.table)
        self.notes, self.attribute_values = listed.notes, listed.attribute_values
        self._items = held
        self._places = {name: place for place, name in enumerate(held.names)}

    @property
    def runs_users_code(self) -> bool:
        return True

    def digest(self, path: str, picture: DecodedImage) -> str:
        if not self._items.masks:
            return picture.digest
        masks = [None if mask is None else np.asarray(mask) for mask in self._stored_masks(path)]
        return fingerprint(picture.digest, masks)

    def _picture(self, path: str, draft: bool) -> DecodedImage:
        image = self._items.read(self._places[path])[self._items.image]
        if isinstance(image, Path):
            return self.decoder.read(image, draft)
        return self.decoder.take(image, draft)

    def _given_masks(self) -> Sequence[str]:
        return list(self._items.masks)

    def _stored_masks(self, path: str) -> list[Image.Image | None]:
        fields = self._items.read(self._places[path])
        return [self._as_mask(fields.get(heading)) for heading in self._items.masks.values()]

    def _as_mask(self, given: object) -> Image.Image | None:
        if given is None or isinstance(given, Image.Image):
            return given
        if isinstance(given, Path):
            return image_files.load_image(given, self.decoder.max_pixels)
        if isinstance(given, bytes):
            return self.decoder.take(given).stored
        values = as_array(given)
        if values.ndim == 3:
            return Image.fromarray(values.astype(np.uint8))
        return Image.fromarray(values.astype(np.float32))

    def _masks(self, rows: Table, spec: InputSpec, name: str) -> Tensor:
        import torch

        marked = np.zeros((rows.row_count, 1, *spec.shape), dtype=bool)
        for row, path in enumerate(rows["path"]):
            what = f"The {name} mask of {self.place(path)}"
            try:
                if mask := self._stored_masks(path)[self._given_masks().index(name)]:
                    picture, own_turn = self.picture(path), image_files.geometry_of(mask)[1]
                    image = picture.size, image_files.geometry_of(picture.stored)[1]
                    how = spec, self.mask_values, name == OBJECT
                    marked[row, 0] = fitted_mask(what, mask, own_turn, image, *how)
            except UnreadableError as error:
                raise InputError(f"{what} cannot be used: {error}. Mend it.") from error
        return torch.from_numpy(marked)


def splits_of(source: object) -> Mapping[str, Any]:
    """Returns the splits of a dictionary of datasets, such as a `DatasetDict`, or none."""
    return source if isinstance(source, Mapping) else {}


def list_dataset(source: object, request: Request, decoder: Decoder) -> ListedImages:
    name = type(source).__name__
    if splits := splits_of(source):
        known = list(map(str, splits))
        if request.split is None and len(known) > 1:
            raise InputError(f"The {name} holds the splits {listing(known)}. Choose with split=.")
        if (chosen := find_split(request.split or known[0], known)) is None:
            mend = choices(str(request.split), known)
            raise InputError(f"The {name} has no split '{request.split}'. {mend}")
        source, name = list(splits.values())[known.index(chosen)], f"{name} '{chosen}'"
        request = dataclasses.replace(request, split=None)
    held = _dataset_items(source, name, request)
    # The image's own heading stands for no column of text.
    named = {role: word for role, word in request.named.items() if role not in ("path", "mask")}
    request = dataclasses.replace(request, named={**named, "label": held.label})
    cells = {**held.cells, "path": held.names}
    sheet = Sheet(Path(name), list(range(len(held.names))), cells, noun="item")
    orders = {held.label: held.order}
    listed = list_manifest(Manifest(sheet, held.root or Path(), orders=orders), request)
    if "box" in listed.table:
        raise InputError(f"{name} has boxes, which are read only from manifests. Give masks.")
    images = listed if held.root else DatasetImages(listed, held)
    images.class_order, images.decoder = held.order, decoder
    if held.root:
        images.source = f"{name} of {held.root}"
    return images
