"""The remedies' edits, for your own training loop.

Each takes one [3, H, W] image or a batch, as floats from 0 to 1, before normalisation. Draws come
from torch's global generator, as torchvision's do.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from cuecheck.core.errors import InputError, listing
from cuecheck.core.python_terms import advising_python
from cuecheck.core.spec import InputSpec, SizeLike, parse_size
from cuecheck.cues.colour import remedies as redraw
from cuecheck.cues.marks.overlay import read_stamp
from cuecheck.cues.marks.remedies import RandomStamp
from cuecheck.cues.scene.remedies import Recompose
from cuecheck.cues.watermark import remedies as marks
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.edits.base import Edit, Together
from cuecheck.edits.swap import Bank
from cuecheck.engine.loading import check_images
from cuecheck.engine.run import Run
from cuecheck.probing.backbone import DEFAULT_MODEL, load_backbone
from cuecheck.probing.masks import regions_of, usable, with_masks
from cuecheck.probing.object_masks import Masker, fixed_sample, with_automatic_masks

__all__ = ["RandomColour", "RandomOverlay", "RandomScene", "RandomWatermark"]

Shape = tuple[int, int]

_AUTOMATIC_DONORS = 240
_OVERSHOOT = 0.25  # of a bicubic resize


class _Transform:
    def __init__(self, p: float) -> None:
        if not 0 <= p <= 1:
            raise InputError(f"p is the share of images to edit, from 0 to 1, not {p}.")
        self.p = p
        self._edits: dict[Shape, Edit] = {}

    def _pixels(self, images: Tensor) -> Tensor:
        """The images as [N, 3, H, W], once they are known to be floats from 0 to 1."""
        shaped = isinstance(images, Tensor) and images.ndim in (3, 4) and images.shape[-3] == 3
        if not (
            shaped
            and images.is_floating_point()
            and -_OVERSHOOT <= images.min() <= images.max() <= 1 + _OVERSHOOT
        ):
            raise InputError(
                f"{type(self).__name__} takes [3, H, W] or [N, 3, H, W] floats from 0 to 1. "
                "Put it after ToTensor and before Normalize."
            )
        plain = torch.as_tensor(images).as_subclass(Tensor)
        return plain.reshape(-1, 3, *images.shape[-2:]).clamp(0, 1)

    def _apply(
        self, images: Tensor, make: Callable[[Shape], Edit], masks: Mapping[str, Tensor]
    ) -> Tensor:
        pixels, shape = self._pixels(images), (images.shape[-2], images.shape[-1])
        if shape not in self._edits:
            self._edits[shape] = make(shape)
        for name, mask in masks.items():
            if mask.shape[-2:] != shape or mask.numel() * 3 != pixels.numel():
                raise InputError(
                    f"The {name} mask is {list(mask.shape)}, for images of {list(images.shape)}. "
                    "Give one for each."
                )
        marked = {
            name: mask.reshape(-1, 1, *shape).to(pixels.device, torch.bool)
            for name, mask in masks.items()
        }
        ids = torch.arange(len(pixels))
        batch = Batch(ids, pixels, ids.to(pixels.device), masks=marked)
        edit = Together((self._edits[shape],), (self.p,))
        return edit(batch, torch.randint(2**62, (len(ids),))).images.reshape(images.shape)


class RandomWatermark(_Transform):
    """Writes random characters on a share `p` of the images, as `watermark-aug` does."""

    def __init__(self, p: float = 0.5, font: str | os.PathLike[str] | None = None) -> None:
        super().__init__(p)
        self.font = None if font is None else Path(font)

    def __call__(self, images: Tensor) -> Tensor:
        return self._apply(images, lambda shape: marks.RandomWatermark.drawn(shape, self.font), {})


class RandomOverlay(_Transform):
    """Pastes the stamp in the file `image`, as `overlay-aug` does."""

    def __init__(self, image: str | os.PathLike[str], p: float = 0.8, scale: float = 0.25) -> None:
        super().__init__(p)
        self.stamp, self.scale = read_stamp(Path(image)), scale

    def __call__(self, images: Tensor) -> Tensor:
        return self._apply(images, lambda shape: RandomStamp.of(self.stamp, shape, self.scale), {})


class RandomColour(_Transform):
    """Redraws the colour cast and, with `hue`, the hue, as `colour-aug` does."""

    def __init__(self, p: float = 1.0, strength: float = 0.4, hue: bool = True) -> None:
        super().__init__(p)
        self.edit = redraw.RandomColour(strength, hue)

    def __call__(self, images: Tensor) -> Tensor:
        return self._apply(images, lambda _: self.edit, {})


class RandomScene(_Transform):
    """Takes the background and each of `regions` from `donors`, a set with masks, at `size`.

    It is called with the images and their masks by name, as in `{"object": mask}`. By default it
    redraws every region that the donors have. With `masks="automatic"`, neither needs an object
    mask: DINOv2, or the `mask_model` in that folder, makes them on the images' device.
    """

    @advising_python
    def __init__(
        self,
        donors: ImageSet,
        size: SizeLike,
        *,
        background: bool = True,
        regions: Sequence[str] | None = None,
        masks: Literal["given", "automatic"] = "given",
        mask_model: str = DEFAULT_MODEL,
        p: float = 1.0,
    ) -> None:
        super().__init__(p)
        self.shape, run = parse_size(size), Run(device="cpu", quiet=True)
        regions = tuple(regions_of(donors) if regions is None else regions)
        if masks not in ("given", "automatic"):
            raise InputError(f'masks is "given" or "automatic", not {masks!r}.')
        automatic = masks == "automatic"
        self.needed = [OBJECT] * (background and not automatic) + list(regions)
        for name in self.needed or [OBJECT] * (not automatic):
            if name not in donors.mask_names:
                column = "mask" if name == OBJECT else f"mask_{name}"
                others = f" It has {listing(donors.mask_names)}." if donors.mask_names else ""
                raise InputError(
                    f"{donors.source} has no {name} masks.{others} Give donors from "
                    f'cuecheck.load_images("manifest.csv"), whose column {column} names them'
                    + (', or add masks="automatic".' if name == OBJECT else ".")
                )
        donors = fixed_sample(donors, _AUTOMATIC_DONORS) if automatic else donors
        donors, _ = check_images(donors, False, run.cache, run.progress)
        spec = InputSpec(self.shape)
        for name in donors.mask_names:
            donors = with_masks(donors, name, spec, run, optional=name not in self.needed).data
        self.masker = None
        if automatic:
            backbone = load_backbone(mask_model, "mask_model", run)
            self.masker = Masker(backbone, donors)
            donors, found = with_automatic_masks(backbone, donors)
            donors = usable(donors, OBJECT, found["coverage"]).data
        self.edit = Recompose(Bank(donors, spec, 0), background, regions)
        self.edit.bank.backgrounds  # noqa: B018 - once, before a loader forks its workers

    def __call__(self, images: Tensor, masks: Mapping[str, Tensor] | None = None) -> Tensor:
        masks = dict(masks or {})
        if set(self.needed) - masks.keys() or tuple(images.shape[-2:]) != self.shape:
            raise InputError(
                f"RandomScene needs images of {self.shape}"
                + (f", with the masks {listing(self.needed)}." if self.needed else ".")
            )
        if self.masker and OBJECT not in masks:
            masks[OBJECT] = self.masker(self._pixels(images))
        return self._apply(images, lambda _: self.edit, masks)
