"""A few seconds that show what is about to be measured, and whether it looks right."""

import time
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from cuecheck.core.table import Table
from cuecheck.core.text import counted, duration
from cuecheck.data.splitting import balanced_sample
from cuecheck.engine.run import Run
from cuecheck.probing.binding import Bound
from cuecheck.probing.probe import Job
from cuecheck.results import answer
from cuecheck.results.record import Cost, Subject
from cuecheck.stats.measures import Share
from cuecheck.workflows.class_order import check_order

ACCURACY = Share(column="prediction", equals="label", worse="lower")
BALANCED_ACCURACY = Share(column="prediction", equals="label", balance="label", worse="lower")

_SAMPLE_PIXELS = 64 * 224 * 224
_CLASSES_SHOWN = 12
_BACKWARD_COST = 1.3  # of an input gradient, in forward passes, as measured on ResNets


def preflight(bound: Bound, jobs: Mapping[str, Job], run: Run) -> list[str]:
    """Tune the model, say what will happen, and return the warnings that it printed."""
    model, data, subject = bound.model, bound.data, bound.subject
    say = run.progress.say
    say(f"Model      {subject.model.source}, {counted(subject.model.outputs, 'output')}")
    for note in subject.model.notes:
        say(f"           {note}")
    say(f"Images     {len(data):,} in {counted(len(subject.classes), 'class')}, from {data.source}")
    for note in data.notes:
        say(f"           {note}")
    say(f"Classes    {_mapping(subject)}")
    say(f"Input      {model.spec.describe()}")

    height, width = model.spec.shape
    size = min(max(_SAMPLE_PIXELS // (height * width), 16), 512)
    rows = balanced_sample(data.table, np.arange(len(data)), size, run.seed_for("preflight"))
    sample = data.select(rows)
    began = time.perf_counter()
    images = run.images(sample, model.spec)
    decoding = (time.perf_counter() - began) / len(images)
    tuned = run.prepare(model, images[: run.batch_size(model.spec)][:64])
    say(f"Inference  {run.device}, {tuned.description}")

    predictions, paces = [], []
    for part in images.split(run.batch_size(model.spec)):
        began = time.perf_counter()
        predictions.append(run.logits(model, part).argmax(1).cpu())
        paces.append((time.perf_counter() - began) / len(part))
    table = sample.table.with_columns(prediction=torch.cat(predictions).numpy())
    accuracy = BALANCED_ACCURACY.estimate(table)
    say(
        f"Accuracy   {accuracy.value:.0%} ({accuracy.low:.0%} to {accuracy.high:.0%}) "
        f"on a sample of {counted(len(sample), 'image')}"
    )
    check_order(bound, table, run)
    say(f"Probes     {', '.join(jobs) or 'none'}")
    for name, job in jobs.items():
        for note in job.notes:
            say(f"           {name}: {note}")
    work = len(data) + sum(passes(job.workload) for job in jobs.values())
    seconds = work * float(np.median(paces)) + decoding * len(data) * (1 + len(jobs))
    say(f"Expected   about {duration(seconds / run.world.size)}, less whatever is cached")
    warnings = warnings_for(table, bound)
    for warning in warnings:
        run.progress.warn(warning)
    return warnings


def passes(cost: Cost) -> float:
    """In images sent forward."""
    return cost.forward_images + _BACKWARD_COST * cost.backward_images


def warnings_for(table: Table, bound: Bound, guessing: bool = False) -> list[str]:
    # Most models answer a cue conflict by its texture, so low accuracy there is no fault.
    return [] if bound.conflicting else accuracy_warnings(table, bound.model.outputs, guessing)


def accuracy_warnings(table: Table, outputs: int, guessing: bool = False) -> list[str]:
    """`table` holds each image's `label`, `prediction` and `unit`."""
    accuracy = BALANCED_ACCURACY.estimate(table).value or 0.0
    chance = answer.chance(table, outputs)
    reordered = _best_reordered_accuracy(table["label"], table["prediction"])
    misordered = (
        "The outputs seem to be in another order than the classes: "
        f"reordered, {reordered:.0%} would be right. "
        "List the model's classes in its own order with --classes."
    )
    if guessing or accuracy < chance + 0.1 * (1 - chance):
        causes = answer.GUESSING_CAUSES
        advice = f"{misordered} {causes}" if reordered > accuracy + 0.3 else causes
        how = "near or below"
        if accuracy >= chance + 0.1 * (1 - chance):
            how, advice = "which so few images cannot tell from", f"Add images. {advice}"
        return [
            f"Accuracy is {accuracy:.1%}, {how} chance ({chance:.1%}), so the findings "
            f"say little about the model. {advice}"
        ]
    return [f"Accuracy is {accuracy:.1%}. {misordered}"] if reordered > accuracy + 0.15 else []


def _best_reordered_accuracy(labels: NDArray[np.int64], predictions: NDArray[np.int64]) -> float:
    _, label, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if np.median(sizes) < 5 or len(sizes) > 2000:  # so few that any order can be fitted
        return 0.0
    prediction = np.unique(predictions, return_inverse=True)[1]
    recall = np.zeros((len(sizes), prediction.max() + 1))
    np.add.at(recall, (label, prediction), 1 / sizes[label])
    return float(recall[linear_sum_assignment(recall, maximize=True)].sum() / len(sizes))


def _mapping(subject: Subject) -> str:
    pairs = [
        f"{match.name} = {match.output}"
        + (f" ({match.model_name})" if match.model_name not in (None, match.name) else "")
        for match in subject.classes[:_CLASSES_SHOWN]
    ]
    if (more := len(subject.classes) - _CLASSES_SHOWN) > 0:
        pairs.append(f"and {more} more")
    text = f"by {subject.matched_by}: {', '.join(pairs)}"
    if subject.only_present_classes:
        return f"{text}. Predictions span only these."
    if len(subject.classes) < subject.model.outputs:
        return f"{text}. Predictions span all {subject.model.outputs:,} outputs."
    return text
