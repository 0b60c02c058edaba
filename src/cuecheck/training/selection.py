"""Scoring a model in training on validation images, under the selection rule."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.hashing import fingerprint
from cuecheck.data.groups import attributes_of, groups_of
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, chunks
from cuecheck.training.feeds import Feed
from cuecheck.training.objective import Step, Student
from cuecheck.training.schedule import Schedule


def _validation_groups(val: ImageSet, schedule: Schedule) -> Index:
    if schedule.select == "worst-group":
        return groups_of(val, attributes_of(val))
    return val.table.codes("label").astype(np.int64)


def validation_key(val: ImageSet, schedule: Schedule) -> str:
    return fingerprint(val, _validation_groups(val, schedule))


def _of_each_image(
    student: Student, feed: Feed, batch_size: int, read: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    steps = [Step(feed, rows, 0) for rows in chunks(np.arange(len(feed.data)), batch_size)]
    team = feed.run.team
    own = steps[team.rank :: team.size]
    student.eval()
    with torch.no_grad():
        found = team.each(
            "validation", lambda: [read(student(s.inputs()), s.labels).cpu() for s in own]
        )
    student.train()
    return torch.cat([found[n % team.size][n // team.size] for n in range(len(steps))])


def validation_loss(student: Student, feed: Feed, schedule: Schedule) -> float:
    """Cross-entropy, with classes weighted as in training."""
    each = functools.partial(functional.cross_entropy, reduction="none")
    losses = _of_each_image(student, feed, schedule.batch_size, each).numpy()
    if not schedule.balance:
        return float(losses.mean())
    classes = feed.data.table.codes("label")
    return float((np.bincount(classes, losses) / np.bincount(classes)).mean())


def validation_score(student: Student, feed: Feed, schedule: Schedule) -> float:
    """Balanced or worst-group accuracy."""
    answers = _of_each_image(student, feed, schedule.batch_size, lambda logits, _: logits.argmax(1))
    groups = _validation_groups(feed.data, schedule)
    accuracies = np.bincount(groups, (answers == feed.labels.cpu()).numpy()) / np.bincount(groups)
    return float(accuracies.min() if schedule.select == "worst-group" else accuracies.mean())
