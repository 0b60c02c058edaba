"""Running each slice's trial: the logits and features that it needs, and its saved outcomes."""

from typing import NamedTuple

import numpy as np

from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import balanced_sample
from cuecheck.evidence.features import outputs
from cuecheck.models.classifier import Classifier
from cuecheck.probes.slices import trials
from cuecheck.probes.slices.dividing import Divided
from cuecheck.probes.slices.mixture import Floats
from cuecheck.runtime.run import Run

PULLED = 500  # images of all classes


class Tested(NamedTuple):
    divided: Divided
    number: int
    outcomes: Table
    trial: trials.Trial


def examine(
    model: Classifier,
    body: Classifier,
    data: ImageSet,
    run: Run,
    table: Table,
    divided: list[Divided],
) -> tuple[list[Tested], float]:
    """The slices worth testing, and the level at which all their intervals hold together."""
    right = table["clean"] == table["label"]
    asked = [trials.worth_testing(d.slices[d.fitted], right[d.rows[d.fitted]]) for d in divided]
    level = 1 - 0.05 / (max(sum(map(len, asked)), 1) * trials.MEASURES)
    if not divided:
        return [], level
    seed = run.seed_for("slices", "pulled")
    rows = balanced_sample(table, np.flatnonzero(table["held_out"]), PULLED, seed)
    some = data.select(rows)
    pool = table.select(rows).with_columns(
        logits=outputs(model, some, run), features=outputs(body, some, run)
    )
    tested = []
    for one, numbers in zip(divided, asked, strict=True):
        held, others = table.select(one.rows[~one.fitted]), pool.select(pool["label"] != one.label)
        logits = outputs(model, data.select(one.rows[one.fitted]), run)
        for number in numbers:
            found = _outcomes(one, number, logits, held, others)
            tested.append(Tested(one, number, found, trials.tried(found, level)))
    return tested, level


def _outcomes(one: Divided, number: int, logits: Floats, held: Table, others: Table) -> Table:
    """`logits` are those of the class's fitted half."""
    inside = one.slices == number
    leads = trials.leads(logits, one.label, inside[one.fitted])
    strong = inside[one.fitted] == leads
    window = trials.windows(one.points, one.slices, one.fitted, number)
    return trials.outcomes(
        held.with_columns(part=inside[~one.fitted].astype(np.int64), window=window[~one.fitted]),
        others.with_columns(lacks=one.boundaries[number].inside(others["features"]) != leads),
        logits[strong].mean(0) - logits[~strong].mean(0),
    )


def saved(tested: list[Tested]) -> dict[str, Arrays]:
    parts = [
        each.outcomes.with_columns(trial=np.full(each.outcomes.row_count, place))
        for place, each in enumerate(tested)
    ]
    return {"trials": joined(parts)} if parts else {}
