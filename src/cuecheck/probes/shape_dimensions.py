"""The `shape-dimensions` probe."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.core.table import Table
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.evidence import paired
from cuecheck.evidence.features import body_of
from cuecheck.evidence.flattery import same_generator
from cuecheck.evidence.pictures import examples
from cuecheck.learned.style.copies import Stylise, StylisedCopies
from cuecheck.learned.style.settings import OutsideStyles
from cuecheck.learned.style.styles import digests_of, styles_from
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats import dimensions
from cuecheck.stats.measures import Dimensions, Measure

_NAME = "shape-dimensions"
_PICTURED = 4


@register(_NAME, revision=1)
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
        some = data.select(paired.sampled(data, self.images, run, _NAME)).without_masks()
        if len(np.unique(some.table["label"])) < 2:
            raise UnmetNeedError(f"It needs two classes, and {data.source} has one.")
        styles = styles_from(self.styles, model.spec.shape, _NAME, digests_of([data]), run)
        if styles.count < self.textures:
            raise UnmetNeedError(
                f"{self.styles} holds fewer than {self.textures} styles. Add some, or lower "
                f"{_NAME}.textures."
            )
        transfer = self.transfer(_NAME, some, model.spec, run)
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

        def work(rows: Index, batch: Batch) -> Arrays:
            each = [run.logits(body, run.edited(batch, edit).images) for edit in edits.values()]
            return {"features": np.stack([features.cpu().numpy() for features in each], 1)}

        key = _NAME, run.identities(edits)
        with run.progress.task("Shape dimensions", len(data) * self.textures):
            features = run.map(body, data, work, key)["features"]
        columns = {name: data.table[name] for name in ("id", "unit", "label")}
        table = Table({**columns, **dimensions.covariances(features, data.table["label"])})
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
        named = zip(dimensions.FACTORS, (*counts, rest), strict=True)
        shown = dict(list(edits.items())[:_PICTURED])
        return Finding(
            cue="shape",
            table=table,
            measures=measures,
            rule=None,
            warnings=same_generator(model, self.method),
            exhibits=examples(model, data, run, {"clean": None, **shown}),
            details={
                "features": width,
                "images": len(data),
                "textures": self.textures,
                **{f"{factor}_dimensions": count for factor, count in named},
            },
        )
