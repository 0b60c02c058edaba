"""Which row to recommend. Only validation audits come here, so the test figures stay unbiased."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean

from cuecheck.core.errors import listing
from cuecheck.core.table import Table
from cuecheck.core.text import counted
from cuecheck.plugins import view_of
from cuecheck.report.comparison.matrix import Audits, Matrix, group_probe, identical, matrix_of
from cuecheck.report.comparison.retests import original_of, retested, retests_in, table_of
from cuecheck.report.numbers import percent
from cuecheck.results.answer import (
    BALANCED_ACCURACY,
    class_images,
    class_names,
    clean_table,
    rare_classes,
)
from cuecheck.results.comparison import ORIGINAL, RetestCell, RetestedCue, Row
from cuecheck.results.record import AuditRecord, Retest
from cuecheck.stats.changes import MARGIN, SAME, Reading, changes, read
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.measures import Measure
from cuecheck.stats.retests import EQUALISED_ACCURACY

FEW = 100  # validation images, below which chance alone often costs a row 5 points

_RECALL_LOST = 2 * SAME  # of one class in two, which is SAME of balanced accuracy
_LEAST_SKILL = 0.1  # of the way from chance to perfection
_WORDS = {
    "worst_group_accuracy": "worst-group accuracy",
    "mean_group_accuracy": "mean group accuracy",
    "balanced_accuracy": "balanced accuracy",
}


@dataclass(frozen=True)
class _Yardstick:
    """One way to read a model's accuracy on the validation images."""

    words: str
    outcomes: Callable[[AuditRecord], tuple[Measure, Table] | None]


def recommend(audits: Mapping[str, Audits], baseline: str) -> tuple[str | None, str]:
    """Picks a row that helps and does no harm, or else an original that needs no help."""
    if baseline not in audits or (len(audits) < 2 and not original_of(audits)):
        return None, (
            "Choosing needs audits of validation images, for the baseline and another model. A "
            "model that was chosen on the test images would look better on them than it is."
        )
    choice = _Choice(audits, baseline, matrix_of(audits, baseline), original_of(audits))
    where = f"On {counted(choice.first.images.used, 'validation image')}"
    helping = [name for name in audits if choice.helps(name)]
    faults = {name: fault for name in helping if (fault := choice.fault(name))}
    if sound := [name for name in helping if name not in faults]:
        best = max(sound, key=choice.merit)
        return best, f"{where}, {choice.case_for(best, len(sound))}"
    if faults:
        told = "; ".join(f"{name} {fault}" for name, fault in list(faults.items())[:3])
        rest = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        why = f"no model helps without doing harm: {told}{rest}."
    else:
        why = "no model is shown to lean less on any cue."
    if choice.original and choice.original_is_sound:
        return choice.original, f"{where}, {choice.original} shows no shortcut, and {why}"
    more = " More images or seeds may settle the inconclusive changes."
    return None, f"{where}, {why}{more if choice.unsettled and not faults else ''}"


@dataclass(frozen=True)
class _Choice:
    """What the validation audits show of each row."""

    audits: Mapping[str, Audits]
    baseline: str
    matrix: Matrix
    original: str | None  # the row in which the retested cues were found, if it is here

    @property
    def first(self) -> AuditRecord:
        return self.audits[self.baseline][0]

    @property
    def _reference(self) -> str:
        return self.original or self.baseline

    @cached_property
    def _cues(self) -> dict[str, RetestedCue]:
        return retested(self.audits, self._reference)

    @cached_property
    def _retests(self) -> list[Retest]:
        own = retests_in(self.audits[self._reference][0])
        return [one for one in own if one.key in self._cues]

    @cached_property
    def _grouped(self) -> bool:
        return all(row.mean_group_accuracy.value is not None for row in self.matrix.rows.values())

    def _cells(self, name: str) -> dict[str, RetestCell]:
        return {key: cue.rows[name] for key, cue in self._cues.items() if name in cue.rows}

    def _retested_as(self, name: str, verdict: str) -> list[str]:
        return [key for key, cell in self._cells(name).items() if cell.verdict == verdict]

    def helps(self, name: str) -> bool:
        if identical(self.audits[name], self.audits[self._reference]):
            return False
        return bool(self._retested_as(name, "reduced") or self.matrix.rows[name].having("reduced"))

    @property
    def unsettled(self) -> bool:
        return any(
            self.matrix.rows[name].having("inconclusive") or self._retested_as(name, "inconclusive")
            for name in self.audits
            if not identical(self.audits[name], self.audits[self._reference])
        )

    @property
    def original_is_sound(self) -> bool:
        """Whether neither its audit nor a remedy's search found that it takes a shortcut."""
        seeds = self.audits[self._reference]
        found = [one for audit in seeds for one in audit.shortcuts if one.verdict == "relies"]
        searched = [cue for cue in self._cues.values() if cue.verdict == "relies"]
        failed = self.matrix.rows[self._reference].failed_probes
        return not (found or searched or failed or self._guesses(self._reference))

    def _guesses(self, name: str) -> bool:
        """Whether it is about at chance, as the images are and with every cue equalised.

        On few images that must be sure. The test audit checks it again before anything is shipped.
        """
        row, outputs = self.matrix.rows[name], self.first.subject.model.outputs
        chance = 1 / (classes if (classes := len(class_images(self.first))) > 1 else outputs)
        equalised = (cell.accuracy for cell in self._cells(name).values())
        few = self.first.images.used < FEW
        best = max((e.high if few else e.value) or 0 for e in (row.balanced_accuracy, *equalised))
        return best <= chance + _LEAST_SKILL * (1 - chance)

    def fault(self, name: str) -> str | None:
        """Says why a row that helps cannot be recommended, or returns None if it can."""
        row, training = self.matrix.rows[name], self.audits[name][0].subject.model.training
        if training and training.unproven:
            return "did not beat its control in Cuecheck's own trials"
        if grown := self._titles(row.having("amplified")):
            return f"amplifies {_joined(grown)}"
        if grown := self._retested_as(name, "amplified"):
            return f"is swayed more than {self._reference} when {self._cues[grown[0]].change}"
        if row.failed_probes:
            return f"was not measured by {listing(row.failed_probes)}"
        if self._guesses(name):
            return "does no better than guessing"
        harms = (self._harm(name, rival) for rival in self._rivals(name))
        return next(filter(None, harms), None)

    def _rivals(self, name: str) -> list[str]:
        """The rows whose accuracy on these images is a fair bar for that row's.

        The original was probably trained on images that were set aside from the training set. The
        control starts from it, and so remembers them too, where a head fitted afresh does not.
        """
        first = self.audits[self._reference][0]
        training, rivals = self.audits[name][0].subject.model.training, [self.baseline]
        if first.mitigation and not first.mitigation.set_aside:
            rivals.append(self._reference)
        elif first.mitigation and self._reference == ORIGINAL and training and training.afresh:
            rivals = []
        return [rival for rival in dict.fromkeys(rivals) if rival != name]

    @cached_property
    def _yardsticks(self) -> list[_Yardstick]:
        """A model that gives up a shortcut loses accuracy on the images where the shortcut works.

        So accuracy is read with the groups weighted equally, or with a cue equalised.
        """
        unseen = [one for one in self._retests if not one.with_training_images]
        words = "balanced accuracy with the cue equalised"
        found = [_Yardstick(words, partial(_equalised, one)) for one in unseen or self._retests]
        if self._grouped:
            return [_Yardstick(_WORDS["mean_group_accuracy"], _by_group), *found]
        return found or [_Yardstick(_WORDS["balanced_accuracy"], partial(_erased, self.first))]

    def _harm(self, name: str, rival: str) -> str | None:
        """Describes a loss that every yardstick shows, since each leaves the other cues in."""
        sides, few = (self.audits[name], self.audits[rival]), self.first.images.used < FEW
        found = [
            _loss(sides, one, few) or _loss_in_rare_classes(sides, one, few)
            for one in self._yardsticks
        ]
        against = "" if rival == self.baseline else f" against {rival}"
        return f"{found[0]}{against}" if all(found) else None

    @cached_property
    def _accuracy(self) -> str:
        """The field of a row to rank by."""
        # The worst of groups with a handful of images each is mostly luck.
        probe = group_probe(self.first)
        thin = probe and view_of(probe).has_thin_groups(self.first.results[probe])
        if not self._grouped:
            return "balanced_accuracy"
        return "mean_group_accuracy" if thin else "worst_group_accuracy"

    def _score(self, name: str) -> float:
        if (cells := self._cells(name).values()) and not self._grouped:
            return fmean(cell.accuracy.value or 0.0 for cell in cells)
        return float(getattr(self.matrix.rows[name], self._accuracy).value or 0.0)

    def merit(self, name: str) -> float:
        shifts = [abs(cell.shift.value or 0.0) for cell in self._cells(name).values()]
        return self._score(name) - _remaining(self.matrix.rows[name]) - fmean(shifts or [0.0])

    def _titles(self, keys: Sequence[str]) -> list[str]:
        return [self.matrix.columns[key].title for key in keys]

    def case_for(self, best: str, sound: int) -> str:
        """Says why the row was chosen, out of `sound` that help without doing harm."""
        rival, accuracy, notes = self.baseline, _WORDS[self._accuracy], []
        if fallen := self._retested_as(best, "reduced"):
            rival, cue = self._reference, self._cues[fallen[0]]
            more = "the cue" if len(fallen) == 1 else f"{len(fallen)} cues"
            before, after = (percent(max(cue.rows[n].shift.value or 0, 0)) for n in (rival, best))
            gain = f"leans less on {more} than {rival} does"
            notes.append(
                f"The {'cue' if len(fallen) == 1 else 'first'} moves its score {after} of the way "
                f"from one class to another, against {before}."
            )
            if any(one.with_training_images for one in self._retests if one.key in fallen):
                notes.append(
                    "The validation images were too few to show the cue, so that was measured on "
                    "all the images that were searched, which include training images."
                )
        else:
            gain = f"reduces {_joined(self._titles(self.matrix.rows[best].having('reduced')))}"
        notes.append(
            f"Of the {sound} models that help without doing harm, it has the best {accuracy} once "
            "the gaps that remain are taken off."
            if sound > 1
            else "No other model helps without doing harm."
        )
        if self._cues and not self._grouped:
            accuracy += " with the cue equalised"
        elif not self._grouped and (erased := _without_cue(self.first, self.first)):
            notes.append(erased[1])
        told = f"{best} {gain}, and is not shown to make any other gap worse."
        if fair := self._rivals(best):
            rival = rival if rival in fair else fair[0]
            notes.insert(
                0,
                f"It has a {accuracy} of {self._score(best):.1%} against {rival}'s "
                f"{self._score(rival):.1%}.",
            )
        else:
            notes.append(
                "The original was probably trained on these images, so only the test images can "
                "show what the fix costs in accuracy."
            )
        return " ".join([told, *notes])


def _equalised(cue: Retest, audit: AuditRecord) -> tuple[Measure, Table] | None:
    table = table_of(audit, cue)
    return None if table is None else (EQUALISED_ACCURACY, table)


def _by_group(audit: AuditRecord) -> tuple[Measure, Table]:
    result = audit.results[group_probe(audit) or ""]
    return result.measures["mean_group_accuracy"], Table(audit.arrays[result.table or ""])


def _erased(baseline: AuditRecord, audit: AuditRecord) -> tuple[Measure, Table]:
    erased = _without_cue(audit, baseline)
    return BALANCED_ACCURACY, erased[0] if erased else clean_table(audit)


def _without_cue(audit: AuditRecord, baseline: AuditRecord) -> tuple[Table, str] | None:
    """Returns the answers with the baseline's shortcut taken out, if a probe saved those."""
    flagged = baseline.probes_with(["relies"])
    return next(filter(None, (view_of(p).without_cue(audit, baseline) for p in flagged)), None)


def _outcomes(seeds: Audits, yardstick: _Yardstick) -> list[tuple[Measure, Table]]:
    """A row that lacks the yardstick's table is read on the images as they are."""
    return [yardstick.outcomes(one) or (BALANCED_ACCURACY, clean_table(one)) for one in seeds]


def _change(sides: tuple[Audits, Audits], yardstick: _Yardstick) -> Estimate:
    after, before = (
        [reading for found in _outcomes(side, yardstick) if (reading := read(*found))]
        for side in sides
    )
    return changes({0: (after, before)}, 0.95)[0]


def accuracy_change(after: Audits, before: Audits, by_group: bool) -> Estimate:
    """The paired change in balanced accuracy, or in the mean of the groups' accuracies."""
    return _change((after, before), _Yardstick("", _by_group if by_group else lambda _: None))


def _loss(sides: tuple[Audits, Audits], yardstick: _Yardstick, few: bool) -> str | None:
    """Describes the accuracy lost if that is sure, or if it is large on enough images."""
    change = _change(sides, yardstick)
    loss, sure = -(change.value or 0.0), (change.high or 0.0) < 0
    harmful = (loss > SAME and not few) or (loss > MARGIN and sure)
    return f"loses {100 * loss:.1f} points of {yardstick.words}" if harmful else None


def _loss_in_rare_classes(
    sides: tuple[Audits, Audits], yardstick: _Yardstick, few: bool
) -> str | None:
    """Describes a large loss of recall: sure for one rare class, or in the mean of them all.

    Gains in common classes can hide it from any accuracy.
    """
    if not (classes := rare_classes(class_images(sides[1][0]))):
        return None
    after, before = (_recalls(side, yardstick) for side in sides)
    pairs = {name: (after[name], before[name]) for name in classes if name in after.keys() & before}
    moved = changes(pairs, 1 - 0.05 / len(classes))
    lost = {name: -(change.value or 0.0) for name, change in moved.items()}
    large = [name for name in lost if lost[name] > _RECALL_LOST]
    if large and (few or fmean(lost.values()) <= _RECALL_LOST):
        large = [name for name in large if (moved[name].high or 0.0) < 0]
    if not large:
        return None
    worst = max(large, key=lost.__getitem__)
    return f"loses {100 * lost[worst]:.1f} points of recall of the rare class “{worst}”"


def _recalls(seeds: Audits, yardstick: _Yardstick) -> dict[str, list[Reading]]:
    found: dict[str, list[Reading]] = {}
    names = class_names(seeds[0])
    for measure, table in _outcomes(seeds, yardstick):
        for label, own in table.split("label").items():
            if reading := read(measure, own):
                found.setdefault(names[label], []).append(reading)
    return found


def _remaining(row: Row) -> float:
    judged = [cell for cell in row.measures.values() if cell.verdict != "measured"]
    return fmean([max(cell.value or 0.0, 0.0) for cell in judged] or [0.0])


def _joined(titles: Sequence[str]) -> str:
    *most, last = (f"“{title}”" for title in titles)
    return f"{', '.join(most)} and {last}" if most else last
