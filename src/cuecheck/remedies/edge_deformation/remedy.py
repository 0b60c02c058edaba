"""SDbOA (He et al., 2023). docs/edge-deformation.md lists where this departs from it."""

import dataclasses
import tempfile
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.core.hashing import derive_seed
from cuecheck.core.need import Need
from cuecheck.learned.attacks import Epsilon
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.remedies.edge_deformation.objectives import Diet, Offline, Online
from cuecheck.remedies.edge_deformation.painter import Painter, own_batch, sample_rows
from cuecheck.remedies.edge_deformation.sketching import Deformation, Sketcher
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments.cues import refuse_allowed

_SMALLEST_CELL = 3  # pixels
_ATTACKS = "attacks"


@register("edge-deformation", revision=1)
@dataclass(frozen=True)
class EdgeDeformation:
    """Trains on images that a generator repaints from their bent edges and blurred colours."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    mode: Annotated[
        Literal["online", "offline"],
        Field(description="online draws anew at each step, and goes on training the generator."),
    ] = "online"
    copies: Annotated[
        int, Field(ge=1, le=1000, description="For offline: fixed deformations of each image.")
    ] = 4
    strength: Annotated[
        float,
        Field(ge=0, le=0.5, description="Lambda: how far the grid's corners move, in half sides."),
    ] = 0.05
    grid: Annotated[int, Field(ge=1, le=16, description="Cells along each side.")] = 4
    real: Annotated[
        float, Field(ge=0, lt=1, description="The share of each batch that stays as it is.")
    ] = 0.25
    edges: Annotated[
        Literal["both", "canny"], Field(description="both adds self-information to Robust Canny.")
    ] = "both"
    floor: Annotated[
        float, Field(ge=0, le=4, description="Robust Canny ignores gradients up to this.")
    ] = 0.3
    generator: Annotated[
        Literal["two-branch", "pix2pix", "none"],
        Field(description="pix2pix has no texture branch; none deforms the image itself."),
    ] = "two-branch"
    width: Annotated[
        int, Field(ge=2, le=256, description="Channels of the first layers. Full size is 64.")
    ] = 8
    generator_steps: Annotated[
        int | None, Field(ge=1, description="Of stage 1. Default: as many as the classifier's.")
    ] = None
    pixel_weight: Annotated[
        float,
        Field(
            ge=0,
            allow_inf_nan=False,
            description="Of the L1 loss that keeps the generator from inventing texture.",
        ),
    ] = 1000.0
    edge_weight: Annotated[
        float,
        Field(ge=0, allow_inf_nan=False, description="Of the edge loss, in online's stage 2."),
    ] = 10.0
    pgd_steps: Annotated[
        int, Field(ge=0, description="Above 0, adds adversarial training with so many steps.")
    ] = 0
    epsilon: Epsilon = 8 / 255

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        for cue in self._cues():
            refuse_allowed(cue, context)
        height, width = model.spec.shape
        if min(height, width) < _SMALLEST_CELL * self.grid:
            raise InputError(
                f"Images of {height}x{width} are too small to deform on a grid of {self.grid}. Use "
                f"a --size of {_SMALLEST_CELL * self.grid} or more, or lower edge-deformation.grid."
            )
        if self.pgd_steps and context.schedule.layers == "head":
            raise UnmetNeedError(
                "edge-deformation.pgd_steps attacks the whole network, but only the head would "
                "be trained. Add --set train.layers=all."
            )
        if self.generator != "none":
            sample = context.train.load(sample_rows(len(context.train)), model.spec).images
            if not self._sketcher()(sample).edges.any():
                raise InputError(
                    f"No edges were found in {len(sample)} images of {context.train.source}. If "
                    "they are faint, set edge-deformation.edges=both."
                )

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        record = context.record
        record.edits = sorted({*record.edits, *self._cues()})
        record.probe_edits += [_ATTACKS] * bool(self.pgd_steps)
        painter = None if self.generator == "none" else self._painter(model, context)
        diet = Diet(Deformation(self.strength, self.grid), self.real, self.pgd_steps, self.epsilon)
        if self.mode == "online":
            steps = context.schedule.steps
            return context.fit(model, Online(painter, diet, self.edge_weight, steps))
        with tempfile.TemporaryFile() as file:
            seed = derive_seed(record.seed, "deformations")
            return context.fit(model, Offline(painter, diet, self.copies, seed, file))

    def _cues(self) -> list[str]:
        return ["texture", *[_ATTACKS] * bool(self.pgd_steps)]

    def _sketcher(self) -> Sketcher:
        return Sketcher(self.floor, self.edges == "both")

    def _painter(self, model: Classifier, context: Context) -> Painter:
        """Stage 1. Its key leaves out the settings of stage 2, so that their variants share it."""
        sketcher, steps = self._sketcher(), self.generator_steps or context.schedule.steps
        design = self.width, self.generator == "two-branch", self.pixel_weight
        classes = int(context.train.table["label"].max()) + 1
        return context.fit_auxiliary(
            lambda: Painter(sketcher, *design, classes, steps),
            model.spec,
            stage="generator",
            steps=steps,
            batch_size=own_batch(context.schedule.batch_size),
            key=(dataclasses.asdict(sketcher), design),
        )
