"""Style transfer: its settings, the methods that need no network, and the stylised copies."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Protocol, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from cuecheck.core.errors import InputError
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.cues.texture.edits import blurred
from cuecheck.cues.texture.neural_style import (
    ADAIN_STRIDE,
    DEFAULT_ENCODER,
    GATYS_STRIDE,
    PAPER_STRIDE,
    Adain,
    Gatys,
    is_vgg_file,
    load_encoder,
    read_decoder,
    trained_decoder,
)
from cuecheck.cues.texture.styles import Styles, check_sizes, styles_from
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet, PixelCache
from cuecheck.data.splitting import Index, scramble
from cuecheck.edits.base import picks, quick_uniform
from cuecheck.engine.cache import code_fingerprint
from cuecheck.engine.run import Run

# Deviations, set so that neither a faint style nor a loud one can erase the object.
_LEAST_CONTRAST, _MOST_GRAIN = 0.18, 0.6
_FULL_GRAIN_FROM = 96  # pixels; a smaller image has fewer to average the grain over

Method = Literal["drape", "fourier", "adain", "gatys"]

_DECODER_STEPS, _EVALUATIONS = 800, 60
_USED_BY = {
    "grain": ("drape",),
    "encoder": ("adain", "gatys"),
    "steps": ("adain", "gatys"),
    "decoder": ("adain",),
}

_BLOCK_PIXELS = 64 * 32 * 32  # kept together; one image at 224 px, so that none is read in vain
_HELD_BYTES = 512 * 2**20


class Transfer(Protocol):
    def __call__(self, content: Tensor, style: Tensor) -> Tensor:
        """Restyles [N, 3, H, W] images in [0, 1], each independently of the rest of its batch."""

    def fingerprint(self) -> str: ...


@dataclass(frozen=True)
class FourierSwap:
    """The content's phase, with `strength` of the style's amplitude (Xu et al., 2021)."""

    strength: float = 1.0

    def fingerprint(self) -> str:
        return repr(self)

    def __call__(self, content: Tensor, style: Tensor) -> Tensor:
        own, lent = torch.fft.rfft2(content), torch.fft.rfft2(style)
        amplitude = own.abs().lerp(lent.abs(), self.strength)
        mixed: Tensor = torch.fft.irfft2(torch.polar(amplitude, own.angle()), content.shape[2:])
        return mixed.clamp_(0, 1)


@dataclass(frozen=True)
class Drape:
    """The content's shading under the style's colours and grain, which bends over its edges."""

    strength: float = 1.0
    grain: float | None = None  # the longest period to erase, as a share of the side

    def fingerprint(self) -> str:
        return repr(self)

    def __call__(self, content: Tensor, style: Tensor) -> Tensor:
        side = min(content.shape[2:])
        sigma = 0.3 * side * self.grain if self.grain else max(side / 150, 1.2)
        shading = _in_colours_of(_flattened(content, sigma), style)
        relief = blurred(shading.mean(1, keepdim=True), side / 100)
        relief = (relief - relief.mean((2, 3), keepdim=True)).movedim(1, -1)
        still = torch.eye(2, 3).to(content).expand(len(content), 2, 3)
        grid = functional.affine_grid(still, list(content.shape), False) + 0.15 * relief
        grain = style - blurred(style, side / 14)
        grain = functional.grid_sample(grain, grid, "bicubic", "reflection", False)
        room = _MOST_GRAIN * min(side / _FULL_GRAIN_FROM, 1) ** 0.4 * _deviation(shading)
        grain = grain * (room / _deviation(grain)).clamp(max=1)
        return content.lerp(shading + grain, self.strength).clamp_(0, 1)


def _in_colours_of(content: Tensor, style: Tensor) -> Tensor:
    """Gives the content the style's mean colour and covariance of colours."""
    own, lent = (image.flatten(2) for image in (content, style))
    centred, floor = own - own.mean(2, keepdim=True), torch.eye(3).to(own)
    spread, wanted = _covariance(own), _covariance(lent)
    wanted = wanted + 1e-4 * floor
    wanted = wanted * (3 * _LEAST_CONTRAST**2 / _trace(wanted)).clamp_min(1)
    # The floors keep faint tints faint, and keep an edge that shows in colour alone.
    whiten = _power(spread + (0.05 * _trace(spread) + 1e-5) * floor, -0.5)
    colour = _power(wanted + 0.02 * _trace(wanted) * floor, 0.5)
    return (colour @ whiten @ centred + lent.mean(2, keepdim=True)).view_as(content)


def _flattened(images: Tensor, sigma: float) -> Tensor:
    """Blurs the images until their grain is gone, and then sharpens the edges that remain."""
    smooth, reach = blurred(images, sigma), round(sigma)
    high, low = _highest(smooth, reach), -_highest(-smooth, reach)
    height = (smooth - (high + low) / 2).mean(1, keepdim=True)
    return low.lerp(high, (10 * height / (high - low).mean(1, keepdim=True).add(0.02)).sigmoid())


def _highest(images: Tensor, reach: int) -> Tensor:
    down = functional.max_pool2d(images, (2 * reach + 1, 1), 1, (reach, 0))
    return functional.max_pool2d(down, (1, 2 * reach + 1), 1, (0, reach))


def _deviation(images: Tensor) -> Tensor:
    return images.var((2, 3), keepdim=True).mean(1, keepdim=True).add(1e-8).sqrt()


def _covariance(pixels: Tensor) -> Tensor:
    centred = pixels - pixels.mean(2, keepdim=True)
    return centred @ centred.mT / pixels.shape[2]


def _trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]


def _power(matrices: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices.cpu())
    return torch.as_tensor(vectors * values[:, None] ** exponent @ vectors.mT).to(matrices)


Pending = Callable[[], Transfer]  # the first call may train a decoder


@dataclass(frozen=True)
class StyleSettings:
    method: Annotated[
        Method, Field(description="drape and fourier need no weights. adain and gatys are slow.")
    ] = "drape"
    strength: Annotated[float, Field(gt=0, le=1, description="How far towards the style.")] = 1.0
    grain: Annotated[
        float | None,
        Field(
            gt=0,
            le=0.5,
            description="For drape: the coarsest texture to erase, as a share of the side. "
            "Default: 4 pixels, or 1/45 if that is more.",
        ),
    ] = field(default=None, kw_only=True)
    encoder: Annotated[
        str | None,
        Field(description=f"A MODEL, or AdaIN's VGG-19 file. Default: {DEFAULT_ENCODER}."),
    ] = None
    decoder: Annotated[
        Path | None, Field(description="AdaIN's weights. Default: trained once, and cached.")
    ] = None
    steps: Annotated[
        int | None,
        Field(
            ge=1,
            description=f"Of the decoder's training ({_DECODER_STEPS}), or for each image with "
            f"gatys ({_EVALUATIONS}).",
        ),
    ] = None

    def transfer(self, owner: str, data: ImageSet, spec: InputSpec, run: Run) -> Pending:
        """Checks everything now, and leaves training for later. `owner` prefixes the settings."""
        for name, methods in _USED_BY.items():
            if getattr(self, name) is not None and self.method not in methods:
                raise InputError(
                    f"{owner}.{name} has no effect on the method '{self.method}'. Leave it out, or "
                    f"add --set {owner}.method={methods[0]}."
                )
        if self.decoder and self.steps:
            raise InputError(f"{owner}.decoder is trained already. Leave out {owner}.steps.")
        check_sizes(data)
        if self.method == "drape":
            return lambda: Drape(self.strength, self.grain)
        if self.method == "fourier":
            return lambda: FourierSwap(self.strength)
        name = self.encoder or DEFAULT_ENCODER
        stride = PAPER_STRIDE if is_vgg_file(name) else ADAIN_STRIDE
        try:
            encoder = load_encoder(name, GATYS_STRIDE if self.method == "gatys" else stride)
        except InputError as error:
            raise InputError(
                f"{owner}.encoder cannot be used. {error} {owner}.method=drape needs no encoder."
            ) from error
        if self.method == "gatys":
            steps = self.steps or _EVALUATIONS
            return lambda: Gatys(encoder.to(run.device), steps, self.strength)
        given = self.decoder and read_decoder(Path(self.decoder), encoder)

        @cache
        def ready() -> Transfer:
            encoder.to(run.device)
            styles = styles_from(None, spec.shape, "decoder", {}, run)
            steps = self.steps or _DECODER_STEPS
            decoder = given or trained_decoder(encoder, data, spec, styles, steps, run)
            return Adain(encoder, decoder.to(run.device), self.strength, not given)

        return ready


@dataclass(frozen=True)
class OutsideStyles(StyleSettings):
    """The settings for styles that come from outside the task, and so say nothing of any class."""

    styles: Annotated[
        Path | None, Field(description="A folder of paintings or textures. Default: drawn ones.")
    ] = None


class StylisedCopies:
    """Numbered stylised copies of each image, which are drawn on demand and cached.

    With `same_style`, copy n of every image has style n. Otherwise each has a style of its own.
    """

    def __init__(
        self,
        data: ImageSet,
        spec: InputSpec,
        transfer: Pending,
        styles: Styles,
        run: Run,
        same_style: bool = False,
    ) -> None:
        self._data, self._spec, self._run = data.without_masks(), spec, run
        self._transfer, self._styles, self._same_style = transfer, styles, same_style
        self._size = max(_BLOCK_PIXELS // (spec.shape[0] * spec.shape[1]), 1)
        self._by_id = np.argsort(data.table["id"])
        self._held = PixelCache(_HELD_BYTES)

    def fingerprint(self) -> str:
        return self._identity

    @cached_property
    def _identity(self) -> str:
        spec, pictures = self._spec, [self._data.table[name] for name in ("id", "digest")]
        framing = spec.framing()
        chosen = [self._styles, self._same_style, self._run.seed]
        return fingerprint(pictures, framing, self._transfer(), chosen, self._run.device.type)

    def images(self, ids: Index, copies: Index) -> Tensor:
        """Returns the given copy of each image, as [N, 3, H, W] on the CPU."""
        rows = self._by_id[np.searchsorted(self._data.table["id"], ids, sorter=self._by_id)]
        levels = []
        for row, copy in zip(rows.tolist(), copies.tolist(), strict=True):
            block, place = divmod(row, self._size)
            levels.append(self._held.get((block, copy), partial(self._block, block, copy))[place])
        return (torch.from_numpy(np.stack(levels)) / 255).movedim(-1, 1)

    def _block(self, block: int, copy: int) -> np.ndarray:
        key = fingerprint(code_fingerprint(), "stylised", self._identity, block, copy)
        if (saved := self._run.cache.get(key)) is None:
            rows = np.arange(block * self._size, min((block + 1) * self._size, len(self._data)))
            batch = self._data.load(rows, self._spec).to(self._run.device)
            numbers = scramble(batch.ids.numpy(), self._run.seed_for("style", copy)).tolist()
            styles = self._styles([copy] * len(rows) if self._same_style else numbers)
            drawn = self._transfer()(batch.images, styles.to(batch.images))
            saved = {"levels": (drawn.movedim(1, -1) * 255).round().byte().cpu().numpy()}
            self._run.cache.put(key, saved)
        return saved["levels"]


@dataclass(frozen=True)
class Stylise:
    """Swaps each image for one of `count` stylised copies, so it comes before any other edit."""

    cue: ClassVar[str] = "texture"
    copies: StylisedCopies
    count: int
    first: int = 0
    weakest: float = 1.0  # each is mixed with the plain image, at a share from this to 1

    def numbered(self, copy: int) -> Self:
        return replace(self, count=1, first=self.first + copy % self.count)

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        which, share = quick_uniform(seeds, 2).T
        chosen = self.first + picks(which, self.count).numpy()
        images = self.copies.images(batch.ids.numpy(), chosen).to(batch.images)
        if self.weakest < 1:
            share = self.weakest + (1 - self.weakest) * share
            images = batch.images.lerp(images, share[:, None, None, None].to(images))
        return batch.with_images(images)
