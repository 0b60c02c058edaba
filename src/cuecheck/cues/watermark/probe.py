"""The `watermark` probe, and ImageNet-W's watermark (Li et al., 2023) at any size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError, brief
from cuecheck.core.hashing import fingerprint
from cuecheck.core.table import Table, joined
from cuecheck.cues.watermark.view import WatermarkDetails
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.edits.base import generators
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import first_imagenet_output
from cuecheck.plugins import register
from cuecheck.probing import effort, paired
from cuecheck.probing.effort import Margin, Sparing, rule_with_margin
from cuecheck.probing.offers import with_stamp_causes
from cuecheck.probing.paired import examples
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import Finding, seen_by_each
from cuecheck.results.record import Cost
from cuecheck.stats.measures import MeanRise
from cuecheck.stats.rules import Rule

Ink = NDArray[np.float32]  # [H, W] opacity of white

TEXT = "捷径捷径捷径"
# The package brings its own font, so that every machine draws the same ink.
FONT = Path(__file__).with_name("font") / "watermark.otf"

_ADVICE = "Name a font with Chinese glyphs, or leave the setting out to use Cuecheck's own."
_TEXTS_A_SIZE = 32
_OPACITY = 128 / 255
_FONT_SIZES = {224: 36, 384: 62, 512: 82, 518: 84}

_MARGIN = 0.2
_CARTON = 478
_FEWEST_A_CLASS = 5  # at the first look


def watermark_ink(shape: tuple[int, int], font: Path | None = None) -> tuple[Ink, str]:
    """Draws ImageNet-W's text. Returns its opacity at each pixel, and the font's name."""
    height, width = shape
    side = min(height, width)
    face = _face(font or FONT, _FONT_SIZES.get(side, int(side / 6.22)))
    layer = Image.new("L", (width, height))
    ImageDraw.Draw(layer).text((0.01 * width, 0.4 * height), TEXT, fill=255, font=face)
    name = " ".join(filter(None, face.getname()))
    return np.asarray(layer, dtype=np.float32) * np.float32(_OPACITY / 255), name


def random_texts(shape: tuple[int, int], font: Path | None = None) -> NDArray[np.uint8]:
    """[texts, h, W]: lines of eight random characters, at sizes of 32 to 52 for 224 px."""
    draw = np.random.default_rng(0)
    characters = list(FONT.with_name("characters.txt").read_text("utf-8").strip())
    sizes = [max(round(size * min(shape) / 224), 1) for size in range(32, 53, 4)]
    face = _face(font or FONT, sizes[0])
    texts = []
    for size in sizes:
        sized = face.font_variant(size=size)
        for _ in range(_TEXTS_A_SIZE):
            layer = Image.new("L", (shape[1], round(1.5 * max(sizes))))
            text = "".join(draw.choice(characters, 8))
            ImageDraw.Draw(layer).text((0, 0), text, fill=255, font=sized)
            texts.append(np.asarray(layer))
    return np.stack(texts)


def _face(file: Path, size: int) -> ImageFont.FreeTypeFont:
    """Loads the font, or a collection's Simplified Chinese face, and checks its glyphs."""
    try:
        faces = list(_faces(file, size))
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read as a font ({brief(error)}). {_ADVICE}") from error
    chinese = [face for face in faces if (face.getname()[0] or "").endswith(" SC")]
    face = min(chinese or faces, key=lambda face: face.getname()[1] != "Regular")
    large = face.font_variant(size=32)
    # A font draws every character that it lacks alike.
    if len({_drawn(large, character) for character in "捷径\uffff"}) < 3:
        raise InputError(f"{file} has no glyphs for {TEXT[:2]}. {_ADVICE}")
    return face


def _faces(file: Path, size: int) -> Iterator[ImageFont.FreeTypeFont]:
    with file.open("rb") as opened:  # Pillow would look for a missing file's name elsewhere
        header = opened.read(12)
    count = int.from_bytes(header[8:]) if header.startswith(b"ttcf") else 1
    for index in range(min(max(count, 1), 64)):
        yield ImageFont.FreeTypeFont(file, size, index)


def _drawn(face: ImageFont.FreeTypeFont, character: str) -> bytes:
    sheet = Image.new("L", (64, 64))
    ImageDraw.Draw(sheet).text((0, 0), character, fill=255, font=face)
    return sheet.tobytes()


@dataclass(frozen=True)
class Watermark:
    """Writes the ink in white. The control is `shuffled`: its ink is scattered within each row."""

    cue: ClassVar[str] = "watermark"
    ink: Ink
    shuffled: bool = False

    def __call__(self, batch: Batch, seeds: Tensor) -> Batch:
        rows = np.flatnonzero(self.ink.any(1))
        band = slice(rows[0], rows[-1] + 1)
        ink = self.ink[None, band]
        if self.shuffled:
            ink = np.stack([draw.permuted(ink[0], axis=1) for draw in generators(seeds)])
        images = batch.images.clone()
        images[:, :, band].lerp_(images.new_ones(()), torch.from_numpy(ink)[:, None].to(images))
        return batch.with_images(images)


def carton_output(model: Classifier) -> int | None:
    """The index of the class that ImageNet's watermarks stand for. None for other models."""
    first = first_imagenet_output(model)
    return None if first is None else first + _CARTON


@register("watermark", revision=3)
@dataclass(frozen=True)
class WatermarkProbe(Planned):
    """Writes ImageNet-W's translucent text across every image.

    Any ink hides a little of the object, so the control is the same ink, scattered into specks.
    The model relies on watermarks if the text costs more accuracy than the specks do, or draws
    more images to any one class. That is a shortcut only if your images have such a watermark.
    """

    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The excess gap or pull above which a model relies.")
    ] = 0.05
    margin: Margin = None
    font: Annotated[
        Path | None,
        Field(description="A font with Chinese glyphs. Default: Noto Serif CJK, built in."),
    ] = None
    sparing: Sparing = False

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        ink, font = watermark_ink(model.spec.shape, self.font)
        probe = replace(self, sparing=self.sparing and not effort.is_thorough(None, model))
        looks = probe._looks(data, model.outputs, run)
        return Job(
            probe,
            Cost(forward_images=2 * sum(map(len, looks[:2]))),
            partial(probe._find, model, data, run, looks, ink, font),
            inputs={"ink": fingerprint(ink)},
        )

    @property
    def _rule(self) -> Rule:
        return rule_with_margin(self, _MARGIN, ["excess"])

    def _looks(self, data: ImageSet, outputs: int, run: Run) -> list[Index]:
        """The rows of each look. The first is just large enough to clear a pull of zero."""
        rows, rule = np.arange(len(data)), self._rule
        classes = len(paired.present(data.table))
        others = effort.first_look(rule.clear_below or self.tolerance, rule.level(2 * outputs))
        first = max(others * classes / max(classes - 1, 1), _FEWEST_A_CLASS * classes)
        if not self.sparing or first >= len(data):
            return [rows]
        rows = balanced_sample(data.table, rows, len(data), run.seed_for("watermark looks"))
        ends = [math.ceil(first * growth) for growth in (1, 2, 4)]
        return [np.sort(look) for look in np.split(rows, ends) if len(look)]

    def _is_settled(self, table: Table, outputs: int) -> bool:
        """Whether the gap and the pull towards every class are settled. Each has half the 5%."""
        rule = self._rule
        if not effort.is_settled(table, paired.marked_measures(table), rule, rule.level(2)):
            return False
        pulls, level = paired.marked_pulls(table, outputs, rule), rule.level(2 * outputs)
        seen = seen_by_each(table, pulls.outputs)
        return all(effort.is_settled(rows, pulls.measures, rule, level) for _, rows in seen)

    def _find(
        self, model: Classifier, data: ImageSet, run: Run, looks: list[Index], ink: Ink, font: str
    ) -> Finding:
        edits = {"edited": Watermark(ink), "control": Watermark(ink, shuffled=True)}
        outcomes = partial(paired.edited_table, "Watermark", model, data, run, edits)
        table = outcomes(data.select(looks[0]))
        for rows in looks[1:]:
            if self._is_settled(table, model.outputs):
                break
            table = Table(joined([table, outcomes(data.select(rows))]))
        early = (
            f"It was settled on {table.row_count:,} of the {len(data):,} images; --thorough takes "
            "them all."
        )
        measures = paired.marked_measures(table)
        if (carton := carton_output(model)) is not None:
            rise = partial(MeanRise, before="clean_carton", after="edited_carton")
            measures["carton_probability_rise"] = rise()
            measures["carton_probability_rise_on_cartons"] = rise(among={"label": carton})
        rule = self._rule
        finding = Finding(
            cue="watermark",
            table=table,
            measures=measures,
            rule=rule,
            per_class=paired.marked_pulls(table, model.outputs, rule),
            exhibits=examples(model, data, run, {"clean": None, **edits}),
            details=WatermarkDetails(font=font).model_dump(exclude_unset=True),
            notes=[early] * (table.row_count < len(data)),
        )
        white = np.stack([*np.ones((3, *ink.shape), np.float32), ink])
        return with_stamp_causes(finding, model, data, run, white, edits["edited"], "a watermark")
