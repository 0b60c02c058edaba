"""The model that every remedy starts from, and the schedule that they all follow."""

import dataclasses
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from cuecheck.core.errors import InputError, listing
from cuecheck.core.spec import is_small
from cuecheck.data.groups import attributes_of
from cuecheck.data.imageset import ImageSet
from cuecheck.data.joining import JoinedImages
from cuecheck.engine.run import Run
from cuecheck.models import heads
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import Vocabulary
from cuecheck.models.outputs import InferenceOnly, ScoresOnly
from cuecheck.plugins import Need
from cuecheck.probing import paired
from cuecheck.probing.binding import Bound, bind, common_size
from cuecheck.probing.donors import outputs_of, relabelled
from cuecheck.training.schedule import Schedule, TrainSettings
from cuecheck.workflows.mitigation.splits import Splits
from cuecheck.workflows.preflight import check_order_before_training

_EPOCHS, _FEWEST_STEPS = 10, 300
_SAMPLE = 64
_PRETRAINED = ("timm:", "torchvision:", "hf:", "clip:")
_NEW_HEAD_RATE = 1e-2
_LABELLED_WEIGHT = 10  # at most, and no more than makes them half of all images
_UNEQUAL = 3  # times as many images in one class as in another


@dataclass(frozen=True)
class Start:
    """What every remedy starts from. The sets' labels are the model's outputs."""

    model: Classifier
    train: ImageSet
    val: ImageSet | None
    schedule: Schedule
    offers: frozenset[Need]
    notes: list[str]
    knows_task: bool
    from_scratch: bool
    labelled: ImageSet | None = None  # from production; `train` ends with copies of these


def require_trainable(model: Classifier) -> None:
    if isinstance(model.module, InferenceOnly):
        raise InputError(
            f"{model.source} can be audited, but not trained. Give the PyTorch network itself, "
            "by its library's name with --weights, or as FILE.py:FUNCTION."
        )
    model.require_python("trained")


def start_from(model: Classifier, splits: Splits, settings: TrainSettings, run: Run) -> Start:
    """Fits the model's head to the classes if need be, and settles the default schedule."""
    if len(np.unique(splits.train.table["label"])) < 2:
        raise InputError(f"{splits.train.source} has one class. Training needs two.")
    model = model.asked_about(splits.train.class_order or splits.train.class_names)
    model = model.variant(spec=model.spec)  # inspected anew, and once, since it may have changed
    model.head_paths = {}
    stated, backbone = model.vocabulary, model.headless
    if backbone or model.untrained:  # any class names are for the head that it is about to get
        model.headless, model.vocabulary = False, None
    if model.spec.size is None:
        model = model.variant(
            spec=dataclasses.replace(model.spec, size=common_size(model, splits.train))
        )
    if Need.GRADIENTS not in model.offers or next(model.parameters(), None) is None:
        raise InputError(
            f"{model.source} has no weights that gradients reach, so it cannot be trained."
        )
    path = heads.find_head(model)
    if backbone and settings.head == "keep":
        raise InputError(f"{model.source} has no head to keep. Leave train.head out.")
    if backbone or (model.untrained and stated and len(stated.names) != max(model.outputs, 2)):
        why = "The model has none." if backbone else "Its outputs are not these classes."
        bound, notes = _with_new_head(model, path, splits.train, stated, why)
    else:
        if model.untrained:
            model.vocabulary = stated
        bound, notes = _with_classes(model, path, splits.train, settings)
    new_head = bool(notes)
    if new_head:
        path = heads.find_head(bound.model)
        _labelled_like(splits.test, bound)
    elif path and isinstance(model.module.get_submodule(path), heads.RoutedHeads):
        notes = ["Its routed heads are averaged into one to start from."]
    val = splits.val and _labelled_like(splits.val, bound)
    if settings.select != "last" and val is None:
        raise InputError(f"train.select={settings.select} needs validation images: --val DATA.")
    if settings.select == "worst-group" and val is not None:
        try:
            attributes_of(val)
        except InputError as error:
            raise InputError(
                f"train.select=worst-group cannot use {val.source}. {error}"
            ) from error

    run.try_on(bound.model, bound.data)
    if not new_head and _has_seen_data(bound.model) is not False:
        check_order_before_training(bound, run)
    untrained = _is_untrained(bound, new_head, run)
    small = is_small(model.spec.shape)
    layers = settings.layers or ("all" if untrained or small or not path else "head")
    if layers == "head" and not path:
        raise InputError(
            f"{model.source} does not end in an nn.Linear, so it has no head to fit. "
            "Set train.layers=all."
        )
    if layers == "head":
        afresh = new_head or splits.labelled  # new places move a head far
        rate = _NEW_HEAD_RATE if afresh else 1e-3
    else:
        rate = 5e-3 if untrained else 2e-3 if small else 1e-4
    sgd = settings.optimiser == "sgd"
    decay = settings.weight_decay
    schedule = Schedule(
        steps=_steps(settings, len(bound.data)),
        batch_size=settings.batch_size,
        learning_rate=settings.learning_rate or rate * (10 if sgd else 1),
        weight_decay=(1e-4 if sgd else 1e-2) if decay is None else decay,
        optimiser=settings.optimiser,
        shape=settings.schedule,
        layers=layers,
        select=settings.select,
        copies=settings.copies,
        balance="classes" if _balances_classes(settings, bound.data) else None,
        norms=settings.norms,
    )
    offers = bound.model.offers | ({Need.FEATURES} if path else set())
    knows_task = not (untrained or new_head)
    train, labelled = bound.data, splits.labelled and _labelled_like(splits.labelled, bound)
    if labelled:
        train = JoinedImages(train, _repeated(labelled, len(train)))
    return Start(bound.model, train, val, schedule, offers, notes, knows_task, untrained, labelled)


def _repeated(labelled: ImageSet, others: int) -> ImageSet:
    """Repeats the few labelled production images, so that every remedy draws them more often."""
    times = min(max(others // len(labelled), 1), _LABELLED_WEIGHT)
    return labelled.select(np.tile(np.arange(len(labelled)), times))


def fresh_rate(settings: TrainSettings) -> float:
    """The rate at which a head is fitted afresh."""
    return settings.learning_rate or _NEW_HEAD_RATE * (10 if settings.optimiser == "sgd" else 1)


def _balances_classes(settings: TrainSettings, train: ImageSet) -> bool:
    """Drawn image by image, a rare class may never be learned, though results weigh it equally."""
    if settings.balance:
        return settings.balance == "classes"
    counts = np.unique(train.table["label"], return_counts=True)[1]
    return bool(counts.max() >= _UNEQUAL * counts.min())


def _with_classes(
    model: Classifier, path: str | None, train: ImageSet, settings: TrainSettings
) -> tuple[Bound, list[str]]:
    """Binds the model to the data, with a new head and a note if their classes differ."""
    why = "train.head asks for one."
    if settings.head != "new":
        try:
            bound = bind(model, train, False, inspected=True)
        except InputError as error:
            if settings.head == "keep" or (model.class_names and not path):
                raise
            why = str(error).split(". ")[0] + "."
        else:
            # An untrained network's spare outputs are only its constructor's default.
            spare = model.untrained and model.outputs > len(train.class_names)
            if bound.model.outputs == model.outputs and not (spare and path and not settings.head):
                return bound, []
            why = "The model's outputs are not these classes."
    return _with_new_head(model, path, train, None, why)


def _with_new_head(
    model: Classifier, path: str | None, train: ImageSet, stated: Vocabulary | None, why: str
) -> tuple[Bound, list[str]]:
    """Puts a new head in place of the layer at `path`, or else on top of the outputs."""
    names = stated.names if stated else train.class_order or train.class_names
    old = heads.linear_form(model.module.get_submodule(path)) if path else None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inputs, bias = (old.in_features, old.bias is not None) if old else (model.outputs, True)
        head = nn.Linear(inputs, len(names), bias).to(next((old or model).parameters()))
    fitted = heads.with_head(model, path, head, names) if path else None
    # A closing sigmoid would saturate on logits that were trained for a softmax.
    if (
        fitted is None
        or model.squashing not in (None, "softmax")
        or heads.find_head(fitted) is None
    ):
        body = (
            heads.Body(model.module, path) if path else ScoresOnly(model.module, model.logits_index)
        )
        fitted = model.variant(
            module=nn.Sequential(OrderedDict(body=body, head=head)), spec=model.spec
        )
        fitted.recipe = None
    fitted.vocabulary = stated or Vocabulary(tuple(names))
    where = "" if path else f", on top of the model's {inputs:,} outputs"
    note = f"A new head is fitted for {listing(names)}{where}. {why}"
    return bind(fitted, train, False, inspected=True), [note]


def _labelled_like(other: ImageSet, bound: Bound) -> ImageSet:
    try:
        outputs = outputs_of(other, bound.model, bound.data, {})
    except InputError as error:
        unknown = sorted(set(other.class_names) - set(bound.data.class_names))
        raise InputError(
            f"{other.source} has classes that {bound.data.source} does not: {listing(unknown)}. "
            "Name the classes alike in both."
        ) from error
    return relabelled(other, outputs, bound.data.class_names)


def _has_seen_data(model: Classifier) -> bool | None:
    """Tells by the model's source or its batch norms' statistics. None if neither tells."""
    means = [b for name, b in model.module.named_buffers() if name.endswith("running_mean")]
    return False if model.untrained else any(mean.any() for mean in means) if means else None


def _is_untrained(bound: Bound, new_head: bool, run: Run) -> bool:
    """Tells by its source, by batch norms that have seen nothing, or by accuracy near chance."""
    model = bound.model
    if (trained := _has_seen_data(model)) is not None:
        return not trained
    # Too low a rate wastes a run, but too high a one wrecks a backbone.
    if new_head or (model.recipe and model.recipe[0].startswith(_PRETRAINED)):
        return False
    sample = bound.data.select(paired.sampled(bound.data, _SAMPLE, run, "start"))
    answers, labels = run.predict(model, sample)["prediction"], sample.table["label"]
    chance = max((answers[:, None] == labels).mean(), 1 / model.outputs)
    # Among many outputs, a weak model is still right several times as often as by chance.
    return bool((answers == labels).mean() < chance + min(0.25 * (1 - chance), 2 * chance + 0.05))


def _steps(settings: TrainSettings, images: int) -> int:
    if settings.steps and settings.epochs:
        raise InputError("train.steps and train.epochs both set the budget. Give one.")
    an_epoch = max(images // settings.batch_size, 1)
    if settings.epochs:
        return max(round(settings.epochs * an_epoch), 1)
    return settings.steps or max(_EPOCHS * an_epoch, _FEWEST_STEPS)
