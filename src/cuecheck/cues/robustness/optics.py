"""Corruptions from the camera and the file, and the draws and filters that all corruptions use."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import fft, ndimage
from scipy.special import ndtri, pdtr
from torch import Tensor
from torch.nn import functional

WORDS = 2**16

QUANTILES = 2**12
TINY = 1e-12


@dataclass(frozen=True)
class Sampler:
    """Draws random layers for a batch, on the CPU, with a generator for each image."""

    shape: tuple[int, int]
    scale: float  # of lengths, against the size that the constants were chosen for
    seeds: Sequence[int]
    purpose: int

    @cached_property
    def generators(self) -> list[np.random.Generator]:
        return [np.random.default_rng([seed % 2**64, self.purpose]) for seed in self.seeds]

    @property
    def native(self) -> tuple[int, int]:
        """The shape at which a layer needs no scaling of its constants."""
        return round(self.shape[0] / self.scale), round(self.shape[1] / self.scale)

    def fit(self, layer: Tensor, like: Tensor) -> Tensor:
        """Resizes a layer of the native shape to the images' size, on their device."""
        layer = layer.to(like.device)
        if layer.shape[-2:] == self.shape:
            return layer
        return functional.interpolate(layer, self.shape, mode="bilinear", antialias=True)

    def words(self, *shape: int) -> NDArray[np.uint16]:
        """Draws uniform 16-bit integers, four from each raw draw. They suffice for 8-bit pixels."""
        count = int(np.prod(shape))
        raw = np.stack([each.bit_generator.random_raw(-(-count // 4)) for each in self.generators])
        return raw.view(np.uint16)[:, :count].reshape(-1, *shape)

    def uniform(self, *shape: int) -> Tensor:
        """Draws uniformly from -1 to 1."""
        words = torch.from_numpy(self.words(*shape).astype(np.float32))
        return words.add_((1 - WORDS) / 2).mul_(2 / WORDS)

    def normal(self, *shape: int) -> Tensor:
        """Draws normal values from a table of quantiles, several times faster than NumPy does."""
        return torch.from_numpy(_normal_quantiles().take(self.words(*shape), mode="wrap"))


@cache
def _normal_quantiles() -> NDArray[np.float32]:
    return np.asarray(ndtri((np.arange(WORDS) + 0.5) / WORDS), dtype=np.float32)


def truncate_(images: Tensor) -> Tensor:
    """Clips, then rounds down to 8-bit levels as the benchmark does, in place."""
    # The margin keeps a value that rounding error left just short of a level on that level.
    levels = images.mul_(255).add_(1e-3).clamp_(0, 255).floor_()
    # CUDA would multiply by a plain number's reciprocal, which misses some levels by a bit.
    return levels.div_(levels.new_full((), 255))


def to_bytes(images: Tensor) -> Tensor:
    """Rounds to the nearest 8-bit levels, on the CPU."""
    return images.mul(255).round_().clamp_(0, 255).to(torch.uint8).cpu()


def separable(images: Tensor, weights: Sequence[float], border: str | None) -> Tensor:
    """Filters down and across with an odd number of weights. No `border` means ready padded."""
    reach = len(weights) // 2
    if border:
        images = functional.pad(images, [reach] * 4, mode=border)
    for dim in (2, 3):
        length = images.shape[dim] - 2 * reach
        total = images.narrow(dim, 0, length) * weights[0]
        for shift, weight in enumerate(weights[1:], 1):
            total.add_(images.narrow(dim, shift, length), alpha=weight)
        images = total
    return images


def gaussian_weights(sigma: float, reach: int) -> list[float]:
    """Returns Gaussian weights for the offsets from -reach to reach."""
    weights = [math.exp(-0.5 * (step / sigma) ** 2) for step in range(-reach, reach + 1)]
    total = sum(weights)
    return [weight / total for weight in weights]


def smooth(images: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur that ends at four sigmas and repeats the border."""
    return separable(images, gaussian_weights(sigma, round(4 * sigma)), "replicate")


def streak(images: Tensor, radius: float, sigma: float, degrees: Tensor) -> Tensor:
    """A one-sided Gaussian blur along each image's own direction, in whole pixels."""
    height, width = images.shape[2:]
    # Beyond five sigmas the weights are far under one level.
    reach = min(round(2 * radius), math.ceil(5 * sigma))
    steps = np.arange(reach + 1)
    weights = np.exp(-0.5 * (steps / sigma) ** 2)
    weights /= weights.sum()
    padded = functional.pad(images, [reach] * 4, mode="replicate")
    streaked = torch.zeros_like(images)
    for source, total, angle in zip(padded, streaked, degrees.deg2rad().tolist(), strict=True):
        for step, weight in enumerate(weights.tolist()):
            top = reach + round(step * math.sin(angle))
            left = reach + round(step * math.cos(angle))
            total.add_(source[:, top : top + height, left : left + width], alpha=weight)
    return streaked


def gaussian_noise(images: Tensor, sampler: Sampler, sigma: float) -> Tensor:
    return sampler.normal(*images.shape[1:]).to(images.device).mul_(sigma).add_(images)


def speckle(images: Tensor, sampler: Sampler, sigma: float) -> Tensor:
    return sampler.normal(*images.shape[1:]).to(images.device).mul_(sigma).add_(1).mul_(images)


def impulse(images: Tensor, sampler: Sampler, share: float) -> Tensor:
    words = sampler.words(*images.shape[1:])
    tail = round(share / 2 * WORDS)
    push = (words < tail).astype(np.int8) - (words >= WORDS - tail)
    # A push of 1 either way ends as white or black once clipped.
    return torch.from_numpy(push).to(images.device).float().add_(images)


def shot(images: Tensor, sampler: Sampler, photons: float) -> Tensor:
    """Adds Poisson noise, with a mean count of `photons` at white."""
    places = to_bytes(images).numpy().astype(np.int32) * QUANTILES
    places += sampler.words(*images.shape[1:]) & (QUANTILES - 1)
    levels = _poisson_levels(int(photons)).take(places, mode="wrap")
    return torch.from_numpy(levels).to(images.device).float().div_(255)


@cache
def _poisson_levels(photons: int) -> NDArray[np.uint8]:
    """The noisy level for each clean level and quantile, since sampling Poisson is slow."""
    chances = pdtr(np.arange(photons), np.arange(256)[:, None] / 255 * photons)
    quantiles = (np.arange(QUANTILES) + 0.5) / QUANTILES
    counts = np.stack([np.searchsorted(row, quantiles) for row in chances])
    return np.asarray(counts * 255 // photons, dtype=np.uint8)


def gaussian_blur(images: Tensor, sampler: Sampler, sigma: float) -> Tensor:
    return smooth(images, sigma * sampler.scale)


def motion(images: Tensor, sampler: Sampler, radius: float, sigma: float) -> Tensor:
    return streak(images, radius * sampler.scale, sigma * sampler.scale, 45 * sampler.uniform())


def zoom(images: Tensor, sampler: Sampler, step: float, count: int) -> Tensor:
    """The mean of the image and `count` zooms, of which the first is the image again."""
    turned = torch.zeros_like(images.mT, memory_format=torch.contiguous_format)
    # Formed as `arange` forms them, since the last bit decides how some sizes round.
    for factor in (1 + np.arange(1, count) * (1 + step - 1)).tolist():
        turned += _zoom_rows(_zoom_rows(images, factor).mT.contiguous(), factor)
    return (images * 2).add_(turned.mT).div_(count + 1)


def _zoom_rows(images: Tensor, factor: float) -> Tensor:
    """A weighted sum of whole rows is an embedding bag, and much faster than `interpolate`."""
    height, width = images.shape[2:]
    rows = images.view(-1, width)
    index, weights = _zoom_taps(len(rows) // height, height, factor)
    return functional.embedding_bag(
        index.to(rows.device), rows, per_sample_weights=weights.to(rows.device), mode="sum"
    ).view_as(images)


@lru_cache(maxsize=256)
def _zoom_taps(planes: int, height: int, factor: float) -> tuple[Tensor, Tensor]:
    """The two source rows of each row in a stack of planes, and their weights."""
    kept = math.ceil(height / factor)
    places = np.linspace(0, kept - 1, round(kept * factor))[:height]
    above = np.minimum(places.astype(np.int64), kept - 2)
    starts = np.arange(planes)[:, None] * height + (height - kept) // 2
    index = (starts + above).reshape(-1, 1) + np.arange(2)
    weights = np.tile(np.stack([1 - (places - above), places - above], axis=1), (planes, 1))
    return torch.from_numpy(index), torch.from_numpy(weights).float()


def defocus(images: Tensor, sampler: Sampler, radius: float, softness: float) -> Tensor:
    height, width = sampler.shape
    disc = _disc(radius, softness, sampler.scale)
    span = len(disc) - 1
    padded = functional.pad(images, [span // 2] * 4, mode="reflect")
    size = [fft.next_fast_len(side + span, real=True) for side in sampler.shape]
    gain = torch.fft.rfft2(torch.from_numpy(disc).to(images.device), s=size)
    # One image at a time, so that the transform's plan does not depend on the batch.
    blurred = [torch.fft.irfft2(torch.fft.rfft2(each, s=size) * gain, s=size) for each in padded]
    return torch.stack([each[:, span : span + height, span : span + width] for each in blurred])


@lru_cache(maxsize=32)
def _disc(radius: float, softness: float, scale: float) -> NDArray[np.float32]:
    reach = math.ceil((1 if radius <= 8 else 2) * scale)
    # At scale 1 the softened rim of a wide disc folds back in and brightens the image by 1%,
    # as in the benchmark. A scaled radius is fractional, so there the rim is shaded instead.
    half = max(8, int(radius)) if scale == 1 else math.ceil(radius * scale) + reach + 1
    steps = np.arange(-half, half + 1)
    distance = np.hypot(steps[:, None], steps)
    inside = distance <= radius if scale == 1 else np.clip(radius * scale + 0.5 - distance, 0, 1)
    disc = inside / inside.sum()
    for axis in (0, 1):
        disc = ndimage.correlate1d(
            disc, gaussian_weights(softness * scale, reach), axis, mode="mirror"
        )
    return np.asarray(disc, dtype=np.float32)


def glass(images: Tensor, sampler: Sampler, sigma: float, reach: int, passes: int) -> Tensor:
    pixels = truncate_(smooth(images, sigma * sampler.scale)).flatten(2)
    reach = max(1, round(reach * sampler.scale))
    inner = [side - 2 * reach for side in sampler.shape]
    sources = np.arange(len(images) * pixels.shape[2])
    for _ in range(passes):
        moves = (sampler.words(2, *inner).astype(np.int32) * (2 * reach)) // WORDS - reach
        sources = sources.take(scatter_sources(moves, reach))
    starts = torch.arange(len(images))[:, None, None] * pixels.shape[2]
    index = torch.from_numpy(sources).view(len(images), 1, -1) - starts
    moved = pixels.gather(2, index.to(images.device).expand_as(pixels))
    return smooth(moved.view_as(images), sigma * sampler.scale)


def scatter_sources(moves: NDArray[np.signedinteger], reach: int) -> NDArray[np.int64]:
    """Where each pixel comes from after one pass, as an index into the flattened batch.

    The benchmark visits pixels from last to first and overwrites each with the neighbour that
    `moves` [N, 2, H - 2 * reach, W - 2 * reach] points at. A later neighbour has been
    overwritten already, so those links form chains, which halve in length with every jump.
    """
    count, _, rows, columns = moves.shape
    height, width = rows + 2 * reach, columns + 2 * reach
    offsets = np.zeros((count, height, width), dtype=np.int64)
    visited = offsets[:, reach + 1 : reach + 1 + rows, reach + 1 : reach + 1 + columns]
    visited[:] = moves[:, 0] * width + moves[:, 1]
    own = np.arange(offsets.size, dtype=np.int64)
    ends = own + np.maximum(offsets.ravel(), 0)
    while not np.array_equal(further := ends.take(ends), ends):
        ends = further
    return (own + offsets.ravel()).take(ends)


def brightness(images: Tensor, sampler: Sampler, added: float) -> Tensor:
    """Raises HSV's value. With hue and saturation fixed, that scales all channels alike."""
    value = images.amax(1, keepdim=True)
    raised = (value + added).clamp_(max=1)
    # Scaling the gap below the value, and not the channel, lets black turn grey.
    return (images - value).mul_(raised / value.clamp(min=TINY)).add_(raised)


def saturate(images: Tensor, sampler: Sampler, factor: float, added: float) -> Tensor:
    """Changes HSV's saturation, which scales each channel's gap below the value."""
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    gaps = (images - value).div_(chroma.clamp(min=TINY))
    # Grey has hue 0 by convention, so it turns red.
    gaps[:, 1:] -= (chroma == 0).float()
    return gaps.mul_(torch.minimum(chroma * factor + value * added, value)).add_(value)


def contrast(images: Tensor, sampler: Sampler, factor: float) -> Tensor:
    # In double precision the order of summing, which follows the batch's shape, leaves no trace.
    mean = images.sum(3).cpu().double().mean(2) / images.shape[3]
    return (images * factor).add_((mean * (1 - factor)).to(images)[..., None, None])


def elastic(images: Tensor, sampler: Sampler, alpha: float, sigma: float, shift: float) -> Tensor:
    """An affine map that moves three points by up to `shift`, then smooth local displacements."""
    height, width = sampler.shape
    places = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    sides = images.new_tensor([width, height])[:, None, None]
    if shift:
        grid = _affine(sampler, places, shift * sampler.scale).to(images.device)
        images = _sample(images, 2 * grid / (sides - 1) - 1, corners=True)
    if alpha:
        reach = round(3 * sigma)
        noise = sampler.uniform(2, *sampler.native)
        for dim, side in enumerate(sampler.native, 2):
            # The border pixel is mirrored too, which no padding mode of torch does.
            first, last = noise.narrow(dim, 0, reach), noise.narrow(dim, side - reach, reach)
            noise = torch.cat([first.flip(dim), noise, last.flip(dim)], dim)
        field = sampler.fit(separable(noise, gaussian_weights(sigma, reach), None), images)
        grid = field.mul_(alpha * sampler.scale).add_(places.to(images) + 0.5)
        images = _sample(images, grid.mul_(2 / sides).sub_(1), corners=False)
    return images


def _affine(sampler: Sampler, places: Tensor, shift: float) -> Tensor:
    """Where each pixel comes from, as [N, 2, H, W] of (across, down)."""
    height, width = sampler.shape
    corners = np.array([[1, 1], [1, -1], [-1, -1]]) * (min(height, width) // 3)
    anchors = corners + np.array([width // 2, height // 2])
    moved = anchors + shift * sampler.uniform(3, 2).numpy()
    system = np.concatenate([moved, np.ones((len(moved), 3, 1))], axis=2)
    maps = torch.from_numpy(np.linalg.solve(system, anchors[None])).float()[..., None, None]
    return maps[:, 0] * places[0] + maps[:, 1] * places[1] + maps[:, 2]


def _sample(images: Tensor, grid: Tensor, corners: bool) -> Tensor:
    return functional.grid_sample(
        images, grid.permute(0, 2, 3, 1), padding_mode="reflection", align_corners=corners
    )


def pixelate(images: Tensor, sampler: Sampler, share: float) -> Tensor:
    def coarsen(picture: Image.Image) -> Image.Image:
        size = int(picture.width * share), int(picture.height * share)
        small = picture.resize(size, Image.Resampling.BOX)
        return small.resize(picture.size, Image.Resampling.NEAREST)

    return _through_pillow(images, coarsen)


def jpeg(images: Tensor, sampler: Sampler, quality: int) -> Tensor:
    def compress(picture: Image.Image) -> Image.Image:
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=quality)
        return Image.open(file, formats=["JPEG"])

    return _through_pillow(images, compress)


def _through_pillow(images: Tensor, edit: Callable[[Image.Image], Image.Image]) -> Tensor:
    edited = []
    for planes in to_bytes(images).numpy():
        picture = Image.merge("RGB", [Image.fromarray(plane) for plane in planes])
        edited.append([np.asarray(plane) for plane in edit(picture).split()])
    return torch.from_numpy(np.array(edited)).to(images.device).float().div_(255)
