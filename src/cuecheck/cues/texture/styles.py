"""Where styles come from: the user's folder, or drawn textures that belong to no task."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.core.text import counted
from cuecheck.data.files import names_under
from cuecheck.data.imageset import FileImages, ImageSet, PixelCache
from cuecheck.engine.loading import check_images
from cuecheck.engine.run import Run
from cuecheck.training.context import Digests

Shape = tuple[int, int]
Draw = np.random.Generator

FEWEST_PIXELS = 16  # along a side
_DRAWN = 1024


def texture(seed: int, shape: Shape) -> Tensor:
    """Draws a random [3, H, W] texture. The same seed gives the same texture."""
    draw = np.random.default_rng(seed)
    finest = max(min(shape) / 56, 2.5)

    def layer() -> Tensor:
        period = finest * math.exp(draw.uniform(0, math.log(max(min(shape) / 5 / finest, 2))))
        return _standard(_FAMILIES[draw.integers(len(_FAMILIES))](draw, shape, period))

    main = layer()
    fields = torch.stack([_standard(main + draw.uniform(0, 0.7) * layer()), layer()])
    # Mostly changes of brightness, as in photographs.
    tints = draw.normal(size=(3, 2)) * draw.uniform(0, 0.08) + [draw.uniform(0.08, 0.25), 0]
    base = draw.uniform(0.3, 0.7) + draw.normal(size=(3, 1, 1)) * draw.uniform(0, 0.15)
    return (_floats(base) + torch.einsum("cf,fhw->chw", _floats(tints), fields)).clamp_(0, 1)


def _floats(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))


def _standard(field: Tensor) -> Tensor:
    return (field - field.mean()) / field.std().clamp_min(1e-6)


def _noise(draw: Draw, shape: Shape, period: float, stretch: float = 1.0) -> Tensor:
    """Draws noise with most of its power near `period`, stretched along a random direction."""
    turn = draw.uniform(0, math.pi)
    down, across = torch.fft.fftfreq(shape[0])[:, None], torch.fft.rfftfreq(shape[1])
    along = stretch * (across * math.cos(turn) + down * math.sin(turn))
    radius = period * along.hypot(down * math.cos(turn) - across * math.sin(turn))
    spectrum = torch.fft.rfft2(_floats(draw.normal(size=shape))) * radius / (1 + radius**4)
    return _standard(torch.fft.irfft2(spectrum, shape))


def _places(draw: Draw, shape: Shape, period: float, bend: float) -> Tensor:
    """[2, H, W] coordinates in periods, turned and gently bent."""
    turn = draw.uniform(0, math.pi) if draw.random() < 0.7 else draw.integers(2) * math.pi / 2
    y, x = torch.arange(shape[0])[:, None] / period, torch.arange(shape[1]) / period
    straight = [x * math.cos(turn) + y * math.sin(turn), y * math.cos(turn) - x * math.sin(turn)]
    knots = _floats(draw.normal(size=(1, 2, *(max(round(s / period / 4), 2) for s in shape))))
    bent: Tensor = functional.interpolate(knots, shape, mode="bicubic")[0]
    return torch.stack(straight) + bend * bent + draw.random()


def _sampled(tile: Tensor, places: Tensor) -> Tensor:
    """`tile` repeated, with one copy to each unit of `places`."""
    grid = (places % 1 * 2 - 1).movedim(0, -1)[None]
    return functional.grid_sample(tile[None, None], grid, "bilinear", "border", False)[0, 0]


def _blotches(draw: Draw, shape: Shape, period: float) -> Tensor:
    field = _noise(draw, shape, period, draw.uniform(1, 2))
    return ((field - draw.uniform(-1, 1)) * draw.uniform(0.5, 6)).tanh()


def _fibres(draw: Draw, shape: Shape, period: float) -> Tensor:
    strands = _noise(draw, (max(shape),) * 2, max(period / 3, 2), draw.uniform(4, 12))
    places = _places(draw, shape, max(shape) / 12, draw.uniform(0, 0.6)) / 12
    return _sampled(strands, places) + draw.uniform(0, 0.7) * _noise(draw, shape, 2 * period, 3)


def _veins(draw: Draw, shape: Shape, period: float) -> Tensor:
    cracks = sum(
        (-_noise(draw, shape, period * scale, draw.uniform(1, 4)).abs() * 4).exp()
        for scale in (1, 2.5)
    )
    return (cracks + 0.1 * _noise(draw, shape, 3)) * float(draw.choice([-1, 1]))


def _bands(draw: Draw, shape: Shape, period: float) -> Tensor:
    phase = 2 * math.pi * _places(draw, shape, period, draw.uniform(0.1, 0.8))[0]
    return ((phase.sin() - draw.uniform(-0.6, 0.6)) * draw.uniform(1, 5)).tanh()


def _cells(draw: Draw, shape: Shape, period: float) -> Tensor:
    count = max(round(shape[0] * shape[1] / period**2), 3)
    pixels = np.indices(shape).reshape(2, -1).T
    distances, owners = KDTree(draw.random((count, 2)) * shape).query(pixels, 2)
    near, second = np.asarray(distances).T / period
    shades = draw.normal(size=count)[np.asarray(owners)[:, 0]]
    rims, spots = np.tanh(8 * (second - near)), np.tanh(10 * (near - draw.uniform(0.2, 0.5)))
    weights = draw.normal(size=3) * draw.permutation([1, 0.3, 0.1])
    return _floats(weights @ np.stack([shades / 2, 2 * rims, spots])).view(shape)


def _lattice(draw: Draw, shape: Shape, period: float) -> Tensor:
    cells = int(draw.integers(2, 4 if period < 8 else 7))
    motif = _floats(draw.normal(size=(1, 1, cells, cells)))
    mode = "nearest" if draw.random() < 0.5 else "bicubic"
    tile = functional.interpolate(motif, (24, 24), mode=mode)[0, 0]
    return _sampled(tile, _places(draw, shape, period, draw.uniform(0, 0.2)))


def _leaves(draw: Draw, shape: Shape, period: float) -> Tensor:
    """Discs, rings or strokes, each hiding those below."""
    reach = min(math.ceil(period), min(shape))
    canvas = np.zeros((shape[0] + 2 * reach, shape[1] + 2 * reach), np.float32)
    count = min(round(5 * shape[0] * shape[1] / period**2), 2000)
    y, x = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    turn, size = draw.uniform(0, np.pi, (count, 1, 1)), draw.uniform(0.3, 1, (count, 1, 1)) * reach
    along, across = x * np.cos(turn) + y * np.sin(turn), y * np.cos(turn) - x * np.sin(turn)
    across = across * draw.choice([1, 1, 3, 6])
    radius = np.hypot(along, across) if draw.random() < 0.6 else np.fmax(*np.abs([along, across]))
    radius = radius / size
    shades = draw.normal(size=(count, 1, 1)) + draw.normal() * 2 * (radius > 0.8)
    for top, left, own, shade in zip(
        *draw.integers(shape, size=(count, 2)).T, radius <= 1, shades, strict=True
    ):
        np.copyto(canvas[top : top + len(own), left : left + len(own)], shade, "unsafe", own)
    return _floats(canvas[reach:-reach, reach:-reach])


_FAMILIES: tuple[Callable[[Draw, Shape, float], Tensor], ...] = (
    _blotches,
    _fibres,
    _veins,
    _bands,
    _cells,
    _lattice,
    _leaves,
)


@dataclass(frozen=True)
class Styles:
    """A numbered collection of style images, each made or loaded when it is first needed."""

    count: int
    draw: Callable[[int], Tensor]  # [3, H, W]
    identity: str
    kept: PixelCache = field(default_factory=PixelCache)

    def fingerprint(self) -> str:
        return self.identity

    def __call__(self, numbers: Sequence[int]) -> Tensor:
        """Returns those styles as [N, 3, H, W]. Numbers beyond `count` wrap round."""
        places = [number % self.count for number in numbers]
        levels = [self.kept.get(place, partial(self._levels, place)) for place in places]
        return torch.from_numpy(np.stack(levels)) / 255

    def _levels(self, place: int) -> np.ndarray:
        return (self.draw(place) * 255).round().byte().numpy()


def styles_from(
    folder: Path | None, shape: tuple[int, int], purpose: str, task: Digests, run: Run
) -> Styles:
    """Opens the styles in `folder`, which must hold no image of the `task`, or else draws some.

    Drawn textures differ by `purpose`, so that a test never shows one that was trained on.
    """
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
    """Refuses images so small that they have no outline to keep, and no texture to lend."""
    heights, widths = data.table["height"], data.table["width"]
    if len(small := np.flatnonzero(np.minimum(heights, widths) < FEWEST_PIXELS)):
        row = small[0]
        name = data.root / data.table["path"][row] if isinstance(data, FileImages) else data.source
        more = f" So are {counted(len(small) - 1, 'other image')}." if len(small) > 1 else ""
        raise UnmetNeedError(
            f"{name} is {heights[row]}x{widths[row]}, too small to {use}.{more} Use images of at "
            f"least {FEWEST_PIXELS} pixels a side."
        )
