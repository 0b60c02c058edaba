"""Remedies that reach inside the network, and so cannot work on cached features."""

from typing import ClassVar

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.need import Need
from cuecheck.models.classifier import Classifier
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context


class WholeNetwork:
    """It refuses a head-only schedule: training more than the control would flatter it."""

    needs: ClassVar[frozenset[Need]] = frozenset()

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        if context.schedule.layers == "head":
            raise UnmetNeedError(
                "It trains the whole network, but the control would train only the head. Add "
                "--set train.layers=all, which holds for both."
            )
