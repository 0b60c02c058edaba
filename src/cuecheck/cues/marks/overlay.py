"""The `overlay` probe: the user's own stamp, against a neutral patch."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, PngImagePlugin
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.cues.marks.view import OverlayDetails
from cuecheck.data import image_files
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.edits.base import uniform
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import paired
from cuecheck.probing.effort import PullTolerance
from cuecheck.probing.offers import with_stamp_causes
from cuecheck.probing.paired import examples
from cuecheck.probing.probe import Job, Planned, require_two_classes
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.stats.rules import Rule

Place = Literal["random", "centre", "top-left", "top-right", "bottom-left", "bottom-right"]

USUAL_SCALE = 0.25

Area = tuple[float, float, float, float]  # through the free room: least down, across; then most
ANYWHERE: Area = (0, 0, 1, 1)

_OWN_SCALE, _OWN_AREA = "cuecheck-scale", "cuecheck-area"  # texts in a PNG that `artefacts` saved
_LOOKS_ALIKE = 0.3  # the largest difference in any channel

# How far down and across the free room a stamp sits.
_PLACES = {
    "centre": (0.5, 0.5),
    "top-left": (0.0, 0.0),
    "top-right": (0.0, 1.0),
    "bottom-left": (1.0, 0.0),
    "bottom-right": (1.0, 1.0),
}


def read_stamp(path: Path) -> Image.Image:
    """Reads a picture file as RGBA, keeping what is transparent."""
    try:
        image = ImageOps.exif_transpose(image_files.load_image(path))
        if image.mode == "F" or image.mode.startswith("I"):
            grey = np.asarray(image_files.upright(image))
            image = Image.fromarray((grey * 255).round()).convert("L")
        stamp = image.convert("RGBA")
    except (image_files.UnreadableError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as a stamp: {error}. Give a picture, ideally a PNG that is "
            "transparent around the stamp."
        ) from error
    if stamp.getchannel("A").getbbox() is None:
        raise InputError(f"{path} is wholly transparent. Give a picture of the stamp.")
    return stamp


def found_stamp(
    rgba: NDArray[np.float32], places: NDArray[np.int64], fixed: bool, shape: tuple[int, int]
) -> bytes:
    """Encodes a mark as a PNG that records its size and place. A `fixed` one fills the image."""
    stamp = Image.fromarray((rgba.transpose(1, 2, 0) * 255).round().astype(np.uint8))
    text, file = PngImagePlugin.PngInfo(), io.BytesIO()
    if fixed:
        stamp, part = Image.new("RGBA", shape[::-1]), stamp
        stamp.paste(part, (int(places[0, 1]), int(places[0, 0])))
    else:
        corners = np.stack([places.min(0), places.max(0) + 1])
        area = corners / (np.array(shape) - rgba.shape[1:] + 1)
        text.add_text(_OWN_AREA, ",".join(map(repr, area.flatten().tolist())))
    text.add_text(_OWN_SCALE, repr(max(stamp.size) / min(shape)))
    stamp.save(file, "PNG", pnginfo=text)
    return file.getvalue()


def own_scale(stamp: Image.Image) -> float | None:
    """The scale recorded in a stamp that `artefacts` saved, or None for any other stamp."""
    try:
        scale = float(stamp.info[_OWN_SCALE])
    except (KeyError, ValueError):
        return None
    return scale if 0 < scale < math.inf else None


def own_area(stamp: Image.Image) -> Area:
    """The area in which `artefacts` saw the stamp, since a model may know a mark only there."""
    try:
        top, left, bottom, right = map(float, stamp.info[_OWN_AREA].split(","))
    except (KeyError, ValueError):
        return ANYWHERE
    sound = 0 <= top <= bottom <= 1 and 0 <= left <= right <= 1
    return (top, left, bottom, right) if sound else ANYWHERE


def fitted(
    stamp: Image.Image, shape: tuple[int, int], scale: float = USUAL_SCALE
) -> NDArray[np.float32]:
    """Resizes the stamp to [4, h, w], with its longer side `scale` times the image's shorter side.

    At the usual scale, a stamp that records its own scale takes that.
    """
    if scale == USUAL_SCALE:
        scale = own_scale(stamp) or scale
    fits = shape[0] / stamp.height, shape[1] / stamp.width
    factor = min(scale * min(shape) / max(stamp.size), *fits)
    width, height = (max(round(side * factor), 1) for side in stamp.size)
    if (width, height) != stamp.size:
        stamp = stamp.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(stamp, dtype=np.float32).transpose(2, 0, 1) / np.float32(255)


@dataclass(frozen=True)
class Stamp:
    """Pastes the stamp on every image, at a named place or at random within `area`."""

    cue: ClassVar[str] = "overlay"
    rgba: NDArray[np.float32]
    place: Place = "random"
    area: Area = ANYWHERE

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        images, draws = batch.images.clone(), uniform(seeds, 3)
        top, left, bottom, right = self.area
        layers = torch.from_numpy(np.stack(self._layers())).to(images)
        for image, (down, across, pick) in zip(images, draws.tolist(), strict=True):
            layer = layers[min(int(pick * len(layers)), len(layers) - 1)]
            drawn = top + down * (bottom - top), left + across * (right - left)
            pasted(image, layer, *_PLACES.get(self.place, drawn))
        return batch.with_images(images)

    def _layers(self) -> list[NDArray[np.float32]]:
        """The pictures, all of one size, of which each image gets one."""
        return [self.rgba]


@dataclass(frozen=True)
class NeutralPatch(Stamp):
    """A plain rectangle that covers as much as the stamp, over the same extent.

    It is black or white at random, unless the stamp itself is. Grey would stand out less than
    most stamps do, and a model that any sharp mark upsets would then seem to know this one.
    """

    def _layers(self) -> list[NDArray[np.float32]]:
        colours, alpha = self.rgba[:3], self.rgba[3]
        mean = (colours * alpha).sum((1, 2)) / alpha.sum()
        rows, columns = np.nonzero(alpha)
        cover = np.zeros_like(alpha)
        extent = cover[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        extent[:] = alpha.sum() / extent.size
        tones = [tone for tone in (0, 1) if np.abs(mean - tone).max() > _LOOKS_ALIKE]
        return [np.stack([*np.full_like(colours, tone), cover]) for tone in tones]


def pasted(image: Tensor, rgba: Tensor, down: float, across: float) -> None:
    """Pastes `rgba` on `image` in place. `down` and `across` are shares of the free room."""
    height, width = rgba.shape[1:]
    rooms = image.shape[1] - height, image.shape[2] - width
    top, left = (
        min(int(f * (room + 1)), room) for f, room in zip((down, across), rooms, strict=True)
    )
    image[:, top : top + height, left : left + width].lerp_(rgba[:3], rgba[3:])


@register("overlay", revision=1)
@dataclass(frozen=True)
class OverlayProbe(Planned):
    """Pastes your own stamp, such as a ruler, a logo or ink, on every image.

    The control is a plain patch of the same size in the same place. A class relies on the stamp
    if the stamp pulls more images of other classes to it than the patch does.
    """

    image: Annotated[
        Path | None, Field(description="The stamp: a picture, transparent around the stamp.")
    ] = None
    scale: Annotated[
        float,
        Field(gt=0, le=1, description="Its longer side, as a share of the image's shorter side."),
    ] = 0.25
    place: Annotated[Place, Field(description="Where it goes.")] = "random"
    tolerance: PullTolerance = 0.2

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        if self.image is None:
            raise UnmetNeedError(
                "It needs a picture of the ruler, logo or ink to test: --set overlay.image=FILE."
            )
        require_two_classes(data, "a stamp is judged on the others")
        stamp = read_stamp(self.image)
        rgba = fitted(stamp, model.spec.shape, self.scale)
        if not rgba[3].any():
            raise InputError(f"{self.image} vanishes at this size. Raise overlay.scale.")
        edits: paired.Edits = {
            "edited": Stamp(rgba, self.place, own_area(stamp)),
            "control": NeutralPatch(rgba, self.place, own_area(stamp)),
        }

        def find() -> Finding:
            table = paired.edited_table("Overlay", model, data, run, edits)
            rule = Rule(above={"excess": self.tolerance})
            finding = Finding(
                cue="overlay",
                table=table,
                measures=paired.marked_measures(table),
                rule=None,
                per_class=paired.marked_pulls(table, model.outputs, rule),
                exhibits=examples(model, data, run, {"clean": None, **edits}),
                details=OverlayDetails(stamp_size=list(rgba.shape[1:])).model_dump(),
            )
            return with_stamp_causes(finding, model, data, run, rgba, edits["edited"], "your stamp")

        return Job(self, Cost(forward_images=2 * len(data)), find)
