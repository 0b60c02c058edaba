"""From audits to the record of their comparison."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.results.comparison import ComparisonRecord, Row
from cuecheck.results.matching import require_matching
from cuecheck.results.matrix import Audits, Matrix, matrix_of
from cuecheck.results.recommending import recommend
from cuecheck.results.record import AuditRecord
from cuecheck.results.scoring import add_scores, class_images
from cuecheck.stats.consistency import kappa


@dataclass
class Entry:
    """One row: a test audit, and optionally a validation audit, for each training seed."""

    audits: Sequence[AuditRecord] = ()
    validation: Sequence[AuditRecord] = ()
    failure: str | None = None  # why the remedy made no model
    link: str | None = None  # to its audit's report, from the comparison's folder


def build(entries: Mapping[str, Entry], baseline: str, warnings: Sequence[str]) -> ComparisonRecord:
    if baseline not in entries:
        raise InputError(f"No row is named '{baseline}'. {choices(baseline, entries)}")
    tested = {name: e.audits for name, e in entries.items() if e.audits and e.failure is None}
    if baseline not in tested:
        reason = entries[baseline].failure or "It has no audit."
        raise InputError(f"Nothing can be compared with the baseline '{baseline}'. {reason}")
    require_matching(tested, baseline, "audits")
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
        require_matching(validated, baseline, "validation audits")
    else:
        validated = {}

    matrix, first = matrix_of(tested, baseline), tested[baseline][0]
    rows = {}
    for name in dict.fromkeys([baseline, *entries]):
        failed = Row(failure=entries[name].failure or "It has no audit.")
        rows[name] = matrix.rows.get(name, failed)
        rows[name].link = entries[name].link if name in tested else None
    add_scores(rows, tested, baseline)
    recommended, reason = recommend(validated, baseline)
    return ComparisonRecord(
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
        warnings=[*warnings, *_warnings(matrix, recommended, first, validated.get(baseline, ()))],
        notes=_notes(matrix, tested, validated, baseline),
    )


def _consistency(audits: Mapping[str, Audits]) -> dict[str, dict[str, float | None]]:
    """Mean κ over pairs of models. A row's own is between its seeds."""
    right = {
        name: [(t := audit.arrays[audit.table])["prediction"] == t["label"] for audit in seeds]
        for name, seeds in audits.items()
    }
    found: dict[str, dict[str, float | None]] = {name: {} for name in audits}
    for one, other in itertools.combinations_with_replacement(audits, 2):
        own = itertools.combinations(right[one], 2)
        pairs = own if one == other else itertools.product(right[one], right[other])
        values = list(itertools.starmap(kappa, pairs))
        found[one][other] = found[other][one] = fmean(values) if values else None
    return found


def _warnings(
    matrix: Matrix, recommended: str | None, first: AuditRecord, validation: Audits
) -> list[str]:
    warnings = []
    if not any(column.judged for column in matrix.columns.values()):
        warnings.append("The audits share no judged measure, so nothing can be called amplified.")
    if validation and validation[0].subject.data.fingerprint == first.subject.data.fingerprint:
        warnings.append(
            "The validation images are the test images, which flatters the recommended row."
        )
    if recommended and (keys := matrix.rows[recommended].having("amplified")):
        warnings.append(
            f"'{recommended}' was chosen on validation images, but on the test images it amplifies "
            f"{listing(matrix.columns[key].title for key in keys)}."
        )
    return warnings


def _notes(
    matrix: Matrix, tested: Mapping[str, Audits], validated: Mapping[str, Audits], baseline: str
) -> list[str]:
    notes = [
        f"The {probe} probe is left out, since it has no result for {listing(names)}."
        for probe, names in matrix.left_out.items()
    ]
    if len(tested) > 1 and "artefacts" in tested[baseline][0].probes_with(["relies"]):
        notes.append(
            "Each model is searched for artefacts afresh, and one that pulls weakly may be missed "
            "and count as 0. To measure that very mark, audit with its stamp as overlay.image."
        )
    searched = (audit.results.get("frequency") for seeds in tested.values() for audit in seeds)
    if any(result and "suspects" in result.details for result in searched):
        notes.append(
            "Classes that were not suspect got only a brief frequency search, which can overstate "
            "a change in that column. With --thorough, every model gets the same search."
        )
    if len(tested[baseline]) == 1 and (
        single := [name for name, seeds in tested.items() if len(seeds) == 1 and name != baseline]
    ):
        which = "" if len(single) == len(tested) - 1 else f" for {listing(single)}"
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
