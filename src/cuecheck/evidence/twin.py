"""A second model that a probe sets beside the audited one."""

from pathlib import Path

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import printable
from cuecheck.data.imageset import ImageSet
from cuecheck.models.classifier import Classifier
from cuecheck.models.loading import load_model


def load_twin(
    name: str, weights: Path | None, model: Classifier, data: ImageSet, setting: str
) -> Classifier:
    """The MODEL `name`, or else `model`'s network, with its outputs in `model`'s order.

    It takes `model`'s preprocessing if it is the same network or carries none.
    """
    own, arguments = model.recipe or ("", {})
    if not (name or own):
        raise InputError(
            f"{model.source} has no name to build it again by. Give a MODEL in {setting}."
        )
    alike = weights is not None and name in ("", own, model.source) and bool(own)
    try:
        twin = load_model(
            own if alike else name, weights=weights, arguments=arguments if alike else None
        )
    except InputError as error:
        message = str(error).replace("--weights", f"{setting}_weights")
        raise InputError(f"{setting} cannot be used. {message}") from error
    if twin.untrained:
        raise InputError(f"{setting} is untrained. Add --set {setting}_weights=FILE.")
    if weights:
        twin.source += f" with {printable(weights)}"
    if alike or twin.spec.size is None:
        twin = twin.variant(spec=model.spec)
    return twin.variant(outputs=_order(twin, model, data, setting))


def _order(twin: Classifier, model: Classifier, data: ImageSet, setting: str) -> list[int]:
    whole, theirs = model.unrestricted(), twin.class_names
    if twin.outputs == whole.outputs and theirs in ((), whole.class_names):
        return list(model.module_outputs)
    for names in (model.class_names, data.class_names):
        if names and set(names) <= set(theirs):
            return [theirs.index(name) for name in names]
    has = f"the classes {listing(theirs, 4)}" if theirs else f"{twin.outputs} outputs"
    raise InputError(
        f"{setting} has {has}, and the audited model {model.outputs}: "
        f"{listing(data.class_names, 4)}. Name a model that was trained for the same classes."
    )
