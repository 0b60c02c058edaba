"""Deep feature reweighting (Kirichenko et al., 2023)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.need import Need
from cuecheck.data.groups import attributes_of, equal_rows
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.training.objective import NewHead
from cuecheck.training.sampling import Sampling
from cuecheck.treatments.labelled import Labelled


@register("dfr", revision=1)
@dataclass(frozen=True)
class DeepFeatureReweighting(Labelled):
    """Keeps the control's features, and fits a new head on equal groups."""

    needs: ClassVar[frozenset[Need]] = frozenset({Need.FEATURES})

    images: Annotated[
        Literal["train", "val"],
        Field(description="Fit on these. With val, its validation figures flatter it."),
    ] = "train"
    learning_rate: Annotated[float, Field(gt=0, description="Of the new head.")] = 0.01

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        names = self.names(context)
        if self.images == "val":
            if context.val is None:
                raise UnmetNeedError("dfr.images=val needs validation images: --val DATA.")
            attributes_of(context.val, names)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        data = context.val if self.images == "val" and context.val is not None else context.train
        rows = equal_rows(data, *self.groups(context, data), context.record.seed)
        context.record.notes.append(f"Equal groups leave {len(rows):,} {self.images} images.")
        return context.fit(
            context.control(),
            NewHead(),
            train=data,
            sampling=Sampling(rows),
            layers="head",
            learning_rate=self.learning_rate,
        )
