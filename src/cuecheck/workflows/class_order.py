"""The check that stops a run whose model has its outputs in another order than the classes."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtrc

from cuecheck.core.errors import InputError
from cuecheck.core.table import Table
from cuecheck.engine.run import Run
from cuecheck.probing import paired
from cuecheck.probing.binding import Bound

Codes = NDArray[np.int64]

_LEVEL = 0.001
_MOST_CELLS = 2000 * 2000
_SHOWN = 4
_FEWEST_IMAGES, _IMAGES_PER_CLASS = 128, 16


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
    """Each label's best output, and the share of each present class that each output takes."""
    classes, place, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    recall = np.zeros((len(classes), outputs))
    np.add.at(recall, (place, predictions), 1 / sizes[place])
    staying = 1e-6 * (classes[:, None] == among)  # settles ties
    order = np.arange(outputs)
    order[classes] = among[linear_sum_assignment(recall[:, among] + staying, maximize=True)[1]]
    return order, recall
