"""Fitting a model and a data set to each other: the input size, and which class is which."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from cuecheck.core.errors import InputError
from cuecheck.data.imageset import ImageSet
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import match_classes
from cuecheck.results.record import ClassMatch, DataRecord, ModelRecord, Subject
from cuecheck.runtime.tuning import weights_fingerprint


@dataclass(frozen=True)
class Bound:
    """`data`'s labels are `model`'s output indices, and it has a name for every output."""

    model: Classifier
    data: ImageSet
    subject: Subject


def bind(model: Classifier, data: ImageSet, only_present_classes: bool) -> Bound:
    # A variant, so that what is settled here never sticks to the caller's classifier.
    model = model.variant(spec=model.spec)
    if model.spec.size is None:
        size = _common_size(model, data)
        model = model.variant(spec=dataclasses.replace(model.spec, size=size))
        model.notes += (f"No --size was given, so the images' own is used: {size[0]}x{size[1]}.",)
    matching = match_classes(data.class_names, model.vocabulary, model.outputs, data.source)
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
    outputs = np.array(matching.outputs)
    if only_present_classes:
        if len(outputs) < 2:
            raise InputError(f"{data.source} has one class. Leave --only-present-classes out.")
        model = model.variant(outputs=sorted(matching.outputs))
        outputs = outputs.argsort().argsort()
    names = _output_names(model, dict(zip(outputs.tolist(), data.class_names, strict=True)))
    table = data.table.with_columns(label=outputs[data.table["label"]])
    return Bound(model, data.with_table(table, names), subject)


def _common_size(model: Classifier, data: ImageSet) -> tuple[int, int]:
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
    )
