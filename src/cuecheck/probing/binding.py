"""Fitting a model and a data set to each other: the input size, and which class is which."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import bdtrc

from cuecheck.core.errors import InputError, listing
from cuecheck.data.groups import second_labels
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample, chunks
from cuecheck.engine.identity import weights_fingerprint
from cuecheck.models import imagenet
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import Matching, Vocabulary, as_number, check_class_count, match_classes
from cuecheck.results.record import ClassMatch, DataRecord, ModelRecord, Subject

_SAMPLE, _AT_ONCE = 96, 8
_LEVEL = 0.01  # of the sign test between two orders


@dataclass(frozen=True)
class Bound:
    """A model and data that fit: each label is an output index, and each output has a name."""

    model: Classifier
    data: ImageSet
    subject: Subject
    conflicting: bool  # whether the images have a second label, which may contradict the first


def bind(
    model: Classifier, data: ImageSet, only_present_classes: bool, inspected: bool = False
) -> Bound:
    """Settles the model's input size, and matches the data's classes to its outputs.

    Unless this run has already `inspected` the model, it is looked at anew, as it may have changed.
    """
    model = model.asked_about(data.class_order or data.class_names)
    model.require_head()
    # A variant, so that what is settled here never sticks to the caller's classifier.
    model = model.variant(spec=None if inspected else model.spec)
    if model.spec.size is None:
        size = common_size(model, data)
        model = model.variant(spec=dataclasses.replace(model.spec, size=size))
        model.notes += (f"No --size was given, so the images' own is used: {size[0]}x{size[1]}.",)
    check_class_count(model.outputs, model.source)
    second = second_labels(data)
    if second and second.sources and model.spec.crop != 1 and not model.crop_is_stated:
        model = model.variant(spec=model.spec.cropping(1.0, squash=True))
        model.notes += ("Images with two classes in their name are shown whole, as Geirhos did.",)
    model, matching = _matched(model, data, second is not None)
    model.vocabulary = matching.vocabulary
    counts = np.bincount(data.table["label"], minlength=len(data.class_names))
    classes = sorted(
        (
            ClassMatch(
                name=name,
                output=output,
                model_name=model.class_names[output] if model.class_names else None,
                images=int(count),
            )
            for name, output, count in zip(data.class_names, matching.outputs, counts, strict=True)
        ),
        key=lambda match: match.output,
    )
    subject = Subject(
        model=_model_record(model),
        data=DataRecord(
            source=data.source,
            fingerprint=data.fingerprint(),
            units=len(np.unique(data.table["unit"])),
            notes=list(data.notes),
        ),
        classes=classes,
        matched_by=matching.method,
        only_present_classes=only_present_classes,
    )
    if matching.method == "sorted name":  # lest 1,000 unnamed outputs pass for ImageNet's
        model.vocabulary = Vocabulary(tuple(match.name for match in classes))
    outputs = np.array(matching.outputs)
    if only_present_classes:
        if len(outputs) < 2:
            raise InputError(f"{data.source} has one class. Leave --only-present-classes out.")
        model = model.variant(outputs=sorted(matching.outputs))
        outputs = outputs.argsort().argsort()
    names = _output_names(model, dict(zip(outputs.tolist(), data.class_names, strict=True)))
    table = data.table.with_columns(label=outputs[data.table["label"]])
    return Bound(model, data.with_table(table, names), subject, second is not None)


def _matched(model: Classifier, data: ImageSet, conflicting: bool) -> tuple[Classifier, Matching]:
    """Matches classes to outputs, first merging outputs if a published benchmark asks for that."""
    labels, sixteen = data.class_names, imagenet.SIXTEEN.keys()
    if (set(labels) == sixteen or (conflicting and set(labels) <= sixteen)) and (
        coarse := imagenet.with_sixteen_categories(model)
    ):
        model = coarse
        model.notes += ("Its ImageNet outputs are averaged within Geirhos' 16 categories.",)
    elif (nine := imagenet.nine_categories(labels)) and (
        coarse := imagenet.with_nine_categories(model)
    ):
        coarse.notes += ("Its top ImageNet class is mapped to ImageNet-9's categories.",)
        return coarse, Matching(tuple(nine), "ImageNet-9 category", coarse.vocabulary)
    order = data.class_order
    unnamed = model.class_names in ((), tuple(str(output) for output in range(model.outputs)))
    if unnamed and len(order) == model.outputs and set(labels) <= set(order):
        return model, Matching(tuple(map(order.index, labels)), "the layout's order", None)
    matching = match_classes(labels, model.vocabulary, model.outputs, data.source)
    if matching.vocabulary is None and not conflicting:
        matching, notes = _order_by_answers(model, data, matching)
        model.notes += tuple(notes)
    return model, matching


def common_size(model: Classifier, data: ImageSet) -> tuple[int, int]:
    """The one size that all the images have. Raises `InputError` if they have several."""
    sizes = np.unique(np.stack([data.table["height"], data.table["width"]], 1), axis=0)
    if len(sizes) > 1:
        raise InputError(
            f"{model.source} does not state its input size, and the images in {data.source} "
            f"come in {len(sizes)} sizes. Give the size that it was trained at with --size."
        )
    return int(sizes[0, 0]), int(sizes[0, 1])


def _output_names(model: Classifier, in_data: dict[int, str]) -> list[str]:
    """The data's name for an output, else the model's; with its index if that is not unique."""
    known = model.class_names or [f"output {output}" for output in range(model.outputs)]
    names = [in_data.get(output, name) for output, name in enumerate(known)]
    uses = Counter(names)
    return [
        name if output in in_data or uses[name] == 1 else f"{name} ({output})"
        for output, name in enumerate(names)
    ]


def _model_record(model: Classifier) -> ModelRecord:
    logits = model.behaviour().double()
    waves = torch.arange(1, logits.shape[1] + 1).double().cos()
    return ModelRecord(
        source=model.source,
        fingerprint=weights_fingerprint(model),
        signature=[round(value, 5) for value in (logits @ waves / waves.norm()).tolist()],
        outputs=model.outputs,
        preprocessing=model.spec,
        notes=list(model.notes),
        training=model.remedied,
    )


def _order_by_answers(
    model: Classifier, data: ImageSet, usual: Matching
) -> tuple[Matching, list[str]]:
    """Picks the order of unnamed outputs that the model's answers bear out, with a note of it.

    If none plainly wins, `usual` stands, unless it is no likelier than another.
    """
    orders = {usual.outputs: usual}
    for other in _other_orders(data.class_names, model.outputs, usual):
        orders.setdefault(other.outputs, other)
    if len(orders) == 1 or model.untrained:
        return usual, []
    labels, tried = data.table["label"], list(orders.values())
    outputs = np.array(list(orders))
    disputed = np.flatnonzero((outputs != outputs[0]).any(0)[labels])
    rows = balanced_sample(data.table, disputed, _SAMPLE, 0)
    right = outputs[:, labels[rows]] == _predictions(model, data, rows)
    best = int(right.sum(1).argmax())
    shares = [f"{hits.mean():.0%} by {one.method}" for one, hits in zip(tried, right, strict=True)]
    found = f"of {len(rows)} images, {' and '.join(shares)} are right" if len(rows) else ""
    if all(_beats(right[best], hits) for n, hits in enumerate(right) if n != best):
        return tried[best], [f"Its outputs are taken by {tried[best].method}: {found}."]
    if usual.method == "sorted name" and any(one.method == "number order" for one in tried):
        raise InputError(
            f"The classes of {data.source} sort one way as text "
            f"({listing(sorted(data.class_names), 4)}) and another by number, and the answers of "
            f"{model.source} bear out neither ({found}). List the model's classes in output "
            "order in a file, one a line, and pass it with --classes."
        )
    return usual, []


def _other_orders(labels: Sequence[str], outputs: int, usual: Matching) -> list[Matching]:
    """The other orders in which a training script may have numbered these classes."""
    found, numbers = [], [as_number(label) for label in labels]
    if len(labels) == outputs:
        found += [_sorted(labels, str, "sorted name"), _sorted(labels, _by_number, "number order")]
        caseless = _sorted(labels, lambda name: _by_number(name.casefold()), "caseless name")
        # Two classes that trade places cannot be told from a model that is always wrong.
        if sum(a != b for a, b in zip(caseless.outputs, usual.outputs, strict=True)) > 2:
            found.append(caseless)
    elif usual.method == "index" and all(numbers) and len(labels) > 2:
        names = Vocabulary(tuple(str(output + 1) for output in range(outputs)))
        found.append(Matching(tuple(n - 1 for n in usual.outputs), "number from 1", names))
    return found


def _sorted(labels: Sequence[str], key: Callable[[str], Any], method: str) -> Matching:
    names = sorted(sorted(labels), key=key)
    place = {name: output for output, name in enumerate(names)}
    return Matching(tuple(place[label] for label in labels), method, Vocabulary(tuple(names)))


def _by_number(name: str) -> list[Any]:
    """`class2` comes before `class10`. A digit stands in for each number, to keep its place."""
    parts = re.findall(r"([0-9]{1,18})|(.)", name, re.DOTALL)
    return [("0", int(digits)) if digits else (letter, 0) for digits, letter in parts]


def _predictions(model: Classifier, data: ImageSet, rows: Index) -> Index:
    home, plain, found = model.fixed_input().device, data.without_masks(), []
    with torch.no_grad():
        for part in chunks(rows, _AT_ONCE):
            found += model(plain.load(part, model.spec).images.to(home)).argmax(1).tolist()
    return np.array(found, np.int64)


def _beats(one: Any, other: Any) -> bool:
    """Whether one order is right far more often than the other, by a sign test."""
    wins, losses = int((one & ~other).sum()), int((other & ~one).sum())
    return wins > 3 * losses and float(bdtrc(wins - 1, wins + losses, 0.5)) < _LEVEL
