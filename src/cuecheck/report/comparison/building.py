"""From audits to the record of their comparison, once they are known to match."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.plugins import view_of
from cuecheck.report.comparison.advice import advise
from cuecheck.report.comparison.matrix import NO_CHANGE, Audits, Matrix, identical, matrix_of
from cuecheck.report.comparison.recommending import recommend
from cuecheck.report.comparison.retests import original_of, retested
from cuecheck.results.answer import (
    ACCURACY,
    BALANCED_ACCURACY,
    class_images,
    class_names,
    clean_table,
)
from cuecheck.results.comparison import ORIGINAL, ComparisonRecord, Row
from cuecheck.results.record import AuditRecord
from cuecheck.stats.changes import (
    Reading,
    changes,
    error_consistency,
    mean_rate,
    over_images,
    read,
    read_auroc,
)
from cuecheck.stats.intervals import Estimate

_Key = tuple[str, str]  # a score, and the class if it is a recall
_BALANCED, _AUROC = ("balanced", ""), ("auroc", "")


@dataclass
class Entry:
    """One row: a test audit, and optionally a validation audit, for each training seed."""

    audits: Sequence[AuditRecord] = ()
    validation: Sequence[AuditRecord] = ()
    failure: str | None = None  # why the remedy made no model
    link: str | None = None  # to its audit's report, from the comparison's folder


def build(entries: Mapping[str, Entry], baseline: str, warnings: Sequence[str]) -> ComparisonRecord:
    """Checks that the entries' audits match, and builds the record of their comparison."""
    if baseline not in entries:
        raise InputError(f"No row is named '{baseline}'. {choices(baseline, entries)}")
    tested = {name: e.audits for name, e in entries.items() if e.audits and e.failure is None}
    if baseline not in tested:
        reason = entries[baseline].failure or "It has no audit."
        raise InputError(f"Nothing can be compared with the baseline '{baseline}'. {reason}")
    _require_matching(tested, baseline, "audits")
    validated = {name: entries[name].validation for name in tested if entries[name].validation}
    if baseline in validated:
        ours = validated[baseline][0]
        validated = {
            name: audits
            for name, audits in validated.items()
            # Another seed may have set other images aside.
            if audits[0].plan.seed == ours.plan.seed
            or audits[0].subject.data.fingerprint == ours.subject.data.fingerprint
        }
        _require_matching(validated, baseline, "validation audits")
    else:
        validated = {}

    matrix, first = matrix_of(tested, baseline), tested[baseline][0]
    rows = {}
    for name in dict.fromkeys([baseline, *entries]):
        failed = Row(failure=entries[name].failure or "It has no audit.")
        rows[name] = matrix.rows.get(name, failed)
        rows[name].link = entries[name].link if name in tested else None
    _add_scores(rows, tested, baseline)
    original = original_of(tested)
    order = list(dict.fromkeys([original or baseline, baseline, *tested]))
    for place, name in enumerate(order):
        twins = (other for other in order[:place] if identical(tested[other], tested[name]))
        rows[name].same_as = next(twins, None)
    recommended, reason = recommend(validated, baseline)
    comparison = ComparisonRecord(
        original=original,
        retests=retested(tested, original or baseline),
        baseline=baseline,
        recommended=recommended,
        reason=reason,
        rows=rows,
        columns=matrix.columns,
        level=matrix.level,
        error_consistency=_consistency({name: tested[name] for name in rows if name in tested}),
        images=first.images.used,
        class_images=class_images(first),
        validation_images=validated[baseline][0].images.used if validated else None,
        data=first.subject.data,
        created=max(audit.environment.created for seeds in tested.values() for audit in seeds),
        notes=_notes(matrix, tested, validated, baseline),
    )
    advise(comparison, tested, validated)
    comparison.warnings = [*warnings, *_warnings(comparison, first, validated.get(baseline, ()))]
    return comparison


def _consistency(audits: Mapping[str, Audits]) -> dict[str, dict[str, float | None]]:
    """Returns the mean error consistency of each pair of rows; a row's own is between seeds."""
    right = {
        name: [(t := audit.arrays[audit.table])["prediction"] == t["label"] for audit in seeds]
        for name, seeds in audits.items()
    }
    found: dict[str, dict[str, float | None]] = {name: {} for name in audits}
    for one, other in itertools.combinations_with_replacement(audits, 2):
        own = itertools.combinations(right[one], 2)
        pairs = own if one == other else itertools.product(right[one], right[other])
        values = list(itertools.starmap(error_consistency, pairs))
        found[one][other] = found[other][one] = fmean(values) if values else None
    return found


def _warnings(comparison: ComparisonRecord, first: AuditRecord, validation: Audits) -> list[str]:
    warnings, columns, chosen = [], comparison.columns, comparison.recommended
    if not any(column.judged for column in columns.values()):
        warnings.append("The audits share no judged measure, so nothing can be called amplified.")
    if validation and validation[0].subject.data.fingerprint == first.subject.data.fingerprint:
        warnings.append(
            "The validation images are the test images, which flatters the recommended row."
        )
    if chosen and chosen in comparison.amplified():
        warnings.append(
            f"'{chosen}' was chosen on validation images, but on the test images it amplifies "
            f"{listing(columns[key].title for key in comparison.rows[chosen].having('amplified'))}."
        )
    return warnings


def _notes(
    matrix: Matrix, tested: Mapping[str, Audits], validated: Mapping[str, Audits], baseline: str
) -> list[str]:
    notes = [
        f"The {probe} probe is left out, since it has no result for {listing(names)}."
        for probe, names in matrix.left_out.items()
    ]
    everyone = [a for name in dict.fromkeys([baseline, *tested]) for a in tested[name]]
    for probe, first in everyone[0].results.items():
        ran = [r for audit in everyone if (r := audit.results.get(probe)) and r.status == "ok"]
        if len(tested) > 1 and first.status == "ok":
            notes += filter(None, [view_of(probe).comparison_note(ran)])
    original = original_of(tested)
    if original and original != ORIGINAL:
        notes.append(
            "The model as it was given has no row, since it was untrained or needed a new head. "
            f"'{original}' stands for it."
        )
    twins = [tested[baseline], tested[original or baseline]]
    others = [n for n, seeds in tested.items() if not any(identical(seeds, one) for one in twins)]
    if len(tested[baseline]) == 1 and (single := [n for n in others if len(tested[n]) == 1]):
        which = "" if single == others else f" for {listing(single)}"
        notes.append(
            f"With one training seed{which}, intervals cover only the choice of images, and a "
            "retrained control might differ too. mitigate adds training variance with "
            "--set train.seeds=3."
        )
    if validated and (lacking := [name for name in tested if name not in validated]):
        notes.append(f"Without a validation audit, {listing(lacking)} cannot be recommended.")
    spec = tested[baseline][0].subject.model.preprocessing
    if odd := [n for n, seeds in tested.items() if seeds[0].subject.model.preprocessing != spec]:
        notes.append(f"The preprocessing of {listing(odd)} is not the baseline's.")
    return notes


def _require_matching(
    audits: Mapping[str, Sequence[AuditRecord]], baseline: str, kind: str
) -> None:
    """Refuses audits of other images, classes or plans. `kind` names them in the message."""
    first = audits[baseline][0]
    for name, seeds in audits.items():
        for audit in seeds:
            for difference in _differences(first, audit):
                whose = (
                    f"'{baseline}' and '{name}'" if name != baseline else f"the seeds of '{name}'"
                )
                raise InputError(
                    f"The {kind} of {whose} cannot be compared: {difference}. "
                    "Audit every model on the same images with the same options."
                )


def _differences(one: AuditRecord, other: AuditRecord) -> Iterator[str]:
    a, b = one.subject, other.subject
    if a.data.fingerprint != b.data.fingerprint:
        yield (
            f"their images or labels differ ({one.images.used:,} from {a.data.source}, and "
            f"{other.images.used:,} from {b.data.source})"
        )
    for mine, theirs in zip(a.classes, b.classes, strict=False):
        if (mine.name, mine.output) != (theirs.name, theirs.output):
            yield (
                f"their class mappings differ ('{mine.name}' is output {mine.output} in one, and "
                f"'{theirs.name}' is output {theirs.output} in the other)"
            )
    if a.only_present_classes != b.only_present_classes and a.model.outputs > len(a.classes):
        yield "their class mappings differ (only one used --only-present-classes)"
    # mitigate's --seed also trains another model, which is what a user would want to compare.
    reseeded = one.plan.seed != other.plan.seed
    if reseeded and not (a.model.training and b.model.training):
        yield f"--seed is {one.plan.seed} in one and {other.plan.seed} in the other"
    if set(one.plan.allowed) != set(other.plan.allowed):
        yield "they give other cues to --allow"
    for probe in sorted(one.plan.probes.keys() & other.plan.probes.keys()):
        yield from _probe_differences(probe, one, other)


def _probe_differences(probe: str, one: AuditRecord, other: AuditRecord) -> Iterator[str]:
    a, b, view = one.plan.probes[probe], other.plan.probes[probe], view_of(probe)
    if a.revision != b.revision:
        yield f"the {probe} probe has revision {a.revision} in one and {b.revision} in the other"
    given = one.environment.given_settings.keys() | other.environment.given_settings.keys()
    for name in sorted(a.settings.keys() & b.settings.keys()):
        key, values = f"{probe}.{name}", (a.settings[name], b.settings[name])
        # A file may move, so its content decides.
        inputs = name, name.removesuffix("s")
        prints = [{v for k, v in p.files.items() if k.partition(":")[0] in inputs} for p in (a, b)]
        same_file = bool(prints[0]) and prints[0] == prints[1]
        excused = view.setting_may_differ(name, values, key in given, same_file)
        if values[0] != values[1] and not excused:
            yield f"{key} is {values[0]} in one and {values[1]} in the other"
    resized = one.subject.model.preprocessing.size != other.subject.model.preprocessing.size
    redrawn = resized or one.plan.seed != other.plan.seed
    for name in sorted(a.files.keys() | b.files.keys()):
        # Another seed sets other training images aside for validation.
        resplit = name == "train" and one.plan.seed != other.plan.seed
        excused = resplit or view.input_may_differ(name, redrawn)
        if a.files.get(name) != b.files.get(name) and not excused:
            yield f"the {probe} probe's input '{name}' differs"


def _add_scores(rows: Mapping[str, Row], audits: Mapping[str, Audits], baseline: str) -> None:
    """Gives each audited row its recalls and AUROC, and their changes from the baseline's."""
    before = _readings(audits[baseline])
    for name, seeds in audits.items():
        row = rows[name]
        if identical(seeds, audits[baseline]):
            after, moved = before, dict.fromkeys(before, NO_CHANGE)
        else:
            after = _readings(seeds)
            pairs = {key: (after[key], before[key]) for key in after if key in before}
            moved = {key: _bounded(change) for key, change in changes(pairs, 0.95).items()}
        values = {
            key: mean_rate([over_images([reading], (), 0.95) for reading in readings])
            for key, readings in after.items()
        }
        row.balanced_accuracy_change = moved[_BALANCED]
        row.auroc, row.auroc_change = (each.get(_AUROC, Estimate()) for each in (values, moved))
        row.recall, row.recall_change = (
            {subject: found for (score, subject), found in each.items() if score == "recall"}
            for each in (values, moved)
        )


def _readings(seeds: Audits) -> dict[_Key, Sequence[Reading]]:
    found: dict[_Key, list[Reading]] = {}
    for audit in seeds:
        table, names = clean_table(audit), class_names(audit)
        readings = {
            _BALANCED: read(BALANCED_ACCURACY, table),
            _AUROC: read_auroc(table, "margin") if "margin" in table else None,
            **{
                ("recall", names[k]): read(ACCURACY, own) for k, own in table.split("label").items()
            },
        }
        for key, reading in readings.items():
            if reading:
                found.setdefault(key, []).append(reading)
    return {key: each for key, each in found.items() if len(each) == len(seeds)}


def _bounded(change: Estimate) -> Estimate:
    """Clips a change to ±1, past which the spread between a few seeds can stretch it."""
    low, high = max(change.low or 0.0, -1.0), min(change.high or 0.0, 1.0)
    return Estimate(value=change.value, low=low, high=high)
