"""The `lle` remedy."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.need import Need
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments import cues
from cuecheck.treatments.cues import Treatment
from cuecheck.treatments.ensemble import fit_ensemble


@register("lle", revision=2)
@dataclass(frozen=True)
class LastLayerEnsemble:
    """Fits a head for each kind of edit and one for none, and a router that mixes them."""

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    shifts: Annotated[
        tuple[str, ...],
        Field(description="Cues and regions to edit. Default: all but colour and texture."),
    ] = ()
    stop_gradient: Annotated[
        bool, Field(description="Keep the router's loss from the features.")
    ] = True
    other_class: Annotated[
        bool, Field(description="Borrow only from other classes, as the paper does.")
    ] = False
    joint: Annotated[
        bool, Field(description="Add a head for all swaps at once, which the paper lacks.")
    ] = True

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self._treatments(model, context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        return fit_ensemble(
            model,
            self._treatments(model, context),
            context,
            stop_gradient=self.stop_gradient,
            other_class=self.other_class,
            joint=self.joint,
        )

    def _treatments(self, model: Classifier, context: Context) -> list[Treatment]:
        for cue in self.shifts:
            cues.refuse_allowed(cue, context)
        names = dict.fromkeys(
            self.shifts or [cue for cue in cues.treatable(context) if cue != "colour"]
        )
        if not names:
            raise UnmetNeedError("--allow leaves it no cue to edit. Name one with lle.shifts.")
        treatments = [cues.treatment_for(cue, model, context) for cue in names]
        for treatment in treatments:
            cues.refuse_allowed(treatment.probe or treatment.cue, context)
        return treatments
