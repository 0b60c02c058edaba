"""What goes into a model's last linear layer."""

from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run, Views
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier


def body_of(model: Classifier) -> Classifier:
    """A classifier whose outputs are `model`'s last features. Raises `UnmetNeedError`."""
    whole = Classifier(model.module).variant(spec=model.spec)  # with no outputs pooled
    if (path := heads.find_head(whole)) is None:
        raise UnmetNeedError(
            f"It needs a model that ends in an nn.Linear, and {model.source} does not. "
            "Audit the PyTorch module itself, with such a layer as its head."
        )
    return heads.body_of(whole, path)


def features_of(model: Classifier, data: ImageSet, run: Run, views: Views) -> Arrays:
    """[N, width] under each view: `model`'s last features, or its logits if it has no head."""
    if not run.separates(model):
        with suppress(UnmetNeedError):
            model = body_of(model)
    return run.features(model, data, views)


def outputs(model: Classifier, data: ImageSet, run: Run) -> NDArray[Any]:
    """[N, outputs], cached: a body's features, or a whole model's logits."""
    if run.separates(model):
        return run.evaluate(model, data, {"clean": None}, keep_logits=True)["clean"]["logits"]
    return run.features(model, data, {"clean": None})["clean"]
