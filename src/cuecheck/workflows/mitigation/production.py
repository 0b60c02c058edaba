"""An early warning from unlabelled production images, and the list of those to label first."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.core.files import atomic, printable, read_text
from cuecheck.core.text import counted, escape_formula
from cuecheck.data.imageset import UNIT_NAME, ImageSet
from cuecheck.data.production import files_of
from cuecheck.data.splitting import Index, scramble
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import teachers
from cuecheck.probing import features
from cuecheck.probing.manifests import UNLISTABLE
from cuecheck.report.numbers import percent
from cuecheck.results.comparison import ORIGINAL
from cuecheck.results.production import Production
from cuecheck.stats.intervals import Estimate, Rate, linear_combination
from cuecheck.training.context import Context
from cuecheck.workflows import saved
from cuecheck.workflows.mitigation.plan import CONTROL
from cuecheck.workflows.mitigation.trainer import Trainer

_MOST_TESTED = 1000
_LEVEL = 0.95
_HEADINGS = ["path", "label", "model says", "teacher says", "unit"]

Chances = NDArray[Any]  # [N, outputs]


def check_production(trainer: Trainer) -> Production | None:
    """Sets the model against a teacher, and writes the ranked list. None with no such images."""
    context, run, out = trainer.context(CONTROL, 0), trainer.run, trainer.plan.out
    if (images := context.production_sample()) is None:
        return None
    name, model = _checked_model(trainer)
    test = trainer.splits.test.without_masks()
    test = test.select(np.sort(np.argsort(scramble(test.table["id"], 0))[:_MOST_TESTED]))
    record = Production(sentence="", model=name, images=len(images), test_images=0)
    with run.world.agreeing(), run.progress.within("Reading the production images"):
        own, theirs = _chances(model, images, context), None
        try:
            theirs, on_test = _second_opinion(model, context, [images, test])
        except UnmetNeedError as error:
            record.sentence = (
                f"No teacher checked the {counted(len(images), 'production image')}, so they are "
                f"ranked by how unsure the model is. {printable(str(error))}"
            )
        else:
            rates = (
                _disagreement(images, own, theirs),
                _disagreement(test, _chances(model, test, context), on_test),
            )
            _compare(record, *rates, len(test))
    rows = _rows(trainer.splits.labelled, context, own, theirs)
    reads = [data.source for data in trainer.splits.sets if data]
    record.to_label = run.world.lead(
        "listing", lambda: _write(out, rows, reads) if out and rows else None
    )
    if record.to_label:
        record.sentence += f" {record.to_label} lists those most worth labelling first."
    elif not rows:
        record.sentence += " They are not files that a CSV can name, so there is no list to label."
    run.progress.say(record.sentence)
    return record


def _checked_model(trainer: Trainer) -> tuple[str, Classifier]:
    """The model as given, or the control if that one has yet to learn the task."""
    if trainer.start.knows_task:
        return ORIGINAL, trainer.start.model
    try:
        with trainer.run.progress.within(f"Training {CONTROL}"):
            return CONTROL, trainer.trained(CONTROL, 0)
    except Exception as error:
        raise InputError(trainer.given_up(CONTROL, error)) from error


def _chances(model: Classifier, data: ImageSet, context: Context) -> Chances:
    with context.run.progress.task("Predicting", len(data)):
        return np.asarray(softmax(features.outputs(model, data, context.run), 1))


def _second_opinion(model: Classifier, context: Context, sets: Sequence[ImageSet]) -> list[Chances]:
    """Asks the first family whose teacher can run. Raises `UnmetNeedError` if none can."""
    reasons = []
    for teacher in teachers():
        try:
            return list(teacher(model, context, sets))
        except UnmetNeedError as error:
            reasons.append(str(error))
    raise UnmetNeedError(" ".join(reasons))


def _disagreement(data: ImageSet, own: Chances, theirs: Chances) -> tuple[Index, Index]:
    return own.argmax(1) != theirs.argmax(1), data.table.codes("unit")


def _compare(
    record: Production, there: tuple[Index, Index], here: tuple[Index, Index], tested: int
) -> None:
    """Fills in the rates. Each pair marks a set's disagreements, and numbers its units."""
    differs = np.concatenate([there[0], here[0]])
    units = np.concatenate([there[1], here[1] + len(there[1])])
    produced = np.arange(len(differs)) < len(there[0])
    rates = [Rate.of(differs, own.astype(float), units) for own in (produced, ~produced)]
    record.disagreement, record.test_disagreement, record.excess = (
        linear_combination(rates, factors, _LEVEL) for factors in ([1, 0], [0, 1], [1, -1])
    )
    record.test_images, record.warns = tested, (record.excess.low or 0) > 0
    record.sentence = (
        f"{'The model' if record.model == ORIGINAL else 'The control'} disagrees with a teacher "
        f"that goes by the object on {_ranged(record.disagreement)} of "
        f"{counted(record.images, 'production image')}, and on "
        f"{_ranged(record.test_disagreement)} of the test images. "
    ) + (
        "So expect it to do worse in production than the test images show."
        if record.warns
        else "That shows no rise, though both may be wrong together."
    )


def _ranged(estimate: Estimate) -> str:
    return f"{percent(estimate.value)} ({percent(estimate.low)} to {percent(estimate.high)})"


def ranking(own: Chances, theirs: Chances | None) -> Index:
    """Orders images for labelling: disagreements first, and one of each class in turn.

    Among those they keep their random order, since the least sure are often oddities that teach
    little. Without a teacher they are all there is to go by, so the less sure half comes first.
    """
    if theirs is None:
        second, best = np.sort(own, 1)[:, -2:].T
        guesses, places = own.argmax(1), best - second
        later = places > np.median(places)
    else:
        guesses, places = theirs.argmax(1), np.arange(len(own))
        later = guesses == own.argmax(1)
    groups = 2 * guesses + later
    order, turns = np.lexsort((places, groups)), np.empty(len(own), np.int64)
    turns[order] = np.arange(len(own)) - np.searchsorted(groups[order], groups[order])
    return np.lexsort((places, turns, later))


def _rows(
    labelled: ImageSet | None, context: Context, own: Chances, theirs: Chances | None
) -> list[list[str]]:
    """Lists the images that were read, by rank; any others; and those that have their labels.

    So the list can be handed back alone, and no earlier label is lost.
    """
    assert context.unlabelled is not None
    names, count = context.train.class_names, len(context.unlabelled)
    said = [
        [names[output] for output in ([] if chances is None else chances.argmax(1))] + [""] * count
        for chances in (own, theirs)
    ]
    listed = _listed(context.unlabelled, [""] * count, *said)
    rows = [listed[row] for row in (*ranking(own, theirs), *range(len(own), count))]
    if not (rows := [row for row in rows if row]):
        return []
    if labelled:
        given = [labelled.class_names[label] for label in labelled.table["label"]]
        rows += filter(None, _listed(labelled, given, *[[""] * len(given)] * 2))
    return rows


def _listed(data: ImageSet, *columns: Sequence[str]) -> list[list[str]]:
    """A row for each image, which is empty if no CSV can name its file."""
    units = data.table[UNIT_NAME].tolist() if UNIT_NAME in data.table else [""] * len(data)
    # After a tab, which our reader strips, a spreadsheet keeps 007 and 3-12 as they are.
    units = [f"\t{unit}" if re.search(r"\d", unit) else unit for unit in units]
    return [
        [file, *cells] if file and not UNLISTABLE.search(file) else []
        for file, *cells in zip(files_of(data), *columns, units, strict=False)
    ]


def _write(out: Path, rows: Sequence[Sequence[str]], reads: Sequence[str]) -> str:
    """Writes the list under the first name that holds no work of the user's, and returns that."""
    width = len(_HEADINGS) - (not any(row[-1] for row in rows))
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row[:width]) for row in [_HEADINGS, *rows])
    content = text.getvalue().encode("utf-8-sig", "backslashreplace")  # as Excel knows UTF-8 by
    inputs = {Path(source).resolve() for source in reads}
    files = (out / f"to_label{f'-{n}' if n > 1 else ''}.csv" for n in itertools.count(1))
    with saved.writing(out):
        for file in files:
            if file.is_file() and file.read_bytes() == content:
                break
            if not file.exists() or (file.resolve() not in inputs and _is_untouched(file)):
                with atomic(file) as opened:
                    opened.write(content)
                break
    return file.name


def untouched_lists(out: Path) -> list[Path]:
    """The lists in `out` that hold no work of the user's."""
    return [file for file in out.glob("to_label*.csv") if _is_untouched(file)]


def _is_untouched(file: Path) -> bool:
    """Whether a file is a list of ours in which no label has been filled in."""
    with suppress(InputError, ValueError, csv.Error):
        headings, *rows = csv.reader(io.StringIO(read_text(file)))
        ours = headings in (_HEADINGS, _HEADINGS[:-1])
        return ours and all(len(row) == len(headings) and not row[1] for row in rows)
    return False
