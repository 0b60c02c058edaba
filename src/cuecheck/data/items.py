"""What a dataset's items hold: which field is the image, and the others as columns of text."""

import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cuecheck.core.errors import InputError, brief, listing
from cuecheck.data.decode import UnreadableError
from cuecheck.data.request import Request
from cuecheck.data.tables import NESTED, cell_of, check_size, tidy

Fields = dict[str, Any]  # by tidied heading

_USUAL = {
    "path": ("image", "img", "pixel_values", "jpg", "png", "x", "path"),
    "label": ("label", "labels", "target", "fine_label", "cls", "y"),
}
_WANTED = "Give a folder, a manifest, or a dataset with a length whose items are (image, label)."
_ONE_READER = threading.Lock()  # datasets are written for worker processes, not for threads


@dataclass(frozen=True)
class Items:
    names: list[str]
    cells: dict[str, list[str]]
    read: Callable[[int], Fields]
    image: str = "image"
    label: str = "label"
    masks: Mapping[str, str] = field(default_factory=dict)  # the heading of each region
    order: tuple[str, ...] = ()  # of the classes, as the dataset numbers them
    root: Path | None = None  # where `names` are files that the dataset merely opens


def items_of(source: Any, name: str, request: Request) -> Items:
    _check_kind(source, name)
    base, indices = _unwrapped(source)
    hub = sys.modules.get("datasets")
    of_hub = isinstance(base, getattr(hub, "Dataset", ()))
    classes = _classes(base)
    if files := _files(base, indices):
        names, labels, root = files
        labels, order = _named(labels, classes, name)
        read = partial(_fields, base, indices)
        return Items(names, {"label": labels}, read, order=order, root=root)

    names = [f"item {index}" for index in indices]
    if as_stored := of_hub and base.format["type"] != "custom":
        cells, base = _hub_columns(base, indices)
    read = partial(_fields, base, indices)
    first = _listed(read, 0, name)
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
    cells[label], order = _named(cells.get(label, [NESTED]), classes, name)
    kept = {h: v for h, v in cells.items() if h not in (image, *masks.values()) and NESTED not in v}
    return Items(names, kept, partial(_with_files, read), image, label, masks, order)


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


def _files(base: Any, indices: list[int]) -> tuple[list[str], list[str], Path | None] | None:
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


def _listed(read: Callable[[int], Fields], place: int, name: str) -> Fields:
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
        for heading, value in _listed(read, place, name).items():
            if heading not in columns:
                columns[heading] = [""] * count
            columns[heading][place] = _cell(_hot(value) if heading == label else value)
    return columns


def _cell(value: Any) -> str:
    if hasattr(value, "shape"):
        return cell_of(value.item()) if np.prod(value.shape) == 1 else NESTED
    simple = value is None or isinstance(value, str | int | float | os.PathLike)
    return cell_of(value) if simple else NESTED


def _hot(label: Any) -> Any:
    """The place of the one in a one-hot label."""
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


def _named(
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
