"""Where styles come from: the user's folder, or drawn textures."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.text import counted
from cuecheck.data.files import names_under
from cuecheck.data.imageset import FileImages, ImageSet, PixelCache
from cuecheck.interventions.style.procedural import texture
from cuecheck.runtime.loading import check_images
from cuecheck.runtime.run import Run

FEWEST_PIXELS = 16  # along a side
_DRAWN = 1024

Digests = Mapping[str, NDArray[Any]]  # of the task's own images, by where they are from


@dataclass(frozen=True)
class Styles:
    count: int
    draw: Callable[[int], Tensor]  # [3, H, W]
    identity: str
    kept: PixelCache = field(default_factory=PixelCache)

    def fingerprint(self) -> str:
        return self.identity

    def __call__(self, numbers: Sequence[int]) -> Tensor:
        """[N, 3, H, W]. Any whole number names a style."""
        places = [number % self.count for number in numbers]
        levels = [self.kept.get(place, partial(self._levels, place)) for place in places]
        return torch.from_numpy(np.stack(levels)) / 255

    def _levels(self, place: int) -> np.ndarray:
        return (self.draw(place) * 255).round().byte().numpy()


def digests_of(sets: Iterable[ImageSet | None]) -> Digests:
    found: dict[str, NDArray[Any]] = {}
    for data in filter(None, sets):  # one manifest may hold several splits
        found[data.source] = np.append(found.get(data.source, []), data.table["digest"])
    return found


def styles_from(
    folder: Path | None, shape: tuple[int, int], purpose: str, task: Digests, run: Run
) -> Styles:
    """Drawn textures differ by `purpose`, so that a test never shows one that was trained on."""
    if folder is None:
        seed = run.seed_for("styles", purpose)
        name = fingerprint(seed, shape)
        return Styles(_DRAWN, lambda place: texture(derive_seed(seed, place), shape), name)
    pictures = _pictures(Path(folder), run)
    check_sizes(pictures, "be a style")
    for source, digests in task.items():
        if len(shared := np.flatnonzero(np.isin(pictures.table["digest"], digests))):
            raise InputError(
                f"{folder} shares {counted(len(shared), 'image')} with {source}, such as "
                f"{pictures.table['path'][shared[0]]}. Styles must come from outside the task: "
                "name a folder of paintings or textures, or leave it out for drawn ones."
            )
    spec = InputSpec(shape, squash=False)
    name = fingerprint(pictures.table["digest"], shape)
    return Styles(len(pictures), lambda place: pictures.load([place], spec).images[0], name)


def _pictures(folder: Path, run: Run) -> ImageSet:
    mend = "Name a folder of paintings or textures, or leave it out for drawn ones."
    if not folder.is_dir():
        raise InputError(f"The style folder {folder} is not a folder. {mend}")
    paths = list(names_under(folder, strict=True))
    if not paths:
        raise InputError(f"The style folder {folder} holds no images. {mend}")
    listed = FileImages(folder, folder, paths, ["style"] * len(paths))
    pictures, skipped = check_images(listed, run.skip_unreadable, run.cache, run.progress)
    if skipped:
        run.progress.warn(f"Left out {counted(len(skipped), 'unreadable style')} of {folder}.")
    return pictures


def check_sizes(data: ImageSet, use: str = "stylise") -> None:
    """Enlarging a tiny image leaves it no outline to keep, and no texture to lend."""
    heights, widths = data.table["height"], data.table["width"]
    if len(small := np.flatnonzero(np.minimum(heights, widths) < FEWEST_PIXELS)):
        row = small[0]
        name = data.root / data.table["path"][row] if isinstance(data, FileImages) else data.source
        more = f" So are {counted(len(small) - 1, 'other image')}." if len(small) > 1 else ""
        raise UnmetNeedError(
            f"{name} is {heights[row]}x{widths[row]}, too small to {use}.{more} Use images of at "
            f"least {FEWEST_PIXELS} pixels a side."
        )
