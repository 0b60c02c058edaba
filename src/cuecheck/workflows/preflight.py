"""The checks before the real work: what will be measured, and whether the class order is right."""

import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtrc

from cuecheck.core.errors import InputError
from cuecheck.core.table import Table
from cuecheck.core.text import counted, duration
from cuecheck.data.splitting import balanced_sample
from cuecheck.engine.run import Run
from cuecheck.probing import paired
from cuecheck.probing.binding import Bound
from cuecheck.probing.probe import Job
from cuecheck.results import answer
from cuecheck.results.record import Cost, Subject

_SAMPLE_PIXELS = 64 * 224 * 224
_CLASSES_SHOWN = 12
_BACKWARD_COST = 1.3  # of an input gradient, in forward passes, as measured on ResNets

Codes = NDArray[np.int64]

_LEVEL = 0.001
_MOST_CELLS = 2000 * 2000
_SHOWN = 4
_FEWEST_IMAGES, _IMAGES_PER_CLASS = 128, 16


def preflight(bound: Bound, jobs: Mapping[str, Job], run: Run, heat_map_passes: float) -> None:
    """Tunes the model and prints what the audit will do."""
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

    with run.meter() as cost:
        table = sample.table.with_columns(prediction=run.predict(model, sample)["prediction"])
    pace = cost.seconds * run.world.size / len(sample)  # of one process, as if nothing were cached
    accuracy = answer.BALANCED_ACCURACY.estimate(table)
    say(
        f"Accuracy   {accuracy.value:.0%} ({accuracy.low:.0%} to {accuracy.high:.0%}) "
        f"on a sample of {counted(len(sample), 'image')}"
    )
    check_order(bound, table, run)
    say(f"Probes     {', '.join(n for n, job in jobs.items() if not job.conditional) or 'none'}")
    for name, job in jobs.items():
        for note in job.notes:
            say(f"           {name}: {note}")

    def seconds(cost: Cost) -> float:
        return (passes(cost) * pace + decoding * len(data) + cost.seconds) / run.world.size

    plain = Cost(forward_images=len(data) + round(heat_map_passes))
    sure = [plain, *(job.workload for job in jobs.values() if not job.conditional)]
    say(f"Expected   about {duration(sum(map(seconds, sure)))}, less whatever is cached")
    for name in (name for name, job in jobs.items() if job.conditional):
        more = duration(seconds(jobs[name].workload))
        say(f"           and {more} more if {name} has a finding to follow up")
    for warning in warnings_for(table, bound):
        run.progress.warn(warning)


def passes(cost: Cost) -> float:
    """Converts a cost into a number of forward passes."""
    return cost.forward_images + _BACKWARD_COST * cost.backward_images


def warnings_for(table: Table, bound: Bound, guessing: bool = False) -> list[str]:
    """Warns of low accuracy. `table` holds each image's `label`, `prediction` and `unit`."""
    if bound.conflicting:  # most models answer a cue conflict by its texture, which is no fault
        return []
    accuracy = answer.BALANCED_ACCURACY.estimate(table).value or 0.0
    chance = answer.chance(table, bound.model.outputs)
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


def check_order_before_training(bound: Bound, run: Run) -> None:
    """Run `check_order` on a sample, since training needs no predictions for the other images."""
    size = max(_FEWEST_IMAGES, _IMAGES_PER_CLASS * len(bound.subject.classes))
    if _is_checked(bound):
        data = bound.data.select(paired.sampled(bound.data, size, run, "class order"))
        table = data.table.with_columns(prediction=run.predict(bound.model, data)["prediction"])
        check_order(replace(bound, data=data), table, run)


def _is_checked(bound: Bound) -> bool:
    model = bound.model
    return not (bound.conflicting or model.keep_order or model.untrained or model.remedied)


def check_order(bound: Bound, sample: Table, run: Run) -> None:
    """Raise if another order is plainly right. `sample` holds a few images' predictions."""
    model, data = bound.model, bound.data
    if not _is_checked(bound) or (sample["prediction"] == sample["label"]).all():
        return
    table = sample
    if sample.row_count < len(data):  # the audit needs these next, and finds them cached
        with run.progress.task("Checking the order of the classes", len(data)):
            table = data.table.with_columns(prediction=run.predict(model, data)["prediction"])
    if not (moves := plain_moves(table, model.outputs, bound.subject.matched_by == "index")):
        return
    answers = [f"'{data.class_names[label]}' is output {moves[label]}" for label in moves]
    more = f", and {len(moves) - _SHOWN} more have moved" if len(moves) > _SHOWN else ""
    moved = np.array([moves.get(label, label) for label in table["label"].tolist()])
    now, then = ((table["prediction"] == labels).mean() for labels in (table["label"], moved))
    raise InputError(
        f"The outputs of {model.source} are in another order than the classes of {data.source}: "
        f"{now:.0%} of the images are right, and reordered, {then:.0%} would be right. By its "
        f"answers, {', '.join(answers[:_SHOWN])}{more}. List the model's classes in output order "
        "with --classes. If the order is right, and these images were chosen to mislead the "
        "model, add --keep-order."
    )


def plain_moves(table: Table, outputs: int, numbered: bool = False) -> dict[int, int]:
    """The output that each misplaced class really has, if that is beyond doubt.

    Labels that are only `numbered` may also belong to outputs that no class has.
    """
    _, rows = np.unique(table.codes("unit") * outputs + table["label"], return_index=True)
    labels, predictions = table["label"][rows], table["prediction"][rows]
    classes = np.unique(labels)
    if len(classes) < 2 or len(classes) * outputs > _MOST_CELLS:
        return {}
    if numbered and len(classes) < outputs:
        moves = _proven(labels, predictions, np.arange(outputs), outputs)
        if 2 * len(moves) > len(classes):  # fewer may just be classes that it gets wrong
            return moves
    return _proven(labels, predictions, classes, outputs)


def _proven(labels: Codes, predictions: Codes, among: Codes, outputs: int) -> dict[int, int]:
    """Returns the moves of the best order among those outputs, if a sign test bears it out."""
    order, recall = _best_order(labels, predictions, among, outputs)
    classes = np.unique(labels)
    moved = np.flatnonzero(order[classes] != classes)
    if not len(moved):
        return {}
    now, then = (recall[moved, one[moved]].mean() for one in (classes, order[classes]))
    if then < max(0.5, 3 * now):
        return {}
    # Some order fits any guesses, so each half of the images tests the one that the other chose.
    halves = np.argsort(labels, kind="stable")
    wins = losses = 0
    for one, other in ((halves[::2], halves[1::2]), (halves[1::2], halves[::2])):
        chosen = _best_order(labels[one], predictions[one], among, outputs)[0][labels[other]]
        before, after = predictions[other] == labels[other], predictions[other] == chosen
        wins, losses = wins + int((after & ~before).sum()), losses + int((before & ~after).sum())
    if wins <= losses or bdtrc(wins - 1, wins + losses, 0.5) >= _LEVEL:
        return {}
    return {int(label): int(order[label]) for label in classes[moved]}


def _best_order(
    labels: Codes, predictions: Codes, among: Codes, outputs: int
) -> tuple[Codes, NDArray[np.float64]]:
    """Returns each label's best output, and the share of each class that each output takes."""
    classes, place, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    recall = np.zeros((len(classes), outputs))
    np.add.at(recall, (place, predictions), 1 / sizes[place])
    staying = 1e-6 * (classes[:, None] == among)  # settles ties
    order = np.arange(outputs)
    order[classes] = among[linear_sum_assignment(recall[:, among] + staying, maximize=True)[1]]
    return order, recall
