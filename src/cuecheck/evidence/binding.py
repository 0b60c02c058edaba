"""Fitting a model and a data set to each other: the input size, and which class is which."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from cuecheck.core.errors import InputError
from cuecheck.data.imageset import ImageSet
from cuecheck.data.stimuli import conflicts
from cuecheck.evidence import ordering
from cuecheck.models import imagenet
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import Matching, Vocabulary, check_class_count, match_classes
from cuecheck.results.record import ClassMatch, DataRecord, ModelRecord, Subject
from cuecheck.runtime.tuning import weights_fingerprint


@dataclass(frozen=True)
class Bound:
    """`data`'s labels are `model`'s output indices, and it has a name for every output."""

    model: Classifier
    data: ImageSet
    subject: Subject
    conflicting: bool  # whether the images set shape against texture


def bind(model: Classifier, data: ImageSet, only_present_classes: bool) -> Bound:
    model = model.asked_about(data.class_order or data.class_names)
    model.require_head()
    # A variant, so that what is settled here never sticks to the caller's classifier.
    model = model.variant(spec=model.spec)
    if model.spec.size is None:
        size = common_size(model, data)
        model = model.variant(spec=dataclasses.replace(model.spec, size=size))
        model.notes += (f"No --size was given, so the images' own is used: {size[0]}x{size[1]}.",)
    check_class_count(model.outputs, model.source)
    stimuli = conflicts(data)
    if stimuli and stimuli.shape_sources and model.spec.crop != 1 and not model.crop_is_stated:
        model = model.variant(spec=model.spec.cropping(1.0, squash=True))
        model.notes += ("Cue-conflict stimuli are shown whole, as their protocol asks.",)
    model, matching = _matched(model, data, stimuli is not None)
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
    return Bound(model, data.with_table(table, names), subject, stimuli is not None)


def _matched(model: Classifier, data: ImageSet, stimuli: bool) -> tuple[Classifier, Matching]:
    """The model, with coarser outputs where a published benchmark asks for them."""
    labels, sixteen = data.class_names, imagenet.SIXTEEN.keys()
    if (set(labels) == sixteen or (stimuli and set(labels) <= sixteen)) and (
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
    if matching.vocabulary is None and not stimuli:
        matching, notes = ordering.settled(model, data, matching)
        model.notes += tuple(notes)
    return model, matching


def common_size(model: Classifier, data: ImageSet) -> tuple[int, int]:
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
