"""New linear heads on fixed features, each tested on units that it never saw."""

import warnings

import numpy as np

from cuecheck.data.splitting import Index, scramble
from cuecheck.probes.replication.counting import Floats, balancing


def deal_folds(units: Index, groups: Index, count: int, seed: int) -> Index:
    """Each row's fold. Units are dealt in turn, group by group, so a small group is spread out."""
    names, first, unit_of = np.unique(units, return_index=True, return_inverse=True)
    order = np.lexsort((scramble(names, seed), groups[first]))
    return np.argsort(order)[unit_of] % count


def held_out_answers(features: Floats, targets: Index, groups: Index, folds: Index) -> Index:
    """By logistic regression on the other folds, with their groups weighted equally."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    answers = np.empty_like(targets)
    for fold in np.unique(folds):
        held, rest = folds == fold, folds != fold
        if len(seen := np.unique(targets[rest])) == 1:
            answers[held] = seen[0]
            continue
        with warnings.catch_warnings():  # a head that is nearly fitted still shows what one can do
            warnings.simplefilter("ignore", ConvergenceWarning)
            head = LogisticRegression(max_iter=300).fit(
                features[rest], targets[rest], sample_weight=balancing(groups[rest]) * rest.sum()
            )
        answers[held] = head.predict(features[held])
    return answers
