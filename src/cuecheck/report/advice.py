"""The command to run after an audit."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cuecheck.core.hashing import fingerprint
from cuecheck.report.numbers import worst_first
from cuecheck.results.record import AuditRecord

_MOST_CLASSES_NAMED = 20


@dataclass(frozen=True)
class NextStep:
    advice: str
    command: str


def next_step(audit: AuditRecord) -> NextStep:
    if any(warning.startswith("Accuracy") for warning in audit.warnings):
        return NextStep(
            "Mend the accuracy first: the warning lists the likely causes. To rule out the class "
            "order, list the model's classes in output order, one a line, in classes.txt.",
            _command(audit, "with-classes", {}, {"classes": "classes.txt"}),
        )
    frequency = audit.results.get("frequency")
    if frequency is None or audit.failed_probes():
        return NextStep(
            "Run every probe, at full precision.",
            _command(audit, "again", {}, {"precision": "fp32"}),
        )
    used, fresh = audit.plan.probes["frequency"].settings, {"seed": audit.plan.seed + 1}
    outputs = {match.name: str(match.output) for match in audit.subject.classes}
    suspects = [
        outputs[name] if "," in name else name
        for name, judgement in worst_first(frequency)
        if judgement.verdict == frequency.verdict
    ]
    changes: dict[str, Any] = {"frequency.classes": suspects[:_MOST_CLASSES_NAMED]}
    if frequency.verdict == "relies":
        return NextStep(
            "Confirm it with a fresh split and search. Then look in the training images for what "
            "puts those frequencies into that class alone: a camera, a resize, a compression.",
            _command(audit, "confirm", changes, fresh),
        )
    if frequency.verdict == "inconclusive":
        changes["frequency.other_images"] = 5 * used["other_images"]
        return NextStep(
            "Add images of the unsettled classes, then test those classes alone.",
            _command(audit, "unsettled", changes, fresh),
        )
    return NextStep(
        "Nothing here needs mending. For more assurance, search three times as long.",
        _command(audit, "longer", {"frequency.steps": 3 * used["steps"]}, fresh),
    )


def _command(
    audit: AuditRecord, purpose: str, changes: Mapping[str, Any], options: Mapping[str, Any]
) -> str:
    """This audit again with other settings and options, into a folder that no other would use."""
    given = {**audit.environment.given_settings, **changes}
    settings = {name: value for name, value in given.items() if value is not None}
    options = {"seed": audit.plan.seed, **options}
    tag = fingerprint(audit.subject.model_dump(mode="json"), settings, options)[:4]
    options["out"] = f"cuecheck-audit-{purpose}-{tag}"
    if audit.environment.command is None:
        if audit.subject.only_present_classes:
            options["only_present_classes"] = True
        if audit.images.skipped:
            options["skip_unreadable"] = True
        hint = "  # with the model's class_names mended" if options.pop("classes", None) else ""
        arguments = "".join(f", {name}={value!r}" for name, value in options.items())
        return f"cuecheck.audit(model, data, settings={settings!r}{arguments}){hint}"
    words = list(audit.environment.command)
    for name, value in settings.items():
        words += ["--set", f"{name}={','.join(value) if isinstance(value, list) else value}"]
    for name, value in options.items():
        if f"--{name}" in words:
            words[words.index(f"--{name}") + 1] = str(value)
        else:
            words += [f"--{name}", str(value)]
    return shlex.join(words)
