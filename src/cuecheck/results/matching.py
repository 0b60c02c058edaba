"""Whether two audits measured the same thing in the same way."""

from collections.abc import Iterator, Mapping, Sequence

from cuecheck.core.errors import InputError
from cuecheck.results.record import AuditRecord

# Defaults that follow the model: its input size, and whether it gives gradients.
_SETTLED_BY_MODEL = {
    f"frequency.{name}" for name in ("steps", "coverage", "search_images", "patch")
} | {f"{probe}.thorough" for probe in ("artefacts", "background", "colour", "frequency", "texture")}
_AUTO_SEARCHES = ("gradient", "surrogate")
_OF_EACH_MODEL = ("shift.masks",)  # its own audit, for curves that are not compared
_SIZED_INPUTS = ("ink", "masks", "donors")  # drawn, or left out, at the model's input size


def require_matching(audits: Mapping[str, Sequence[AuditRecord]], baseline: str, kind: str) -> None:
    """`kind` names the audits in the message."""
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
    a, b = one.plan.probes[probe], other.plan.probes[probe]
    if a.revision != b.revision:
        yield f"the {probe} probe has revision {a.revision} in one and {b.revision} in the other"
    given = one.environment.given_settings.keys() | other.environment.given_settings.keys()
    for name in sorted(a.settings.keys() & b.settings.keys()):
        key, values = f"{probe}.{name}", (a.settings[name], b.settings[name])
        # A file may move, so its content decides. `background.masks` only shares an input's name.
        inputs = name, name.removesuffix("s")
        prints = [{v for k, v in p.files.items() if k.partition(":")[0] in inputs} for p in (a, b)]
        excused = (
            (bool(prints[0]) and prints[0] == prints[1] and key != "background.masks")
            or key in _OF_EACH_MODEL
            or (key in _SETTLED_BY_MODEL and key not in given)
            or (key == "frequency.search" and all(value in _AUTO_SEARCHES for value in values))
        )
        if values[0] != values[1] and not excused:
            yield f"{key} is {values[0]} in one and {values[1]} in the other"
    resized = one.subject.model.preprocessing.size != other.subject.model.preprocessing.size
    redrawn = resized or one.plan.seed != other.plan.seed
    for name in sorted(a.files.keys() | b.files.keys()):
        sized = redrawn and name.partition(":")[0] in _SIZED_INPUTS
        # Another seed sets other training images aside for validation.
        excused = (
            sized
            or f"{probe}.{name}" in _OF_EACH_MODEL
            or (name == "train" and one.plan.seed != other.plan.seed)
        )
        if a.files.get(name) != b.files.get(name) and not excused:
            yield f"the {probe} probe's input '{name}' differs"
