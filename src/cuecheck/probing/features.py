"""What goes into a model's last linear layer."""

from typing import Any

from numpy.typing import NDArray

from cuecheck.core.errors import UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.engine.run import Run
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


def outputs(model: Classifier, data: ImageSet, run: Run) -> NDArray[Any]:
    """[N, outputs], cached: a body's features, or a whole model's logits."""

    def work(rows: Index, batch: Batch) -> Arrays:
        return {"outputs": run.logits(model, batch.images).cpu().numpy()}

    return run.map(model, data, work, "outputs")["outputs"]
