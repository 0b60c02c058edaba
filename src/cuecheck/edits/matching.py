"""Template matching, and the dilation and inpainting that erase what it finds."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

_QUIET = 0.02  # detail below this is noise, which must match nothing well


def edge_width(shape: tuple[int, ...]) -> int:
    """How many pixels an edge is taken to span."""
    return max(min(shape[-2:]) // 64, 1)


def detail(images: Tensor) -> Tensor:
    """The high-pass part of images. A translucent mark keeps these edges on any background."""
    reach = edge_width(images.shape)
    blurred = images
    for axis in (-2, -1):  # by shifted sums, which take a fraction of the time of pooling
        sums, counts = blurred.clone(), blurred.new_ones(length := images.shape[axis])
        for shift in range(1, reach + 1):
            for to, start in ((0, shift), (shift, 0)):
                sums.narrow(axis, to, length - shift).add_(
                    blurred.narrow(axis, start, length - shift)
                )
                counts[to : to + length - shift] += 1
        blurred = sums.div_(counts if axis == -1 else counts[:, None])
    return images - blurred


def peaks(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Each map's highest value, and its [top, left]."""
    values, at = maps.flatten(1).max(1)
    return values, torch.stack([at // maps.shape[2], at % maps.shape[2]], 1)


class Matcher:
    """Images to be searched for many templates, by normalised cross-correlation.

    The search runs on the images' device. Templates and results are on the CPU.
    """

    def __init__(self, images: Tensor) -> None:
        self._images = images.float().contiguous()
        self.searched = detail(self._images)
        self.shape = images.shape[2], images.shape[3]
        self._spectra: tuple[Tensor, Tensor] | None = None

    @cached_property
    def images(self) -> Tensor:
        return self._images.cpu()

    @cached_property
    def detail(self) -> Tensor:
        return self.searched.cpu()

    def __len__(self) -> int:
        return len(self.searched)

    def best(
        self, look: Tensor, weight: Tensor, place: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns each image's correlation with the template `look`, and its [top, left].

        It is measured at `place`, or else wherever it is greatest. Only the pixels in `weight`
        count.
        """
        look, weight = look.to(self.searched.device), weight.to(self.searched.device)
        (height, width), pattern = weight.shape, look * weight
        if place is None:
            products, energies = self._everywhere(pattern, weight)
        else:
            there = self.searched[..., place[0] : place[0] + height, place[1] : place[1] + width]
            products = (there * pattern).sum((1, 2, 3))[:, None, None]
            energies = (there.square() * weight).sum((1, 2, 3))[:, None, None]
        floor = 3 * _QUIET**2 * weight.sum()
        values, places = peaks(products * (energies + floor).rsqrt())
        values = values / ((pattern * look).sum() + floor).sqrt()
        return values.cpu(), places.cpu() + torch.tensor(place or 0)

    def _everywhere(self, pattern: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self._spectra is None:
            energy = self.searched.square().sum(1)
            self._spectra = torch.fft.rfft2(self.searched), torch.fft.rfft2(energy)
        turned, cover = (torch.fft.rfft2(x, self.shape).conj() for x in (pattern, weight))
        spectra = (self._spectra[0] * turned).sum(1), self._spectra[1] * cover
        down, across = (n - side + 1 for n, side in zip(self.shape, weight.shape, strict=True))
        products, energies = (torch.fft.irfft2(s, self.shape)[:, :down, :across] for s in spectra)
        return products, energies.clamp_min(0)


def crops(images: Tensor, places: Tensor, size: tuple[int, ...]) -> Tensor:
    """Cuts a box of `size` from each image, at that image's place."""
    boxes = zip(images, places.tolist(), strict=True)
    return torch.stack(
        [x[..., top : top + size[0], left : left + size[1]] for x, (top, left) in boxes]
    )


def dilated(masks: Tensor, reach: int) -> Tensor:
    """Widens masks of 0 and 1, [..., H, W], by `reach` pixels on every side."""
    flat = masks.float().reshape(-1, 1, *masks.shape[-2:])
    for kernel, padding in (((2 * reach + 1, 1), (reach, 0)), ((1, 2 * reach + 1), (0, reach))):
        flat = functional.max_pool2d(flat, kernel, 1, padding)
    return flat.reshape(masks.shape)


def inpainted(images: Tensor, known: Tensor) -> Tensor:
    """Fills the pixels that are not `known` from ever smaller copies of the image (push-pull)."""
    if known.all() or max(known.shape[2:]) == 1:
        return images
    sums, shares = (functional.avg_pool2d(x, 2, ceil_mode=True) for x in (images * known, known))
    smaller = inpainted(sums / shares.clamp_min(1e-6), (shares > 0).to(known))
    larger = functional.interpolate(smaller, images.shape[2:], mode="bilinear")
    return torch.where(known > 0, images, larger)
