"""What another camera or export does to an image, and which such edit imitates a class."""

import functools
import io
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from cuecheck.core.files import Arrays
from cuecheck.core.spec import InputSpec
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.edits.base import generators, grey, seeds_from
from cuecheck.engine.run import Run
from cuecheck.probing import offers
from cuecheck.probing.paired import as_bytes
from cuecheck.stats.intervals import Estimate

_SAMPLED = 2048  # pixels behind a quantile
_QUIET = 1e-3  # added before a logarithm, so that flat images are not outliers

Floats = NDArray[Any]

_EDITED, _FEWEST_EDITED = 30, 8  # images on which each edit is tried
_MOST_FITS, _CLASSES_TRIED = 3, 12
_CLOSED, _APART = 0.3, 1.0  # the least share of the distance closed, and its least size in SDs
_REVERSED = 0.7  # undoing one edit resembles making another, so a reversed fit must lead clearly
_SHRINKAGE, _SLIGHT, _USUAL = 0.1, 0.6, 0.6


def _blurred(images: Tensor, sigma: float) -> Tensor:
    reach = min(math.ceil(3 * sigma), min(images.shape[2:]) - 1)
    kernel = (-0.5 * (torch.arange(-reach, reach + 1).to(images) / sigma) ** 2).softmax(0)
    images = functional.pad(images, (reach,) * 4, mode="replicate")
    for shape in ((1, 1, -1, 1), (1, 1, 1, -1)):
        images = functional.conv2d(images, kernel.view(shape).repeat(3, 1, 1, 1), groups=3)
    return images


def _sharpened(images: Tensor, amount: float) -> Tensor:
    return images + amount * (images - _blurred(images, 1.2))


def _contrasted(images: Tensor, factor: float) -> Tensor:
    return torch.lerp(grey(images).mean((2, 3), keepdim=True), images, factor)


def _saturated(images: Tensor, factor: float) -> Tensor:
    return torch.lerp(grey(images), images, factor)


def radii(shape: tuple[int, ...]) -> Tensor:
    """[H, W]: each pixel's distance from the centre, which is 1 in the corners."""
    down, across = (torch.linspace(-1, 1, side) for side in shape[-2:])
    return ((down[:, None] ** 2 + across**2) / 2).sqrt()


def _vignetted(images: Tensor, depth: float) -> Tensor:
    return images * (1 - depth * radii(images.shape).to(images) ** 2.5).clamp_min(0)


def _noisy(images: Tensor, sigma: float, seeds: Tensor) -> Tensor:
    draws = [draw.standard_normal(images.shape[1:], np.float32) for draw in generators(seeds)]
    noise = torch.from_numpy(np.stack(draws)).to(images)
    # A grey image stays grey, or the model would meet colours that it has never seen.
    is_grey = (images - images[:, :1]).abs().amax((1, 2, 3), keepdim=True) < 0.02
    # Most grain is in the brightness, since cameras and JPEG smooth the colours.
    return images + sigma * (noise[:, :1] + torch.where(is_grey, 0, 0.4 * noise.roll(1, 2)))


def _compressed(images: Tensor, quality: float) -> Tensor:
    def saved(pixels: np.ndarray) -> np.ndarray:
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=int(quality))
        return np.asarray(Image.open(file))

    levels = as_bytes(images)
    return torch.from_numpy(np.stack([saved(x) for x in levels])).to(images).movedim(-1, 1) / 255


@dataclass(frozen=True)
class Distortion:
    """One way of changing an image, with the levels worth trying, mildest first."""

    change: Callable[..., Tensor]
    levels: tuple[float, ...]
    control: str  # another distortion, which does as much damage and leaves another trace
    fine: bool = False  # it changes fine detail, where the others change tones
    in_file: bool = False  # it acts on the file's own pixels, before they are resized


def _gamma(images: Tensor, power: float) -> Tensor:
    return images.clamp_min(0) ** power


DISTORTIONS = {
    "blurred": Distortion(_blurred, (0.5, 0.7, 1.0, 1.4, 2.0, 3.0), "noisy", fine=True),
    "sharpened": Distortion(_sharpened, (0.5, 1.0, 1.7, 2.6, 4.0), "compressed", fine=True),
    "noisy": Distortion(
        _noisy, (0.008, 0.016, 0.03, 0.05, 0.1), "blurred", fine=True, in_file=True
    ),
    "compressed": Distortion(_compressed, (70, 40, 22, 13, 7), "noisy", fine=True, in_file=True),
    "flat": Distortion(_contrasted, (0.8, 0.65, 0.52, 0.4, 0.3), "vignetted"),
    "harsh": Distortion(_contrasted, (1.25, 1.5, 1.9, 2.4), "bright"),
    "bright": Distortion(_gamma, (0.8, 0.65, 0.5, 0.4), "harsh"),
    "dark": Distortion(_gamma, (1.25, 1.55, 2.0, 2.5), "flat"),
    "faded": Distortion(_saturated, (0.7, 0.5, 0.25, 0.0), "bright"),
    "vivid": Distortion(_saturated, (1.4, 1.8, 2.4, 3.2), "bright"),
    "vignetted": Distortion(_vignetted, (0.3, 0.5, 0.7, 0.9, 1.3), "flat"),
}


@dataclass(frozen=True)
class Recapture:
    """Applies the distortion `dial` at `level`. The files are `scale` times the images' size."""

    cue: ClassVar[str] = "capture"
    dial: str
    level: float
    scale: float = 1.0

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        dial, images = DISTORTIONS[self.dial], batch.images
        more = [seeds] * (dial.change is _noisy)
        if not dial.in_file or self.scale == 1:
            return batch.with_images(dial.change(images, self.level, *more).clamp(0, 1))
        # Only the change is scaled back, or the way there and back would blur the image.
        large = functional.interpolate(images, scale_factor=self.scale, mode="bicubic")
        change = dial.change(large, self.level, *more) - large
        change = functional.interpolate(change, images.shape[2:], mode="bicubic", antialias=True)
        return batch.with_images((images + change).clamp(0, 1))


def describe(images: Tensor, scale: float = 1.0) -> NDArray[np.float32]:
    """[N, 35]: descriptors of each image's sharpness, grain, JPEG blocks, tones and vignette.

    The images are [N, 3, H, W], and their files are `scale` times as large.
    """
    images = images.float().cpu()
    luma = grey(images)[:, 0]
    chroma = images[:, 0] - images[:, 2]
    saturation = _sample(images).std(1)
    halves = [luma]
    for _ in range(2):
        halves.append(functional.avg_pool2d(halves[-1], 2, ceil_mode=True))
    details = [_quantiles(_laplacian(x), (0.1, 0.3, 0.6, 0.9, 0.99)) for x in halves]
    rings = luma.flatten(1) @ _rings(luma.shape[1:])
    parts = [
        *(np.log(values + _QUIET) for values in details),
        np.log(_quantiles(_laplacian(chroma), (0.3, 0.6, 0.95)) + _QUIET),
        np.log(_quantiles(_checker(luma), (0.3, 0.6, 0.95)) + _QUIET / 2),
        _blockiness(luma, scale),
        _quantiles(luma, (0.005, 0.1, 0.5, 0.9, 0.995)),
        np.log(_quantiles(saturation, (0.5, 0.9)) + 0.01),
        (rings + 0.02).log().diff().numpy(),
        _quantiles(luma[:, radii(luma.shape) > 0.85], (0.9,)),
    ]
    return np.concatenate(parts, 1, dtype=np.float32)


def _sample(maps: Tensor) -> Tensor:
    """About `_SAMPLED` pixels. The step is odd, so that it meets every place in a JPEG block."""
    return maps.flatten(-2)[..., :: maps.shape[-1] * maps.shape[-2] // _SAMPLED | 1]


def _quantiles(maps: Tensor, shares: tuple[float, ...]) -> NDArray[Any]:
    values = np.sort((_sample(maps) if maps.ndim == 3 else maps).numpy(), 1)
    return np.asarray(values[:, [round(share * (values.shape[1] - 1)) for share in shares]])


def _laplacian(maps: Tensor) -> Tensor:
    around = maps[:, :-2, 1:-1] + maps[:, 2:, 1:-1] + maps[:, 1:-1, :-2] + maps[:, 1:-1, 2:]
    return around.sub_(maps[:, 1:-1, 1:-1], alpha=4).abs_()


def _checker(maps: Tensor) -> Tensor:
    """The finest diagonal detail, which is the first that compression drops and noise fills."""
    return maps.diff(dim=1).diff(dim=2).abs_()


def _blockiness(luma: Tensor, scale: float) -> NDArray[Any]:
    """How far small steps gather on JPEG's grid of 8 pixels, and on a grid of any other size."""
    found = []
    for axis in (1, 2):
        profile = luma.diff(n=2, dim=axis).abs_().clamp_max_(0.03).mean(3 - axis)
        size = 4 * luma.shape[axis]
        power = torch.fft.rfft(profile - profile.mean(1, keepdim=True), size).abs() + _QUIET
        grid = [min(round(n * size * scale / 8), size // 2) for n in (1, 2)]
        fine = power[:, size // 12 :]
        found.append(torch.stack([power[:, grid].mean(1), fine.amax(1)], 1) / fine.mean(1)[:, None])
    return torch.stack(found).log().mean(0).numpy()


@functools.cache
def _rings(shape: tuple[int, ...]) -> Tensor:
    """[pixels, 5]: the weights that average each of five rings about the centre."""
    ring = torch.bucketize(radii(shape).flatten(), torch.tensor([0.3, 0.55, 0.72, 0.86]))
    weights = functional.one_hot(ring, 5).float()
    return weights / weights.sum(0).clamp_min(1)


@dataclass(frozen=True)
class Fit:
    """An edit that closes the distance between the class `label` and the others."""

    label: int
    edit: Recapture
    reverse: bool  # the class is the one without the trace, so its own images get the edit
    closed: float  # the share of the squared Mahalanobis distance that it closes
    auroc: Estimate  # how well the edit's trace tells the class from the others
    hosts: Index  # the rows on the side without the trace
    holders: NDArray[np.bool_]  # for each row, whether it seems to have the trace


@dataclass(frozen=True)
class _Candidate:
    """A distortion that may explain how one class differs, before its level is fitted."""

    label: int
    dial: str
    reverse: bool
    hosts: NDArray[np.bool_]  # for each row, whether it is on the side without the trace
    weights: Floats  # that read the edit's trace from the descriptors
    # They read its strength, and are blunter, since a real trace never quite matches ours.
    strength_weights: Floats
    closed: float
    apart: float  # the classes' distance along the edit's trace, in standard deviations

    @property
    def is_convincing(self) -> bool:
        """Whether it explains enough. A large shift may explain less, as classes differ in more."""
        large = self.closed > _CLOSED / 2 and self.apart > 2.5 * _APART
        return large or (self.closed > _CLOSED and self.apart >= _APART)

    @property
    def merit(self) -> float:
        return self.apart * self.closed * _REVERSED**self.reverse


@dataclass(frozen=True)
class Fitter:
    """Finds, without the model, the distortion that makes the other images look like a class."""

    data: ImageSet
    spec: InputSpec
    descriptors: Floats  # a row for each image
    scale: float
    seed: int
    run: Run

    def fits(self, classes: Collection[int]) -> list[list[Fit]]:
        """For each class that stands out, its best fit of fine detail and its best fit of tones.

        The clearest class comes first, and takes no part in finding the next.
        """
        labels, found = self.data.table["label"], list[list[Fit]]()
        rows = self._sample(np.arange(len(labels)))
        edited = self._edited(rows, [(name, dial.levels[2]) for name, dial in DISTORTIONS.items()])
        shifts = dict(zip(DISTORTIONS, edited - self.descriptors[rows], strict=True))
        remaining = np.ones(len(labels), bool)
        for _ in range(_CLASSES_TRIED):
            if len(found) == _MOST_FITS or len(np.unique(labels[remaining])) < 2:
                break
            candidates = self._candidates(remaining, classes, rows, shifts)
            convincing = (one for one in candidates if one.is_convincing)
            if not (ranked := sorted(convincing, key=lambda one: -one.merit)):
                break
            best, tested = ranked[0], len(DISTORTIONS) * len(classes)
            own, fine = [c for c in ranked if c.label == best.label], DISTORTIONS[best.dial].fine
            other = [c for c in own if DISTORTIONS[c.dial].fine != fine]
            refined = (self._refined(one, remaining, tested) for one in (best, *other[:1]))
            if fits := [fit for fit in refined if fit]:
                found.append(fits)
            remaining &= labels != best.label
        return found

    def _candidates(
        self, remaining: Floats, classes: Collection[int], rows: Index, shifts: dict[str, Floats]
    ) -> Iterator[_Candidate]:
        """Compares each class's offset in the descriptors with the shift of each distortion."""
        values, labels = self.descriptors[remaining].astype(np.float64), self.data.table["label"]
        present, place, sizes = np.unique(
            labels[remaining], return_inverse=True, return_counts=True
        )
        sums = np.zeros((len(present), values.shape[1]))
        np.add.at(sums, place, values)
        means = sums / sizes[:, None]
        gaps = means - (sums.sum(0) - sums) / (len(values) - sizes)[:, None]
        within = np.cov((values - means[place]).T)
        distances = (gaps * np.linalg.solve(_shrunk(within), gaps.T).T).sum(1)
        tried = [n for n in np.argsort(-distances) if present[n] in classes][:_CLASSES_TRIED]
        for n in tried:
            for reverse in (False, True) if len(present) > 2 else (False,):
                hosts = remaining & ((labels == present[n]) == reverse)
                seen = hosts[rows] if hosts[rows].sum() >= _FEWEST_EDITED else slice(None)
                gap = -gaps[n] if reverse else gaps[n]
                for name, moved in shifts.items():
                    shift = moved[seen].mean(0)
                    # What the edit does differently to each image is no sign of it.
                    spread = _shrunk(within + 0.25 * np.cov(moved[seen].T))
                    weights, towards = np.linalg.solve(spread, np.stack([shift, gap], 1)).T
                    if (size := weights @ shift) > 1e-2 and (along := weights @ gap) > 0:
                        apart = along / np.sqrt(size)
                        label, blunt = int(present[n]), shift / np.diag(spread)
                        closed = apart**2 / (towards @ gap)
                        yield _Candidate(label, name, reverse, hosts, weights, blunt, closed, apart)

    def _refined(self, candidate: _Candidate, remaining: Floats, tested: int) -> Fit | None:
        """Fits the level at which the edited images match a usual image that has the trace.

        Returns None if the classes differ by far less than the mildest level makes, as when only
        their objects do.
        """
        hosts, having = np.flatnonzero(candidate.hosts), remaining & ~candidate.hosts
        traces = self.descriptors @ candidate.weights
        strengths = self.descriptors @ candidate.strength_weights
        rows = self._sample(hosts, _EDITED // 2)
        levels = DISTORTIONS[candidate.dial].levels
        edited = self._edited(rows, [(candidate.dial, level) for level in levels])
        rises = [np.median(each @ candidate.strength_weights - strengths[rows]) for each in edited]
        # A little above the median, since some images of the class may lack the trace.
        wanted = np.quantile(strengths[having], _USUAL) - np.median(strengths[hosts])
        if wanted < _SLIGHT * rises[0]:
            return None
        level = round(float(np.interp(wanted, np.maximum.accumulate(rises), levels)), 3)
        signed = (-traces if candidate.reverse else traces)[remaining]
        return Fit(
            candidate.label,
            Recapture(candidate.dial, level, self.scale),
            candidate.reverse,
            float(candidate.closed),
            offers.class_auroc(self.data.table.select(remaining), signed, candidate.label, tested),
            hosts,
            traces > (np.median(traces[hosts]) + np.median(traces[having])) / 2,
        )

    def _sample(self, rows: Index, count: int = _EDITED) -> Index:
        return balanced_sample(self.data.table, rows, count, self.seed)

    def _edited(self, rows: Index, distortions: list[tuple[str, float]]) -> Floats:
        """[distortions, rows, descriptors], cached for all models that take such images."""

        def described() -> Arrays:
            batch = self.data.load(rows, self.spec)
            seeds = seeds_from(batch.ids.numpy(), self.seed)
            edited = (Recapture(*one, self.scale)(batch, seeds).images for one in distortions)
            return {"edited": np.stack([describe(images, self.scale) for images in edited])}

        key = "recaptured", self.data.select(rows), distortions, self.scale, self.seed
        return self.run.remember(self.spec, key, described)["edited"]

    def control(self, fit: Fit) -> Recapture:
        """An edit of another kind, at the level that changes the pixels about as much."""
        batch = self.data.load(self._sample(fit.hosts, _FEWEST_EDITED), self.spec)
        seeds, dial = seeds_from(batch.ids.numpy(), self.seed), DISTORTIONS[fit.edit.dial].control

        def damage(edit: Recapture) -> float:
            return float((edit(batch, seeds).images - batch.images).square().mean().sqrt())

        wanted = damage(fit.edit)
        edits = [Recapture(dial, level, self.scale) for level in DISTORTIONS[dial].levels]
        return min(edits, key=lambda edit: abs(damage(edit) - wanted))


def _shrunk(covariance: Floats) -> Floats:
    """Shrinks a covariance towards its diagonal, with a floor for descriptors that never vary."""
    diagonal = np.diag(_SHRINKAGE * np.diag(covariance) + 1e-5)
    return np.asarray((1 - _SHRINKAGE) * covariance + diagonal)
