"""The `overlay` probe."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.data.imageset import ImageSet
from cuecheck.evidence import paired
from cuecheck.evidence.pictures import examples
from cuecheck.evidence.stamps import with_causes
from cuecheck.interventions.overlay import NeutralPatch, Place, Stamp, fitted, own_area, read_stamp
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import Job, Planned, register
from cuecheck.results.finding import Finding
from cuecheck.results.record import Cost
from cuecheck.runtime.run import Run
from cuecheck.stats.rules import Rule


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
    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The excess pull above which a class relies.")
    ] = 0.2

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        if self.image is None:
            raise UnmetNeedError(
                "It needs a picture of the ruler, logo or ink to test: --set overlay.image=FILE."
            )
        if len(paired.present(data.table)) < 2:
            raise UnmetNeedError(
                f"{data.source} has one class, and a stamp is judged on the others. Add a class."
            )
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
                details={"stamp_size": list(rgba.shape[1:])},
            )
            return with_causes(finding, model, data, run, rgba, edits["edited"], "your stamp")

        return Job(self, Cost(forward_images=2 * len(data)), find)
