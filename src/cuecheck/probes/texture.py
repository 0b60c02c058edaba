"""The `texture` probe."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cuecheck.core.errors import UnmetNeedError
from cuecheck.data.batch import OBJECT
from cuecheck.data.imageset import MASK, ImageSet
from cuecheck.evidence import paired
from cuecheck.evidence.effort import Described, Thorough, is_thorough
from cuecheck.evidence.masks import Masked, with_masks
from cuecheck.evidence.pictures import examples
from cuecheck.interventions.base import Intervention
from cuecheck.interventions.texture import Edges, ShufflePatches, ShufflePixels, Silhouette
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.measures import Ratio

_GRIDS = (2, 4, 8)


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
        described = Described.of(data, run, thorough)
        part = data if described.whole else data.select(described.rows)
        edits: dict[str, Intervention] = {f"shuffle_{n}": ShufflePatches(n) for n in _GRIDS}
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
            exhibits=examples(
                model, masked.data if masked else data, run, {"clean": None, **edits}
            ),
            details={"conditions": list(tested)},
        )
