"""The command to run after an audit."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cuecheck.core.hashing import fingerprint
from cuecheck.report import slices
from cuecheck.report.numbers import worst_first
from cuecheck.report.replication import next_fix
from cuecheck.results import answer
from cuecheck.results.record import AuditRecord

_MOST_CLASSES_NAMED = 20


@dataclass(frozen=True)
class NextStep:
    advice: str
    command: str


def next_step(audit: AuditRecord) -> NextStep:
    if fix := next_fix(audit):
        return NextStep(*fix)
    if audit.guessing and (few := answer.guessing_advice(audit)) != answer.GUESSING_CAUSES:
        return NextStep(few, _command(audit, "more", {}, {}))
    if any(warning.startswith("Accuracy") for warning in audit.warnings):
        return NextStep(
            "Mend the accuracy first: the warning lists the likely causes. To rule out the class "
            "order, list the model's classes in output order, one a line, in classes.txt.",
            _command(audit, "with-classes", {}, {"classes": "classes.txt"}),
        )
    if failed := sorted(audit.failed_probes()):
        return NextStep(
            "Run what failed again, at full precision.",
            _command(audit, "again", {}, {"precision": "fp32"}, failed),
        )
    if fix := slices.next_fix(audit, lambda: _command(audit, "slices", {}, {}, ["slices"])):
        return NextStep(*fix)
    flagged, unsettled = audit.probes_with(["relies"]), answer.unsettled(audit)
    if "randomise" in audit.results and (
        flagged == ["randomise"] or "coordinates" in audit.results["randomise"].details
    ):
        return _after_randomise(audit)
    if "backdoor" in flagged:
        target = audit.results["backdoor"].details["target"]
        return NextStep(
            f"Look for the trigger in the training images labelled “{target}”, remove those that "
            "carry it, and train again. Then test the new model for that target.",
            _command(audit, "retrained", {"backdoor.target": target}, {}, ["backdoor"]),
        )
    if flagged and (audit.verdict == "relies" or not (audit.shortcuts or unsettled)):
        return _mitigation(audit, flagged)
    if audit.shortcuts:
        return NextStep(
            "Test the model on images in which that cue does not go with the class, such as those "
            "from another source. Put them in place of OTHER_IMAGES.",
            _command(audit, "elsewhere", {}, {}, data="OTHER_IMAGES"),
        )
    if unsettled == ["frequency"]:
        return _after_frequency(audit)
    if "background" in unsettled and audit.results["background"].details["proxy"]:
        return NextStep(
            "The border only stands in for the background. Settle it with masks of the objects.",
            _command(audit, "masks", {"background.masks": "automatic"}, {}, ["background"]),
        )
    if doubted := [name for name in unsettled if audit.results[name].cannot_clear]:
        return NextStep(
            f"Mend what the warning under {doubted[0]} names, then run it again.",
            _command(audit, "mended", {}, {}, doubted),
        )
    if unsettled:
        more = {}
        if "colour" in unsettled:
            more["colour.other_images"] = 5 * audit.plan.probes["colour"].settings["other_images"]
        return NextStep(
            "Add images, then run the tests that are not settled.",
            _command(audit, "unsettled", more, {}, unsettled),
        )
    if list(audit.plan.probes) == ["frequency"] and not audit.results["frequency"].allowed:
        return _after_frequency(audit)
    if not {"attacks", "corruptions"} <= audit.plan.probes.keys():
        return NextStep(
            "These tests found nothing to mend. To go further, run every probe.",
            _command(audit, "all", {}, {}, ["all"]),
        )
    return NextStep(
        "Nothing was found to mend. For more assurance, repeat the audit with other draws.",
        _command(audit, "again", {}, {"seed": audit.plan.seed + 1}),
    )


def _mitigation(audit: AuditRecord, flagged: Sequence[str]) -> NextStep:
    """`mitigate` with this audit's model, images and settings."""
    cue = audit.shortcuts[0].probe if audit.verdict == "relies" else flagged[0]
    advice = "Retrain the model against it, and compare the result with plain retraining."
    allow = f"If the cue is a fair one for this task, audit with --allow {cue} instead."
    settings = {k: v for k, v in audit.environment.given_settings.items() if v is not None}
    probes = audit.environment.given_probes
    if (command := audit.environment.command) is None:
        extras: dict[str, Any] = {
            "probes": probes,
            "settings": settings,
            "allow": audit.plan.allowed,
        }
        extras["no_images"] = not audit.pictured
        arguments = "".join(f", {name}={value!r}" for name, value in extras.items() if value)
        call = f"cuecheck.mitigate(model, train, test=data{arguments})"
        return NextStep(f"{advice} {allow}", call)
    model, data, *options = (word for word in command[2:] if word != "--only-present-classes")
    if "--split" in options:  # then the other splits lie beside it
        del options[options.index("--split") : options.index("--split") + 2]
        images = [data]
    elif train := audit.subject.data.training:
        images = [train, "--test", data]
    else:
        images = ["TRAINING_IMAGES", "--test", data]
        advice += " Put your training images in place of TRAINING_IMAGES."
    words = ["cuecheck", "mitigate", model, *images, *options, *_choices(probes, settings)]
    return NextStep(f"{advice} {allow}", shlex.join(words))


def _choices(probes: Sequence[str], settings: Mapping[str, Any]) -> list[str]:
    words = [word for name in probes for word in ("--probe", name)]
    for name, value in settings.items():
        words += ["--set", f"{name}={','.join(value) if isinstance(value, list) else value}"]
    return words


def _after_randomise(audit: AuditRecord) -> NextStep:
    advice = (
        "If that part is legitimate for this task, add --allow randomise. Otherwise confirm it "
        "with fresh shuffles, then train on data in which it varies apart from the label."
        if audit.results["randomise"].verdict == "relies"
        else "For more assurance, repeat it with fresh shuffles."
    )
    fresh = {"seed": audit.plan.seed + 1}
    return NextStep(advice, _command(audit, "confirm", {}, fresh, ["randomise"]))


def _after_frequency(audit: AuditRecord) -> NextStep:
    frequency, alone = audit.results["frequency"], ["frequency"]
    used, fresh = audit.plan.probes["frequency"].settings, {"seed": audit.plan.seed + 1}
    outputs = {match.name: str(match.output) for match in audit.subject.classes}
    suspects = [
        outputs[name] if "," in name else name
        for name, judgement in worst_first(frequency)
        if judgement.verdict == frequency.verdict
    ]
    changes: dict[str, Any] = {"frequency.classes": suspects[:_MOST_CLASSES_NAMED]}
    if frequency.verdict == "inconclusive":
        changes["frequency.other_images"] = 5 * used["other_images"]
        return NextStep(
            "Add images of the unsettled classes, then test those classes alone.",
            _command(audit, "unsettled", changes, fresh, alone),
        )
    return NextStep(
        "Nothing was flagged. For more assurance, search three times as long.",
        _command(audit, "longer", {"frequency.steps": 3 * used["steps"]}, fresh, alone),
    )


def _command(
    audit: AuditRecord,
    purpose: str,
    changes: Mapping[str, Any],
    options: Mapping[str, Any],
    probes: Sequence[str] | None = None,
    data: str | None = None,
) -> str:
    """This audit again with other settings and options, into a folder that no other would use."""
    given = {**audit.environment.given_settings, **changes}
    settings = {
        name: value
        for name, value in given.items()
        if value is not None and (not probes or "all" in probes or name.split(".")[0] in probes)
    }
    probes = list(probes or audit.environment.given_probes)
    options = {"seed": audit.plan.seed, **options}
    tag = fingerprint(audit.subject.model_dump(mode="json"), settings, options, probes)[:4]
    options["out"] = f"cuecheck-audit-{purpose}-{tag}"
    if audit.environment.command is None:
        if audit.subject.only_present_classes:
            options["only_present_classes"] = True
        if audit.images.skipped:
            options["skip_unreadable"] = True
        extras = {
            "probes": probes,
            "allow": audit.plan.allowed,
            "no_images": not audit.pictured,
        }
        options |= {name: value for name, value in extras.items() if value}
        hint = "  # with the model's class_names mended" if options.pop("classes", None) else ""
        arguments = "".join(f", {name}={value!r}" for name, value in options.items())
        return f"cuecheck.audit(model, {data or 'data'}, settings={settings!r}{arguments}){hint}"
    words = [*audit.environment.command, *_choices(probes, settings)]
    words[3] = data or words[3]
    for name, value in options.items():
        if f"--{name}" in words:
            words[words.index(f"--{name}") + 1] = str(value)
        else:
            words += [f"--{name}", str(value)]
    return shlex.join(words)
