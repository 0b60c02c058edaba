"""The brief, plain training from which a second stage learns what is easy."""

from cuecheck.models.classifier import Classifier
from cuecheck.training.context import Context
from cuecheck.training.objective import Objective


def fit_briefly(model: Classifier, context: Context, epochs: float) -> Classifier:
    steps = context.epoch_steps(epochs)
    return context.fit(model, Objective(), stage="first stage", steps=steps, select="last")
