"""From the probes' findings to one answer: each cause once, with its symptoms and its cost."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from cuecheck.core.errors import brief
from cuecheck.core.files import Arrays, printable
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index, balanced_sample
from cuecheck.edits.base import Edit
from cuecheck.engine.run import Run
from cuecheck.probing import paired
from cuecheck.probing.binding import Bound
from cuecheck.probing.paired import as_bytes
from cuecheck.probing.probe import CLASSES, CausalFinding, Cause, Found, flagged
from cuecheck.report.answer import headlines
from cuecheck.report.numbers import Titles, quoted
from cuecheck.results import answer
from cuecheck.results.finding import Finding
from cuecheck.results.record import AuditRecord, ProbeResult, Shortcut

_TABLE, _EXAMPLES = "tables/shortcuts.npz", "shortcuts/examples.npz"
_MOST_EXPLAINING, _MOST_EQUALISED = 4, 8  # each costs passes over the images
_IGNORED = 0.03  # a cue whose pull is surely above this may be used, so it excuses no other
_SLIGHT = 0.35
_PICTURED = 4
_UNKNOWN = -1
_OPEN = ("relies", "inconclusive")
_STILL_OPEN = (
    "These figures include the concepts that were allowed. With those covered, it is not settled "
    "whether any reliance is left."
)

# Runs the named probe again on other images.
Remeasure = Callable[[str, ImageSet], tuple[Finding, ProbeResult]]


def causes_of(finding: Finding, result: ProbeResult) -> Sequence[Cause]:
    """Returns the cues in the data that this finding puts forward as shortcuts."""
    if result.allowed:
        return ()
    if isinstance(finding, CausalFinding):
        return finding.causes(result)
    return [Cause("relies")] if result.verdict == "relies" and result.in_data else ()


@dataclass(eq=False)
class _Candidate:
    """A possible shortcut, with the probes whose findings it has been shown to explain."""

    probe: str
    cause: Cause
    symptoms: list[str] = field(default_factory=list)


def _narrowest_first(causes: Mapping[str, Sequence[Cause]]) -> list[_Candidate]:
    candidates = [_Candidate(probe, cause) for probe, own in causes.items() for cause in own]
    return sorted(candidates, key=lambda s: (s.cause.breadth, -(s.cause.pull.value or 0)))


def unexplained(
    probe: str,
    result: ProbeResult,
    causes: Mapping[str, Sequence[Cause]],
    bound: Bound,
    run: Run,
    remeasure: Remeasure,
) -> set[int]:
    """The classes that `probe` flags, less those for which one of the `causes` says what it is.

    A verdict on the whole set flags them all.
    """
    data, candidates = bound.data, _narrowest_first(causes)
    found = next((s for s in candidates if s.probe == probe and s.cause.vague), None)
    if found is None:  # it names its own cause, such as a frame
        return set()
    labels = set(flagged(result, data) or paired.present(data.table))
    for leader in [s for s in candidates if s.cause.equaliser][:_MOST_EXPLAINING]:
        cause = leader.cause
        if cause.vague or cause.scenic or not (cause.equaliser and _may_explain(leader, found)):
            continue
        equalised = cause.equaliser.applied_to(data, bound.model.spec, run)
        with suppress(Exception), run.world.agreeing():
            finding, again = remeasure(probe, equalised)
            used = cause.verdict == "relies"
            if _gone(found.cause, [c for c in causes_of(finding, again) if not c.faint], used):
                return set()
            if used and (still := flagged(again, data)):
                labels -= {*cause.labels} - {*still}
    return labels


def give_answer(
    audit: AuditRecord,
    causes: Mapping[str, Sequence[Cause]],
    bound: Bound,
    run: Run,
    remeasure: Remeasure,
) -> list[Found]:
    """Fills in the audit's `shortcuts`, `verdict` and arrays. Returns each shortcut's cause."""
    candidates = _narrowest_first(causes)
    allowed = [s.cause for s in candidates if s.cause.allowed]
    candidates = [s for s in candidates if not s.cause.allowed]
    with run.progress.within("Telling causes from symptoms"):
        _excuse(candidates, allowed, audit, bound, run, remeasure)
        _fold_symptoms(candidates, audit, bound, run, remeasure)
    _fold_vague(candidates, audit, bound.data)
    candidates = [s for s in candidates if s.symptoms or not s.cause.faint]
    candidates.sort(key=lambda s: (s.cause.verdict != "relies", -(s.cause.pull.value or 0)))
    described = []
    for number, candidate in enumerate(candidates):
        try:
            with run.world.agreeing():
                described.append(_described(candidate, audit, bound, run, number < _MOST_EQUALISED))
        except Exception as error:  # the probes' results must not be lost with it
            reason = printable(brief(error))
            audit.warnings.append(
                f"The accuracy without a shortcut could not be measured ({reason})."
            )
            described.append(_described(candidate, audit, bound, run, equalise=False))
    named = any(s.cause.specific and s.cause.verdict == "relies" for s in candidates)
    vaguer = {s.probe for s in candidates if s.cause.vague and named}
    order = sorted(range(len(described)), key=lambda n: _severity(described[n][0], vaguer))
    described = [described[number] for number in order]
    audit.shortcuts = [shortcut for shortcut, _, _ in described]
    flags: Arrays = {}
    pictures: Arrays = {}
    for number, (_, own_flags, own_pictures) in enumerate(described):
        flags |= {f"{number}:{key}": array for key, array in own_flags.items()}
        pictures |= {f"{number}:{key}": array for key, array in own_pictures.items()}
    if flags:
        audit.shortcut_table, audit.arrays[_TABLE] = _TABLE, flags
    if pictures:
        audit.shortcut_examples, audit.arrays[_EXAMPLES] = _EXAMPLES, pictures
    audit.verdict = answer.verdict_of(audit)
    ranked = (candidates[number] for number in order)
    return [Found(one.probe, one.cause, bound.data, bound.model.spec) for one in ranked]


def _severity(shortcut: Shortcut, vaguer: Collection[str]) -> tuple[bool, bool, float]:
    """Sorts those that the model uses first, then the specific ones, then by the accuracy left."""
    left = shortcut.accuracy_without.value
    return shortcut.verdict != "relies", shortcut.probe in vaguer, 1 if left is None else left


def _excuse(
    candidates: list[_Candidate],
    allowed: Sequence[Cause],
    audit: AuditRecord,
    bound: Bound,
    run: Run,
    remeasure: Remeasure,
) -> None:
    """Makes a vague finding `measured` if it goes once all the allowed causes are equalised.

    If that is not settled, it becomes `inconclusive`. A narrower finding always stands, since
    equalising a place also wipes out any mark in it.
    """
    images = bound.data
    for equaliser in filter(None, (cause.equaliser for cause in allowed if cause.specific)):
        images = equaliser.applied_to(images, bound.model.spec, run)
    for vague in [s for s in candidates if s.cause.vague and images is not bound.data]:
        with suppress(Exception), run.world.agreeing():  # unexplained, the finding stands
            finding, again = remeasure(vague.probe, images)
            left = [cause for cause in causes_of(finding, again) if not cause.faint]
            if not _gone(vague.cause, left, leader_is_used=True):
                continue
            candidates.remove(vague)
            if again.verdict == "clear":
                audit.results[vague.probe].excuse()
            else:
                _leave_open(audit.results[vague.probe], again)


def _leave_open(result: ProbeResult, again: ProbeResult) -> None:
    """Gives `result` the verdicts that it gets `again` without the allowed cues."""
    result.verdict, result.images_needed = "inconclusive", again.images_needed
    for name in result.classes.keys() & again.classes.keys():
        own, theirs = result.classes[name], again.classes[name]
        own.verdict, own.images_needed = theirs.verdict, theirs.images_needed
    result.warnings += [_STILL_OPEN, *(w for w in again.warnings if w not in result.warnings)]


def _fold_vague(candidates: list[_Candidate], audit: AuditRecord, data: ImageSet) -> None:
    """Takes from a vague finding, such as a border's, each class for which a cause is named."""
    named = [s for s in candidates if s.cause.specific and s.cause.verdict == "relies"]
    told = {label for s in named for label in s.cause.labels}
    for vague in [s for s in candidates if s.cause.vague and s.cause.verdict == "relies" and named]:
        classes = flagged(audit.results[vague.probe], data)
        left = [label for label in classes if label not in told]
        # Of two classes, whatever gives one away gives the other away too.
        if (classes and not left) or len(paired.present(data.table)) == 2:
            candidates.remove(vague)
            for one in named:
                one.symptoms += [vague.probe, *vague.symptoms]
        elif vague.cause.labels:
            vague.cause = replace(vague.cause, labels=left)


def _fold_symptoms(
    candidates: list[_Candidate], audit: AuditRecord, bound: Bound, run: Run, remeasure: Remeasure
) -> None:
    """Takes out each candidate whose effect goes once another is equalised, narrowest first."""
    sensitive = answer.sensitivities(audit)
    # A vague finding is equalised in the place of the specific ones, for all classes at once.
    vague = any(s.cause.vague and s.cause.verdict == "relies" for s in candidates)
    leaders = [s for s in candidates if not (vague and s.cause.specific)]
    for leader in [s for s in leaders if s.cause.equaliser][:_MOST_EXPLAINING]:
        if leader not in candidates or not leader.cause.equaliser:
            continue
        used = leader.cause.verdict == "relies"
        others = [s for s in candidates if _may_explain(leader, s)]
        equalised = leader.cause.equaliser.applied_to(bound.data, bound.model.spec, run)
        for probe in dict.fromkeys([*(s.probe for s in others), *(sensitive if used else ())]):
            try:
                with run.world.agreeing():
                    finding, result = remeasure(probe, equalised)
                    left = [cause for cause in causes_of(finding, result) if not cause.faint]
            except Exception:  # unexplained, the finding stands as a cause of its own
                continue
            if probe in sensitive and result.verdict != "relies":
                sensitive.remove(probe)
                leader.symptoms.append(probe)
            for other in (s for s in others if s.probe == probe):
                if _gone(other.cause, left, used):
                    candidates.remove(other)
                    leader.symptoms += [probe, *other.symptoms]


def _may_explain(leader: _Candidate, other: _Candidate) -> bool:
    """Whether `other` is worth testing as a symptom of `leader`."""
    if other is leader or (other.cause.faint and not other.symptoms):
        return False
    if (leader.cause.vague and other.cause.specific) or (
        leader.cause.specific and other.cause.vague
    ):
        return False  # that is settled class by class
    if other.probe == leader.probe and (leader.cause.kind or other.cause.kind):
        return False  # without kinds they may be one, as a tint and its opposite are
    if leader.cause.mixed and other.cause.breadth < leader.cause.breadth:
        return False  # swapping a border wipes out whatever lies in it
    if leader.cause.verdict == "relies" or other.cause.verdict == "offered":
        return True
    # An ignored cue cannot explain the model's answers. It can be all that a border offers, though,
    # and then a slight pull is only that of the objects that reach the border.
    cause, ignored = other.cause, (leader.cause.pull.low or 0) <= _IGNORED
    shared = not cause.labels or {*cause.labels} <= {*leader.cause.labels}
    return cause.mixed and ignored and shared and (cause.pull.value or 0) < _SLIGHT


def _gone(cause: Cause, left: Sequence[Cause], leader_is_used: bool) -> bool:
    """Whether `cause` is absent from those that are `left` once the leader is equalised."""
    same = [one for one in left if one.overlaps(cause)]
    if cause.verdict == "relies" and leader_is_used:
        return all(one.verdict != "relies" for one in same)
    return not same


def _described(
    candidate: _Candidate, audit: AuditRecord, bound: Bound, run: Run, equalise: bool
) -> tuple[Shortcut, Arrays, Arrays]:
    """Builds a shortcut's record, its flags for each image, and its example pictures."""
    cause, model, data = candidate.cause, bound.model, bound.data
    names, titles = [data.class_names[label] for label in cause.labels], Titles(audit)
    classes = quoted([titles[name] for name in names]) if names else ""
    sentence, evidence = (cause.sentence, cause.evidence)
    if not sentence:
        headline = next(line for line in headlines(audit) if line.probe == candidate.probe)
        sentence, evidence = headline.text, headline.detail
    shortcut = Shortcut(
        probe=candidate.probe,
        kind=cause.kind,
        name=cause.name,
        class_name=names[0] if len(names) == 1 else None,
        verdict=cause.verdict,
        sentence=sentence.replace(CLASSES, classes),
        evidence=evidence.replace(CLASSES, classes),
        pull=cause.pull,
        accuracy_without=cause.accuracy_without,
        symptoms=sorted({*candidate.symptoms} & {*audit.probes_with(_OPEN)} - {candidate.probe}),
    )
    has, turns = np.full((2, len(data)), _UNKNOWN, np.int8)
    if cause.holders is not None:
        has[:] = np.isin(data.table["id"], cause.holders)
    if not (equalise and cause.equaliser):
        return shortcut, {"has": has, "turns": turns}, {}

    def answers(part: ImageSet, edit: Edit) -> Index:
        with run.progress.task("Measuring accuracy without it", len(part)):
            return run.predict(model, part, edit)["prediction"]

    clean, edit = paired.clean_table(model, data, run), cause.equaliser.edit
    before, after = clean["clean"], clean["clean"].copy()
    if cause.remover and cause.verdict == "relies" and len(held := np.flatnonzero(has == 1)):
        turns[held] = answers(data.select(held), cause.remover) != before[held]
    rows = paired.rows_of(data, cause.equaliser.images)
    after[rows] = answers(cause.equaliser.images, edit)
    turns[rows] = np.maximum(turns[rows], changed := after[rows] != before[rows])
    shortcut.accuracy_without = paired.accuracy("after").estimate(clean.with_columns(after=after))
    shortcut.change, shortcut.edited = cause.equaliser.words, len(rows)
    shortcut.changed = int(changed.sum())

    misled = changed & (before[rows] == clean["label"][rows])
    drawn = misled & np.isin(after[rows], cause.labels)
    places = np.flatnonzero(drawn if drawn.any() else misled if misled.any() else changed)
    if not (audit.pictured and cause.verdict == "relies" and len(places)):
        return shortcut, {"has": has, "turns": turns}, {}
    hosts = cause.equaliser.images
    places = balanced_sample(hosts.table, places, _PICTURED, run.seed_for("changed answers"))
    batch = hosts.load(places, model.spec)
    pairs = np.stack([as_bytes(x.images) for x in (batch, run.edited(batch, edit))])
    shown, labelled = rows[places], np.array(data.class_names)
    pictures = {
        "conditions": np.array(["before", "after"]),
        "images": pairs,
        "labels": labelled[clean["label"][shown]],
        "answers": labelled[np.stack([before[shown], after[shown]])],
    }
    return shortcut, {"has": has, "turns": turns}, pictures


def answer_without_edits(audit: AuditRecord) -> None:
    """Does as `give_answer` for vectors, where every flagged probe is a cause."""
    lines = [line for line in headlines(audit) if line.verdict == "relies"]
    audit.shortcuts = [
        Shortcut(probe=line.probe, verdict="relies", sentence=line.text, evidence=line.detail)
        for line in lines
    ]
    audit.verdict = answer.verdict_of(audit)
