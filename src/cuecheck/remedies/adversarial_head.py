"""Adversarial fine-tuning of the last layer (Nasery et al., 2022)."""

from dataclasses import dataclass

from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.runtime.run import Run
from cuecheck.training.context import Context
from cuecheck.treatments.robust_head import RobustHead


@register("adversarial-head", revision=1)
@dataclass(frozen=True)
class AdversarialHead(RobustHead):
    """Keeps the control's features, and fine-tunes its head on images that PGD has changed.

    The head leans away from fragile features. That cannot help if the shortcut is the sturdier cue.
    """

    def check(self, model: Classifier, context: Context, run: Run) -> None:
        self.check_attack(context)

    def apply(self, model: Classifier, context: Context, run: Run) -> Classifier:
        context.record.edits, context.record.unproven = ["attacks"], True
        context.record.probe_edits = ["attacks"] if self.norm == "linf" else []
        return self.fit_robust_head(context.control(), context)
