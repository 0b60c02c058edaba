"""Which measures a comparison shows, and how each is read from an audit's tables."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cuecheck.core.table import Table
from cuecheck.results.comparison import Column
from cuecheck.results.record import AuditRecord, Judgement, ProbeResult
from cuecheck.stats.changes import Reading, read
from cuecheck.stats.measures import Contrast, Measure, RelativeDrop

_RELIANCE = "reliance"
_LOST = "Accuracy lost when"
# For each probe and kind of measure: a title, and what the number is. {} is the measure's subject.
_WORDS = {
    ("groups", "gap"): ("{} conflicts", f"{_LOST} {{}} alone contradicts the training images."),
    ("groups", "spread"): ("{} spread", "Accuracy at the best value of {} less that at the worst."),
    ("background", "gap"): ("background swap", f"{_LOST} the background is a random class's."),
    ("region", "gap"): ("{} swap", f"{_LOST} the region {{}} is a random class's."),
    ("randomise", "gap"): ("{} shuffled", f"{_LOST} {{}} is shuffled across the data."),
    ("watermark", "gap"): ("watermark", f"{_LOST} translucent text is written across the image."),
    ("watermark", "excess"): (
        "watermark excess",
        "Accuracy lost to that text, beyond what the same ink costs when scattered as specks.",
    ),
    ("colour", "gap"): ("hue turn", f"{_LOST} hues are turned."),
    ("colour", "excess"): (
        "colour cast",
        "The share of other images that a class's cast pulls to it, beyond a change of brightness.",
    ),
    ("overlay", "excess"): (
        "stamp",
        "The share of other images that the stamp pulls to a class, beyond a plain patch.",
    ),
    ("artefacts", "excess"): (
        "artefact",
        "The share of other images that a class's own artefact pulls to it, beyond a patch from "
        "another class. Each model has its own search.",
    ),
    ("backdoor", "success_rate"): (
        "backdoor success",
        "The share of other classes' images that the trigger sends to its target.",
    ),
    ("frequency", _RELIANCE): (
        "frequency pattern",
        "How far the model recognises a class by a few patterns of stripes or grain: how well they "
        "pick out the class alone, or how much of it is missed without them, whichever is less. "
        "Each model has its own search.",
    ),
    ("shift", "gap"): ("shift to {}", "Accuracy lost on the set {}."),
    ("corruptions", "mean_error"): ("corruptions", "The mean error on corrupted images."),
    ("attacks", "pgd_gap"): ("PGD attack", "Accuracy lost to PGD."),
    ("cue-conflict", "shape_bias"): ("shape bias", "Shape answers over shape and texture answers."),
}
_ORDER = list(dict.fromkeys(probe for probe, _ in _WORDS))
_DESCRIPTIVE = {"shift", "corruptions", "attacks", "cue-conflict"}


def columns_of(audit: AuditRecord) -> dict[str, Column]:
    """One for each cue that the audit measured, by `PROBE.MEASURE`."""
    found = {}
    for probe in dict.fromkeys([*_ORDER, *audit.results]):
        result = audit.results.get(probe)
        if result is None or result.status != "ok":
            continue
        for measure, by_class in _chosen(probe, result):
            kind, _, subject = measure.partition(":")
            if probe == "randomise":
                subject = result.details["region"]
            plain = f"{probe} {measure}", f"The measure {measure} of the {probe} probe."
            title, meaning = result.compared.get(measure, plain)
            if words := _WORDS.get((probe, kind)):
                title, meaning = (text.format(subject) for text in words)
            excused = result.allowed or subject in audit.plan.allowed
            column = Column(
                probe=probe,
                measure=measure,
                title=title,
                meaning=meaning,
                worst_class=by_class,
                tolerance=_tolerance(result, measure) if by_class else None,
                judged=not excused
                and probe not in _DESCRIPTIVE
                and (probe, kind) != ("colour", "gap")
                and (probe != "randomise" or result.rule is not None),  # none for the object
            )
            if reading_of(audit, column):
                found[f"{probe}.{measure}"] = column
    return found


def _chosen(probe: str, result: ProbeResult) -> Iterator[tuple[str, bool]]:
    """Each measure's name, and whether it is read at the worst class."""
    if result.compared:
        yield from ((name, True) for name in result.compared)
    elif probe == "groups":
        for name in result.details["attributes"]:
            gap = result.estimates.get(f"gap:{name}")
            known = gap is not None and gap.value is not None
            yield (f"gap:{name}", False) if known else (f"spread:{name}", True)
    elif probe in ("region", "shift"):
        yield from ((name, False) for name in result.measures if name.startswith("gap:"))
    elif probe == "slices":
        return  # each model has its own, so none can be paired
    elif probe == "backdoor":
        yield "success_rate", True
    elif probe in _ORDER:
        kinds = (kind for owner, kind in _WORDS if owner == probe)
        yield from (
            (kind, kind in ("excess", _RELIANCE) and probe != "watermark") for kind in kinds
        )
    else:  # another package's probe is compared on what it judges
        whole = result.rule.above if result.rule and not result.class_column else {}
        by_class = result.class_rule.above if result.class_rule else {}
        yield from ((name, False) for name in whole)
        yield from ((name, True) for name in by_class if name not in whole)


def _tolerance(result: ProbeResult, measure: str) -> float | None:
    limits = result.class_rule.above if result.class_rule else {}
    return min(limits.values(), default=None) if measure == _RELIANCE else limits.get(measure)


def reading_of(audit: AuditRecord, column: Column) -> tuple[Reading, str | None] | None:
    """The audit's value, with the class that it is read at. None where it is undefined."""
    result = audit.results.get(column.probe)
    if result is None or result.table is None:
        return None
    table = Table(audit.arrays[result.table])
    if not column.worst_class:
        measure = result.measures.get(column.measure)
        reading = read(measure, table) if measure else None
        return (reading, None) if reading else None

    names = audit.arrays[audit.table]["class_names"].tolist()
    classes = artefact_classes(result) if column.probe == "artefacts" else result.classes
    sizes = {
        name: size
        for name, judgement in classes.items()
        if (size := _size(judgement, column)) is not None and name in names
    }
    if not sizes:
        return None
    worst = max(sizes, key=sizes.__getitem__)
    index = names.index(worst)
    if result.class_column:
        table = table.select(table[result.class_column] == index)
    else:
        own = table["label"] == index
        table = table.with_columns(target=np.full(table.row_count, index), own=own)
    readings = [found for m in _class_measures(result, column) if (found := read(m, table))]
    if not readings:
        return None
    least = min(readings, key=lambda reading: reading.value)
    tested = result.per_class.tested if result.per_class else len(result.classes)
    return replace(least, candidates=least.candidates * tested), worst


def artefact_classes(result: ProbeResult) -> dict[str, Judgement]:
    """Without those whose estimates are of a region that may be part of the object."""
    regions = result.details.get("regions", ())
    parts = {r["class"] for r in regions if (r["kind"], r["verdict"]) == ("varies", "inconclusive")}
    return {name: judgement for name, judgement in result.classes.items() if name not in parts}


def _is_reliance(column: Column) -> bool:
    return (column.probe, column.measure) == ("frequency", _RELIANCE)


def _size(judgement: Judgement, column: Column) -> float | None:
    values = {name: estimate.value for name, estimate in judgement.estimates.items()}
    if not _is_reliance(column):
        return values.get(column.measure)
    sufficient, clean, removed = (values[name] for name in ("core_j", "clean_tpr", "removed_tpr"))
    if sufficient is None or clean is None or removed is None:
        return None
    return min(sufficient, clean - removed)


def _class_measures(result: ProbeResult, column: Column) -> list[Measure]:
    """A shortcut of frequencies is both sufficient and necessary, so the lesser counts."""
    measures = result.per_class.measures if result.per_class else result.measures
    if not _is_reliance(column):
        return [measures[column.measure]]
    lost = measures["recall_lost"]
    assert isinstance(lost, RelativeDrop)
    return [measures["core_j"], Contrast(plus=(lost.before,), minus=(lost.after,))]
