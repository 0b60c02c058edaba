"""The command to run after an audit."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from cuecheck.core.hashing import fingerprint
from cuecheck.plugins import view_of
from cuecheck.results import answer
from cuecheck.results.record import AuditRecord
from cuecheck.results.views import NextStep


def next_step(audit: AuditRecord) -> NextStep:
    """The most useful thing to do next: mend the run, fix a shortcut, or test further."""
    ran = [(view_of(name), r) for name, r in audit.results.items() if r.status == "ok"]
    fixes = [fix for view, result in ran if (fix := view.fix(audit, result))]
    if any(fix.explains_low_accuracy for fix in fixes) and not audit.failed_probes():
        return fixes[0]
    if audit.guessing and (few := answer.guessing_advice(audit)) != answer.GUESSING_CAUSES:
        return NextStep(few, audit_again(audit, "more", {}, {}))
    if any(warning.startswith("Accuracy") for warning in audit.warnings):
        return NextStep(
            "Mend the accuracy first: the warning lists the likely causes. To rule out the class "
            "order, list the model's classes in output order, one a line, in classes.txt.",
            audit_again(audit, "with-classes", {}, {"classes": "classes.txt"}),
        )
    if failed := sorted(audit.failed_probes()):
        return NextStep(
            "Run what failed again, at full precision.",
            audit_again(audit, "again", {}, {"precision": "fp32"}, failed),
        )
    if fixes:
        return fixes[0]
    flagged, unsettled = audit.probes_with(["relies"]), answer.unsettled(audit)
    if flagged and (audit.verdict == "relies" or not (audit.shortcuts or unsettled)):
        return _mitigation(audit, flagged)
    if audit.shortcuts:
        return NextStep(
            "Test the model on images in which that cue does not go with the class, such as those "
            "from another source. Put them in place of OTHER_IMAGES.",
            audit_again(audit, "elsewhere", {}, {}, data="OTHER_IMAGES"),
        )
    if more := next(filter(None, (view.follow_up(audit, result) for view, result in ran)), None):
        return more
    if doubted := [name for name in unsettled if audit.results[name].cannot_clear]:
        return NextStep(
            f"Mend what the warning under {doubted[0]} names, then run it again.",
            audit_again(audit, "mended", {}, {}, doubted),
        )
    if unsettled:
        raised = {
            f"{name}.{setting}": value
            for name in unsettled
            for setting, value in view_of(name).to_settle(audit.plan.probes[name].settings).items()
        }
        return NextStep(
            "Add images, then run the tests that are not settled.",
            audit_again(audit, "unsettled", raised, {}, unsettled),
        )
    if "all" not in audit.environment.given_probes:
        return NextStep(
            "These tests found nothing to mend. To go further, run every probe.",
            audit_again(audit, "all", {}, {}, ["all"]),
        )
    return NextStep(
        "Nothing was found to mend. For more assurance, repeat the audit with other draws.",
        audit_again(audit, "again", {}, {"seed": audit.plan.seed + 1}),
    )


def _mitigation(audit: AuditRecord, flagged: Sequence[str]) -> NextStep:
    """Suggests `mitigate` with this audit's model, images and settings."""
    cue = audit.shortcuts[0].probe if audit.verdict == "relies" else flagged[0]
    if audit.verdict == "relies" and "allowed" in audit.plan.probes[cue].settings:
        cue = f"{cue}:{audit.shortcuts[0].kind}"  # that one finding, and not all of the probe's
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


def audit_again(
    audit: AuditRecord,
    purpose: str,
    changes: Mapping[str, Any],
    options: Mapping[str, Any],
    probes: Sequence[str] | None = None,
    data: str | None = None,
) -> str:
    """Spells out this audit with other settings and options, into a folder of its own."""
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
