"""How a run of `mitigate` ends: ship a model, label some images, or collect other ones.

The test audits may hold a recommended row back, but they never choose among rows.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from cuecheck.core.errors import listing
from cuecheck.core.text import counted
from cuecheck.report.comparison.matrix import Audits
from cuecheck.report.comparison.recommending import FEW, accuracy_change
from cuecheck.report.comparison.retests import TOLERANCE, retested
from cuecheck.report.numbers import percent, quoted
from cuecheck.results import answer
from cuecheck.results.comparison import ORIGINAL, ComparisonRecord
from cuecheck.results.record import AuditRecord, Mitigation
from cuecheck.stats.changes import MARGIN

_TO_LABEL = "to_label.csv"

_Rows = Mapping[str, Audits]


@dataclass(frozen=True)
class _Bar:
    """A reason why a model cannot be shipped, and any mend for it other than labels."""

    reason: str
    mend: str = ""


def advise(comparison: ComparisonRecord, tested: _Rows, validated: _Rows) -> None:
    """Fills in the advice, if the audits are from `mitigate` and include its original."""
    if not (comparison.original and all(seeds[0].mitigation for seeds in tested.values())):
        return
    first = tested[comparison.original][0]
    assert first.mitigation is not None
    comparison.production = first.mitigation.production
    if wanted := first.mitigation.collect:
        comparison.advice, comparison.recommended = "collect", None
        comparison.reason = "No remedy can mend these training images."
        comparison.advice_reason, comparison.next_step = wanted[0], wanted[-1]
        comparison.next_command = _again(first.mitigation, "collected", {})
        return
    if comparison.recommended == comparison.original and first.verdict == "relies":
        # It was only the fallback, from validation images that were too few to show the shortcut.
        comparison.recommended = None
        comparison.reason = (
            f"On {counted(comparison.validation_images or 0, 'validation image')}, no remedy is "
            "shown to help without doing harm."
        )
    chosen = comparison.recommended
    bars = _bars(comparison, chosen or comparison.original, tested, validated)
    if not chosen:
        bars = [*bars[:1], _no_choice(comparison)]
    if chosen and not bars:
        _ship(comparison, chosen, tested[chosen][0])
    else:
        _label(comparison, bars, first.mitigation)


def _bars(comparison: ComparisonRecord, name: str, tested: _Rows, validated: _Rows) -> list[_Bar]:
    """Lists what any of the images hold against the row, gravest first."""
    row, seeds, who, bars = comparison.rows[name], tested[name], quoted([name]), []
    if guessing := next((audit for audit in seeds if audit.guessing), None):
        reason = f"The accuracy of {who} cannot be told from guessing."
        bars.append(_Bar(reason, answer.guessing_advice(guessing)))
    training = row.training if name != ORIGINAL else None
    trained = {stage.layers for stage in training.stages if stage.steps} if training else set()
    frozen = trained and "all" not in trained
    deeper = "Only part of the network was trained, so also try --set train.layers=all."
    mend = deeper if frozen else ""
    if shortcut := _shortcut(comparison, name, validated):
        bars.append(_Bar(f"{who} {shortcut}", mend))
    for cue in comparison.retests.values():
        if cue.verdict == "relies" and name not in cue.rows:
            bars.append(_Bar(f"{who} could not be tested again for this: {cue.sentence}"))
    if loss := _loss(comparison, name, tested):
        bars.append(_Bar(f"{who} is less accurate than {quoted([ORIGINAL])}. {loss}", mend))
    if (production := comparison.production) and production.warns and production.model == name:
        bars.append(_Bar(f"{who} is likely to do worse in production than on the test images."))
    if failed := list(row.failed_probes):
        reason = f"The {failed[0]} probe failed on {who}, so a shortcut cannot be ruled out."
        bars.append(_Bar(reason, "First repeat this run with --precision fp32."))
    elif not all(answer.judged(audit) for audit in seeds):
        reason = f"No test that gives a verdict ran, so {who} was not judged."
        bars.append(_Bar(reason, "First repeat this run with --probe default."))
    return bars


def _shortcut(comparison: ComparisonRecord, name: str, validated: _Rows) -> str | None:
    """Says what shortcut the row takes. Few test images may miss one that others have shown."""
    row, original = comparison.rows[name], comparison.original or ""
    still = "" if name == original else "still "
    if row.shortcuts:
        return f"{still}takes a shortcut. {row.shortcuts[0]}"
    for audit in validated.get(name, ()):
        for one in (one for one in audit.shortcuts if one.verdict == "relies"):
            return f"{still}takes a shortcut on the validation images. {one.sentence}"
    on_validation = retested(validated, original) if original in validated else {}
    for cue in (*comparison.retests.values(), *on_validation.values()):
        cell = cue.rows.get(name)
        if cue.verdict == "relies" and cell and (cell.pull.low or 0) > TOLERANCE:
            swayed = f"When {cue.change}, that sways {percent(cell.pull.value)} of its answers."
            return f"{still}leans on a cue. {cue.sentence} {swayed}"
    if name != ORIGINAL and row.training and row.training.left:
        return f"is still flagged by its own search, for {listing(row.training.left)}."
    return None


def _loss(comparison: ComparisonRecord, name: str, tested: _Rows) -> str | None:
    """Describes a sure loss of accuracy that giving up the shortcuts does not explain."""
    if name == comparison.original or comparison.original != ORIGINAL:
        return None
    own, original = comparison.rows[name], comparison.rows[ORIGINAL]
    sides = tested[name], tested[ORIGINAL]
    cues = [cue for cue in comparison.retests.values() if name in cue.rows]
    changes = [(f"when {cue.change}", cue.rows[name].accuracy_change) for cue in cues]
    if all(row.mean_group_accuracy.value is not None for row in (own, original)):
        changes.append(("with the groups weighted equally", accuracy_change(*sides, by_group=True)))
    elif not (cues or original.shortcuts):  # or else the plain images favour the original
        changes.append(("on the test images", accuracy_change(*sides, by_group=False)))
    if not changes or any(one.high is None or one.high >= -MARGIN for _, one in changes):
        return None
    where, change = changes[0]
    return f"It gets {-100 * (change.value or 0):.0f} points fewer right {where}."


def _no_choice(comparison: ComparisonRecord) -> _Bar:
    count = comparison.validation_images or 0
    few = f"With {counted(count, 'validation image')}, only a large gain can show."
    more = f"{few if count else 'There are no validation images.'} Give more with --val DATA."
    return _Bar(comparison.reason, more if count < FEW else "")


def _ship(comparison: ComparisonRecord, name: str, audit: AuditRecord) -> None:
    part, who, original = audit.mitigation, quoted([name]), comparison.original or ""
    assert part is not None
    told = [f"On the test images, no shortcut was found in {who}."]
    fixed = [cue for cue in comparison.retests.values() if cue.verdict == "relies"]
    if fixed and original != name:
        before, after = (fixed[0].rows[row] for row in (original, name))
        told.append(
            f"When {fixed[0].change}, it gets {percent(after.accuracy.value)} of the images right, "
            f"where {quoted([original])} gets {percent(before.accuracy.value)}."
        )
        plain = [comparison.rows[row].balanced_accuracy for row in (name, original)]
        if (plain[0].value or 0) < (plain[1].value or 0) - MARGIN:
            told.append(
                f"On the images as they are, where the cue gives the class away, it gets "
                f"{percent(plain[0].value)} against {percent(plain[1].value)}."
            )
    elif original != name and not (first := comparison.rows[original]).shortcuts:
        own = comparison.rows[name].balanced_accuracy
        told.append(
            f"None was found in {quoted([original])} either, which gets "
            f"{percent(first.balanced_accuracy.value)} of them right against {percent(own.value)}. "
            f"So keep that one if what {who} was trained against belongs to the subject."
        )
    if open_probes := answer.unsettled(audit):
        told.append(f"More test images would settle what is still open: {', '.join(open_probes)}.")
    place = str(PurePath(part.out, "models", name)) if part.out and name != ORIGINAL else None
    comparison.advice, comparison.advice_reason = "ship", " ".join(told)
    comparison.next_step = (
        f"The model is saved in {place}. "
        if place
        else "Keep the model that you gave. "
        if name == ORIGINAL
        else "It was not saved, so repeat this run with out=FOLDER. "
    ) + "Check it on labelled images from where it will be used, in place of NEW_IMAGES."
    allowed = audit.plan.allowed
    if part.command is None:
        arguments = [repr(place) if place else "model", "NEW_IMAGES"]
        arguments += [f"allow={allowed!r}"] * bool(allowed)
        comparison.next_command = f"cuecheck.audit({', '.join(arguments)})"
    else:
        model, *options = [place] if place else part.model
        options += [word for cue in allowed for word in ("--allow", cue)]
        words = ["cuecheck", "audit", model, "NEW_IMAGES", *options, "--fail-on", "shortcut"]
        comparison.next_command = shlex.join(words)


def _label(comparison: ComparisonRecord, bars: Sequence[_Bar], part: Mitigation) -> None:
    if part.production and (ranked := part.production.to_label):
        listed = str(PurePath(part.out or "", ranked))
        commands = [_again(part, "labelled", {"labelled": listed})]
        step = f"Fill in the labels of the first 30 or more images in {listed}, and hand it back."
    elif part.production:  # no file lists them
        commands = [_again(part, "labelled", {"labelled": "DATA"})]
        step = "Label 30 or more of the production images, and put those in place of DATA."
    else:
        commands = [
            _again(part, "unlabelled", {}, unlabelled=True),
            _again(part, "labelled", {"labelled": str(_first_list(part))}, unlabelled=True),
        ]
        step = (
            "Put images from where the model will be used in place of DATA. They need no labels. "
            f"The first command ranks them in {_TO_LABEL}. Fill in the labels of its first 30 or "
            "more, and hand it back with the second."
        )
    mends = dict.fromkeys(bar.mend for bar in bars if bar.mend)
    comparison.advice, comparison.advice_reason = "label", " ".join(bar.reason for bar in bars)
    comparison.next_step, comparison.next_command = " ".join([step, *mends]), "\n".join(commands)


def _first_list(part: Mitigation) -> PurePath:
    return PurePath(_folder(part, "unlabelled"), _TO_LABEL)


def _folder(part: Mitigation, purpose: str) -> str:
    """A folder for the next run, since this one's takes only the same inputs."""
    own = PurePath(part.out or "")
    return f"{own if own.name not in ('', '..') else own / 'cuecheck-fixes'}-{purpose}"


def _again(
    part: Mitigation, purpose: str, changes: Mapping[str, str], unlabelled: bool = False
) -> str:
    """Spells out this run with other options, into a folder of its own."""
    options = {**changes, "out": _folder(part, purpose)}
    if part.command is None:
        arguments = [
            f"{name}={value if value == 'DATA' else repr(value)}" for name, value in options.items()
        ]
        arguments = [*["unlabelled=DATA"] * unlabelled, *arguments]
        return f"cuecheck.mitigate(model, train, ..., {', '.join(arguments)})"
    words = list(part.command)
    if unlabelled and "--unlabelled" not in words:
        words += ["--unlabelled", "DATA"]
    for name, value in options.items():
        if f"--{name}" in words:
            words[words.index(f"--{name}") + 1] = value
        else:
            words += [f"--{name}", value]
    return shlex.join(words)
