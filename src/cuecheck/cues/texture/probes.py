"""The probes that need only the user's images: `texture` and `patches`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.cues.texture.edits import Edges, ShufflePatches, ShufflePixels, Silhouette
from cuecheck.cues.texture.view import PatchesDetails, TextureDetails
from cuecheck.data.batch import OBJECT, Batch
from cuecheck.data.imageset import MASK, ImageSet
from cuecheck.data.splitting import Index
from cuecheck.edits.base import Edit, quick_uniform, seeds_from
from cuecheck.engine.engine import outcomes
from cuecheck.engine.run import Run
from cuecheck.models.builtin import STRIDE, BagNet
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import paired
from cuecheck.probing.effort import Subsample, Thorough, is_thorough
from cuecheck.probing.masks import Masked, with_masks
from cuecheck.probing.probe import Job, Planned
from cuecheck.results.finding import EXAMPLES, Finding
from cuecheck.results.record import Cost
from cuecheck.stats.measures import Ratio

_GRIDS = (2, 4, 8)

_CELLS = 28  # a heat map's step is the image's side over this: 1 pixel at 32, and 8 at 224


@register("texture", revision=1)
@dataclass(frozen=True)
class TextureProbe(Planned):
    """Shows the model texture without shape, and shape without texture.

    Cutting an image into patches and shuffling them keeps its texture but breaks its outlines.
    Drawings of edges and silhouettes keep the outlines but remove the texture. The control shuffles
    single pixels, which leaves only the colours.
    """

    thorough: Thorough = None

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        thorough = is_thorough(self.thorough, model)
        described = Subsample.of(data, run, thorough)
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
            replace(self, thorough=thorough),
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
        measures = paired.scores(table, ["clean"])
        for name, among in tested.items():
            before, after = (paired.accuracy(column, among) for column in ("clean", name))
            measures |= paired.scores(table, [name], among)
            measures[f"{name}_kept"] = Ratio(before=before, after=after)
        recalls = paired.recalls(["clean"])
        for name, among in tested.items():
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
    """Maps each patch's evidence for the label and its strongest rival, as [N, 2, rows, columns]."""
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
