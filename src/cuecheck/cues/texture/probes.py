"""The probes `texture`, `patches`, `cue-conflict` and `shape-dimensions`."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import InputError, UnmetNeedError, choices, listing
from cuecheck.core.files import Arrays, read_text
from cuecheck.core.hashing import derive_seed, fingerprint
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.cues.texture.edits import Edges, ShufflePatches, ShufflePixels, Silhouette
from cuecheck.cues.texture.styles import styles_from
from cuecheck.cues.texture.transfer import OutsideStyles, Stylise, StylisedCopies
from cuecheck.cues.texture.view import (
    CueConflictDetails,
    PatchesDetails,
    ShapeDimensionsDetails,
    TextureDetails,
)
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.groups import TEXTURE_LABEL, SecondLabels, second_labels
from cuecheck.data.imageset import MASK, FileImages, ImageSet
from cuecheck.data.loading import load_like
from cuecheck.data.splitting import Index
from cuecheck.edits.base import Edit, quick_uniform, seeds_from
from cuecheck.engine.engine import outcomes
from cuecheck.engine.run import Run
from cuecheck.models.builtin import STRIDE, BagNet
from cuecheck.models.classifier import Classifier
from cuecheck.models.imagenet import SIXTEEN, with_sixteen_categories
from cuecheck.plugins import register
from cuecheck.probing import paired
from cuecheck.probing.donors import checked, relabelled
from cuecheck.probing.effort import Sparing, Subsample, Thorough, is_thorough
from cuecheck.probing.features import body_of
from cuecheck.probing.masks import Masked, with_masks
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import EXAMPLES, Finding
from cuecheck.results.record import Cost
from cuecheck.stats.measures import Dimensions, Measure, Ratio, Share, covariances
from cuecheck.training.context import digests_of

_GRIDS = (2, 4, 8)

_CELLS = 28  # a heat map's step is the image's side over this: 1 pixel at 32, and 8 at 224

_STIMULI = f"files named like Geirhos' dog10-bird2.png, or a {TEXTURE_LABEL} column"

_DIMENSIONS = "shape-dimensions"
_PICTURED = 4


@register("texture", revision=2)
@dataclass(frozen=True)
class TextureProbe(Planned):
    """Shows the model texture without shape, and shape without texture.

    Cutting an image into patches and shuffling them keeps its texture but breaks its outlines.
    Drawings of edges and silhouettes keep the outlines but remove the texture. The control shuffles
    single pixels, which leaves only the colours.
    """

    thorough: Thorough = None
    sparing: Sparing = False

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        thorough = is_thorough(self.thorough, model)
        described = Subsample.of(data, run, thorough, self.sparing)
        part = data if described.whole else data.select(described.rows)
        edits: dict[str, Edit] = {f"shuffle_{n}": ShufflePatches(n) for n in _GRIDS}
        edits["control"] = ShufflePixels()
        edits["edges"] = Edges(sigma=max(2 * min(model.spec.shape) / 224, 0.7))
        masked, notes = None, ["Silhouettes need object masks: a manifest with a mask column."]
        outlined = part
        if "box" in data.table:  # a box has no outline
            outlined = part.select(part.table[MASK + OBJECT] != "")
        if OBJECT in data.mask_names and len(outlined):
            try:
                masked = with_masks(outlined, OBJECT, model.spec, run)
                notes = [f"Silhouettes: {note}" for note in masked.notes]
            except UnmetNeedError as error:
                notes = [f"No silhouettes: {error}"]
        return Job(
            replace(self, thorough=thorough, sparing=self.sparing and not thorough),
            Cost(forward_images=len(edits) * len(part) + (len(masked.data) if masked else 0)),
            partial(self._find, model, data, part, run, edits, masked),
            inputs={"masks": masked.data.fingerprint()} if masked else {},
            notes=[*notes, *described.notes("Measured")],
        )

    def _find(
        self,
        model: Classifier,
        data: ImageSet,
        part: ImageSet,
        run: Run,
        edits: paired.Edits,
        masked: Masked | None,
    ) -> Finding:
        table = paired.edited_table("Texture", model, data, run, edits, part)
        tested: dict[str, paired.Among] = dict.fromkeys(edits)
        if masked:
            outline = {"silhouette": Silhouette()}
            found = paired.edited_table("Silhouettes", model, data, run, outline, masked.data)
            answers = np.full(len(part), paired.NOT_RUN)
            answers[paired.rows_of(part, masked.data)] = found["silhouette"]
            table = table.with_columns(silhouette=answers, masked=answers != paired.NOT_RUN)
            tested["silhouette"], edits = {"masked": 1}, {**edits, **outline}
        measures, recalls = paired.scores(table, ["clean"]), paired.recalls(["clean"])
        for name, among in tested.items():
            before, after = (paired.accuracy(column, among) for column in ("clean", name))
            measures |= paired.scores(table, [name], among)
            measures[f"{name}_kept"] = Ratio(before=before, after=after)
            recalls |= paired.recalls([name], among)
        return Finding(
            cue="texture",
            table=table,
            measures=measures,
            rule=None,
            per_class=paired.per_present_class(table, recalls),
            exhibits=paired.examples(
                model, masked.data if masked else data, run, {"clean": None, **edits}
            ),
            details=TextureDetails(conditions=list(tested)).model_dump(),
        )


@register("patches", revision=1)
@dataclass(frozen=True)
class PatchesProbe(Planned):
    """Maps what each small patch of an image says about the class, for a BagNet model.

    A BagNet scores every patch and averages the scores, so the maps show exactly the evidence that
    it uses. Its accuracy from a single patch shows how far local texture gives the class away.
    """

    specialised: ClassVar[bool] = True

    images: Annotated[int, Field(ge=1, le=50, description="Images to draw heat maps of.")] = 6

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        if not isinstance(model.module, BagNet):
            raise UnmetNeedError(
                f"It needs a BagNet, such as builtin:bagnet17, and {model.source} is not one."
            )
        side, (height, width) = model.module.patch, model.spec.shape
        step = min(min(height, width) // _CELLS, STRIDE)
        each = ((height - side) // step + 1) * ((width - side) // step + 1)
        patches = len(data) + min(self.images, len(data)) * each
        below, beside = (height - side) % STRIDE, (width - side) % STRIDE
        unseen = (
            f"At {height}x{width}, no patch reaches the last {below} rows and {beside} columns. "
            f"Sides of {side} plus a multiple of {STRIDE} leave none out."
        )
        return Job(
            self,
            Cost(forward_images=patches * side**2 // (height * width)),
            partial(self._find, model, data, run, side, step, patches),
            notes=[unseen] if below or beside else [],
        )

    def _find(
        self, model: Classifier, data: ImageSet, run: Run, side: int, step: int, patches: int
    ) -> Finding:
        table = paired.clean_table(model, data, run)
        shown = data.select(paired.sampled(data, self.images, run, "patches"))
        with run.progress.task("Patches", patches):
            one = partial(_one_patch, model, run, side)
            single = run.map(model, data, one, ("one patch", run.seed))
            maps = run.map(model, shown, partial(_heat_maps, model, run, side, step), "heat maps")
        table = table.with_columns(**paired.columns({"patch": single}))
        measures = paired.scores(table, ("clean", "patch"))
        measures["patch_kept"] = Ratio(
            before=paired.accuracy("clean"), after=paired.accuracy("patch")
        )
        names = np.array(data.class_names)
        exhibit = {
            **maps,  # a heat map traces its image, so it is as private
            "labels": names[shown.table["label"]],
            "answers": names[maps["answers"]],
            "rivals": names[maps["rivals"]],
        }
        return Finding(
            cue="patches",
            table=table,
            measures=measures,
            rule=None,
            per_class=paired.per_present_class(table, paired.recalls(("clean", "patch"))),
            exhibits={EXAMPLES: exhibit},
            details=PatchesDetails(patch=side, step=step, stride=STRIDE).model_dump(),
        )


def _cut(images: Tensor, side: int, step: int) -> Tensor:
    """A view of the patches, [N, rows, columns, 3, side, side]."""
    return images.unfold(2, side, step).unfold(3, side, step).movedim(1, 3)


def _one_patch(model: Classifier, run: Run, side: int, _: Index, batch: Batch) -> Arrays:
    """Classifies each image from one random patch, of those that the model averages."""
    patches = _cut(batch.images, side, STRIDE)
    draws = quick_uniform(seeds_from(batch.ids.numpy(), run.seed_for("patch")), 2)
    down, across = (draws * torch.tensor(patches.shape[1:3])).long().T
    chosen = patches[torch.arange(len(patches)), down, across]
    return outcomes(run.logits(model, chosen), batch.labels)


def _heat_maps(model: Classifier, run: Run, side: int, step: int, _: Index, batch: Batch) -> Arrays:
    """Maps each patch's evidence for the label and its main rival, as [N, 2, rows, columns]."""
    whole = run.logits(model, batch.images)
    rivals = whole.scatter(1, batch.labels[:, None], -torch.inf).argmax(1)
    pairs, heat = torch.stack([batch.labels, rivals], 1), []
    for patches, pair in zip(_cut(batch.images, side, step), pairs, strict=True):
        logits = run.logits(model, patches.flatten(0, 1))
        evidence = logits - logits.mean(1, keepdim=True)  # what all classes share decides nothing
        heat.append(evidence[:, pair].T.unflatten(1, patches.shape[:2]))
    found = {"heat": torch.stack(heat), "answers": whole.argmax(1), "rivals": rivals}
    return {"images": paired.as_bytes(batch.images)} | {
        k: v.cpu().numpy() for k, v in found.items()
    }


@register("cue-conflict", revision=1)
@dataclass(frozen=True)
class CueConflictProbe(Planned):
    """Shows images with one class's shape and another's texture, and counts which wins.

    Among the answers that name either class, the share that name the shape's class is the shape
    bias. Images whose shape and texture agree are the control: they show whether the model can read
    such pictures at all.
    """

    images: Annotated[
        Path | None, Field(description="The stimuli, if they are not the audited images.")
    ] = None

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        stimuli, notes = data, list[str]()
        if self.images:
            stimuli, notes = checked(load_like(self.images, data, "test"), run)
        if (found := second_labels(stimuli)) is None:
            if self.images:
                raise InputError(f"{self.images} names no textures. It needs {_STIMULI}.")
            raise UnmetNeedError(
                f"It needs images whose shape and texture conflict: {_STIMULI}. "
                "Name them with --set cue-conflict.images=FOLDER."
            )
        if self.images:
            model, stimuli = _with_same_classes(model, data, stimuli, found)
        output = {name: index for index, name in enumerate(stimuli.class_names)}
        if unknown := sorted(set(found.labels) - {""} - output.keys()):
            raise UnmetNeedError(
                f"{stimuli.source} has textures that are not the model's classes: "
                f"{listing(unknown)}. {choices(unknown[0], output)}"
            )
        textures = np.array([output.get(name, -1) for name in found.labels])
        if not ((textures >= 0) & (textures != stimuli.table["label"])).any():
            raise UnmetNeedError(f"No image of {stimuli.source} has another class's texture.")
        if blank := int((textures < 0).sum()):
            notes.append(f"Left out {counted(blank, 'image')} with no {TEXTURE_LABEL}.")
        return Job(
            self,
            Cost(forward_images=len(stimuli) if self.images else 0),
            partial(_find_conflicts, model, stimuli, run, textures, found),
            inputs={"images": fingerprint(stimuli, textures)},
            notes=notes,
        )


def _with_same_classes(
    model: Classifier, data: ImageSet, stimuli: ImageSet, found: SecondLabels
) -> tuple[Classifier, ImageSet]:
    """Gives the model and the stimuli the same classes, by Geirhos' 16 categories if need be."""
    names, classes = data.class_names, set(stimuli.class_names)
    if classes <= SIXTEEN.keys() and (coarse := with_sixteen_categories(model)):
        model, names = coarse, coarse.class_names
    if unknown := sorted(classes - set(names)):
        raise InputError(
            f"{stimuli.source} has shapes that are not the model's classes: {listing(unknown)}. "
            "Geirhos' stimuli need an ImageNet model; for another, use images of its own classes."
        )
    if found.sources and not model.crop_is_stated:  # the protocol shows the whole stimulus
        model = model.variant(spec=model.spec.cropping(1.0, squash=True))
    outputs = np.array([names.index(name) for name in stimuli.class_names])
    return model, relabelled(stimuli, outputs, names)


def _find_conflicts(
    model: Classifier, stimuli: ImageSet, run: Run, textures: np.ndarray, found: SecondLabels
) -> Finding:
    with run.progress.task("Cue conflict", len(stimuli)):
        table = paired.clean_table(model, stimuli, run)
    answer, shape = table["clean"], table["label"]
    conflict = textures != shape
    table = table.with_columns(
        texture=textures,
        conflict=conflict,
        decided=conflict & ((answer == shape) | (answer == textures)),
    )
    if found.sources:  # stimuli made from one photograph are not independent
        table = table.with_columns(unit=[derive_seed(source) for source in found.sources])
    table = table.select(textures >= 0)
    shapes = int((table["decided"] & (table["clean"] == table["label"])).sum())
    warnings = same_generator_warnings(model, style_method_of(stimuli))
    share = partial(Share, column="clean", equals="label")
    return Finding(
        cue="shape",
        table=table,
        measures={
            "shape_bias": share(among={"decided": 1}, worse="lower"),
            "shape_rate": share(among={"conflict": 1}, worse="lower"),
            "texture_rate": share(equals="texture", among={"conflict": 1}),
            "control_accuracy": share(among={"conflict": 0}, worse="lower"),
        },
        rule=None,
        warnings=warnings,
        class_column="label",
        class_names=stimuli.class_names,
        exhibits=paired.examples(
            model, stimuli.select(conflict & (textures >= 0)), run, {"clean": None}, 6
        ),
        details=CueConflictDetails(
            conflicts=int(table["conflict"].sum()),
            shape_answers=shapes,
            texture_answers=int(table["decided"].sum()) - shapes,
            geirhos=bool(found.sources) and set(stimuli.class_names) == SIXTEEN.keys(),
            same_generator=bool(warnings),
        ).model_dump(),
    )


@register(_DIMENSIONS, revision=1)
@dataclass(frozen=True)
class ShapeDimensionsProbe(OutsideStyles, Planned):
    """Estimates how many of the model's last features respond to shape, and how many to texture.

    Each image is redrawn in several textures. A feature responds to shape if it stays the same when
    one image is given two textures. It responds to texture if it stays the same when images of two
    classes are given one texture.
    """

    quick: ClassVar[bool] = False

    images: Annotated[int, Field(ge=4, description="The most images to redraw.")] = 200
    textures: Annotated[int, Field(ge=2, le=100, description="Given to each image.")] = 5

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        body = body_of(model)
        some = data.select(paired.sampled(data, self.images, run, _DIMENSIONS)).without_masks()
        if len(np.unique(some.table["label"])) < 2:
            raise UnmetNeedError(f"It needs two classes, and {data.source} has one.")
        styles = styles_from(self.styles, model.spec.shape, _DIMENSIONS, digests_of([data]), run)
        if styles.count < self.textures:
            raise UnmetNeedError(
                f"{self.styles} holds fewer than {self.textures} styles. Add some, or lower "
                f"{_DIMENSIONS}.textures."
            )
        transfer = self.transfer(_DIMENSIONS, some, model.spec, run)
        copies = StylisedCopies(some, model.spec, transfer, styles, run, same_style=True)
        return Job(
            self,
            Cost(forward_images=len(some) * self.textures),
            partial(self._find, model, body, some, copies, run),
            inputs={"styles": styles.identity},
        )

    def _find(
        self, model: Classifier, body: Classifier, data: ImageSet, copies: StylisedCopies, run: Run
    ) -> Finding:
        edits = {f"style_{n + 1}": Stylise(copies, 1, n) for n in range(self.textures)}
        with run.progress.task("Shape dimensions", len(data) * self.textures):
            features = np.stack(list(run.features(body, data, edits).values()), 1)
        columns = {name: data.table[name] for name in ("id", "unit", "label")}
        table = Table({**columns, **covariances(features, data.table["label"])})
        measures: dict[str, Measure] = {
            "shape_score": Dimensions(factor="shape", worse="lower"),
            "texture_score": Dimensions(factor="texture"),
            "shape_share": Dimensions(factor="shape", share=True, worse="lower"),
            "texture_share": Dimensions(factor="texture", share=True),
            "residual_share": Dimensions(factor="residual", share=True),
        }
        width = features.shape[2]
        shares = [measures[f"{name}_share"].estimate(table).value for name in ("shape", "texture")]
        counts = [None if share is None else int(share * width) for share in shares]
        rest = None if None in counts else width - sum(filter(None, counts))
        shown = dict(list(edits.items())[:_PICTURED])
        return Finding(
            cue="shape",
            table=table,
            measures=measures,
            rule=None,
            warnings=same_generator_warnings(model, self.method),
            exhibits=paired.examples(model, data, run, {"clean": None, **shown}),
            details=ShapeDimensionsDetails(
                features=width,
                images=len(data),
                textures=self.textures,
                shape_dimensions=counts[0],
                texture_dimensions=counts[1],
                residual_dimensions=rest,
            ).model_dump(),
        )


def same_generator_warnings(model: Classifier, method: str | None) -> list[str]:
    """Warns if the model was trained on images stylised by `method`, or returns no warning."""
    if not (method and model.remedied and model.remedied.style_method == method):
        return []
    return [
        f"The model was trained on images stylised by {method}, as these are, which flatters it. "
        "Test with another method too."
    ]


def style_method_of(data: ImageSet) -> str | None:
    """Reads the style method from the record beside a manifest that `make` wrote, if any."""
    if isinstance(data, FileImages):
        with suppress(InputError, ValueError, KeyError, TypeError):
            return str(json.loads(read_text(data.root / "benchmark.json"))["settings"]["method"])
    return None
