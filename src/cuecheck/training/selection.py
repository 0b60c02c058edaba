"""Scoring a model in training on validation images, under the selection rule."""

import numpy as np
import torch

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


def validation_score(student: Student, feed: Feed, schedule: Schedule) -> float:
    """Balanced or worst-group accuracy."""
    every = np.arange(len(feed.data))
    student.eval()
    with torch.no_grad():
        parts = chunks(every, schedule.batch_size)
        answers = torch.cat([student(Step(feed, rows, 0).inputs()).argmax(1) for rows in parts])
    student.train()
    groups = _validation_groups(feed.data, schedule)
    accuracies = np.bincount(groups, (answers == feed.labels).cpu().numpy()) / np.bincount(groups)
    return float(accuracies.min() if schedule.select == "worst-group" else accuracies.mean())
