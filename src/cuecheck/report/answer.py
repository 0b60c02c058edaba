"""An audit in plain sentences: each probe's headline, the one answer, and the next command."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from cuecheck.core.hashing import fingerprint
from cuecheck.core.text import counted
from cuecheck.plugins import view_of
from cuecheck.report.numbers import VERDICT_ORDER, outcome, percent
from cuecheck.results import answer
from cuecheck.results.record import AuditRecord, ProbeResult, Shortcut
from cuecheck.results.views import Headline, NextStep
from cuecheck.stats.intervals import Estimate


def headlines(audit: AuditRecord) -> list[Headline]:
    """Returns every probe's headlines, worst first."""
    found = [
        replace(headline, probe=name)
        for name, result in audit.results.items()
        for headline in _probe_headlines(name, audit, result)
    ]
    return sorted(found, key=lambda headline: VERDICT_ORDER.index(headline.verdict))


def _probe_headlines(name: str, audit: AuditRecord, result: ProbeResult) -> Iterable[Headline]:
    verdict = outcome(result)
    if result.status != "ok":
        text = f"The {name} probe {'failed' if verdict == 'failed' else 'was skipped'}."
        return [Headline(verdict, text, result.reason or "")]
    view = view_of(name)
    if not result.allowed and (several := view.headlines(audit, result)):
        return several
    text, detail = view.sentences(audit, result)
    if result.allowed:
        text = f"You allowed what the {name} probe looks for, so it is only measured."
    elif verdict == "inconclusive" and audit.guessing:
        text, detail = f"The {name} probe cannot clear a model that may be guessing.", ""
    elif (
        verdict == "inconclusive" and not result.cannot_clear and (needed := images_needed(result))
    ):
        each = " a class" if result.too_small else ""
        detail += f" About {needed:,} more {audit.noun}s{each} would settle it."
    return [Headline(verdict, text, detail.strip())]


def images_needed(result: ProbeResult) -> int | None:
    """Returns enough images to settle most open classes. One on its tolerance never settles."""
    counts = [result.images_needed, *(j.images_needed for j in result.classes.values())]
    known = sorted(count for count in counts if count)
    return known[round(0.9 * (len(known) - 1))] if known else None


@dataclass(frozen=True)
class Answer:
    verdict: str
    sentence: str
    accuracy: str


@dataclass(frozen=True)
class Others:
    """The probes' headlines that no shortcut already tells."""

    unsettled: list[Headline]
    sensitivities: list[Headline]  # to cues that the images lack
    rest: list[Headline]
    skipped: list[Headline]


def model_name(audit: AuditRecord) -> str:
    return short_name(audit.subject.model.source, audit.subject.model.weights)


def short_name(given: str, weights: str | None) -> str:
    """Names a model by its file of weights if it has one, since architectures are shared."""
    kind, _, rest = given.rpartition(":")
    named = kind in ("timm", "torchvision", "hf", "builtin")
    source = given if named else f"{PurePath(kind).name}:{rest}" if kind else PurePath(rest).name
    if weights is None or weights in (source, "model.safetensors"):
        return source or given
    return f"{weights} ({source})"


def answer_of(audit: AuditRecord) -> Answer:
    """Returns the report's opening: the verdict, the gravest shortcut and the accuracy."""
    accuracy = f"It gets {_rate(audit.balanced_accuracy)} of these {audit.noun}s right"
    if abs((audit.accuracy.value or 0) - (audit.balanced_accuracy.value or 0)) > 0.01:
        accuracy = f"With classes weighted equally, it{accuracy.removeprefix('It')}"
    if audit.verdict is None:
        sentence = "This audit was saved before there was one answer. Repeat it to get one."
        return Answer("measured", sentence, f"{accuracy}.")
    used = [shortcut for shortcut in audit.shortcuts if shortcut.verdict == "relies"]
    if not used or audit.guessing:
        return Answer(audit.verdict, _without_reliance(audit), f"{accuracy}.")
    count = "a shortcut" if len(used) == 1 else f"{len(used)} shortcuts"
    first = used[0].sentence
    if first.startswith("The model "):
        first = f"It {first.removeprefix('The model ')}"
    lead = ":" if len(used) == 1 else ", and this is the gravest:"
    sentence = f"This model takes {count}{lead} {first[0].lower()}{first[1:]}"
    if (left := used[0].accuracy_without).value is None:
        return Answer(audit.verdict, sentence, f"{accuracy}, but that flatters it.")
    if (left.value or 0) >= (audit.balanced_accuracy.value or 0):
        rest = "That does not fall once the cue is evened out, but the answers follow the cue"
        return Answer(audit.verdict, sentence, f"{accuracy}. {rest}.")
    rest = f"Where that cue does not give the class away, expect at most {_rate(left)}"
    return Answer(audit.verdict, sentence, f"{accuracy}. {rest}.")


def _without_reliance(audit: AuditRecord) -> str:
    if audit.guessing:
        return "This model's accuracy cannot be told from guessing, so it cannot be judged."
    if answer.mostly_skipped(len(audit.images.skipped), audit.images.used):
        return "Most of the images could not be read, so this model cannot be judged."
    if not answer.judged(audit):
        return "No test that gives a verdict ran, so this model was not judged."
    if audit.shortcuts:
        first = audit.shortcuts[0].sentence
        return f"The model was not seen to take a shortcut, but the data offers one. {first}"
    if not (unsettled := answer.unsettled(audit)):
        named = {*audit.environment.given_probes}
        only = f" Only these tests ran: {', '.join(answer.judged(audit))}."
        flagged = " It is sensitive to a cue that is no shortcut here." * bool(
            answer.sensitivities(audit)
        )
        whole = not named or named & {"default", "all"}
        return f"No shortcut was found in this model.{'' if whole else only}{flagged}"
    if audit.failed_probes():
        return "No shortcut was found, but a test failed, so one cannot be ruled out."
    needed = max((images_needed(audit.results[name]) or 0 for name in unsettled), default=0)
    each = " a class" * any(audit.results[name].too_small for name in unsettled)
    each += ", from new units," * (audit.subject.data.units < audit.images.used)
    more = f" About {needed:,} more {audit.noun}s{each} would settle it." if needed else ""
    return f"No shortcut was found, but one cannot be ruled out yet.{more}"


def _rate(estimate: Estimate) -> str:
    return f"{percent(estimate.value)} ({percent(estimate.low)} to {percent(estimate.high)})"


def consequence(shortcut: Shortcut) -> str:
    """Says what equalising the shortcut does to the answers and to the accuracy."""
    left = shortcut.accuracy_without
    if not shortcut.edited:
        unknown = left.value is None
        return (
            "" if unknown else f"Once it no longer gives the class away, accuracy is {_rate(left)}."
        )
    return (
        f"When {shortcut.change}, {shortcut.changed:,} of {counted(shortcut.edited, 'answer')} "
        f"change{'s' * (shortcut.changed == 1)}, and accuracy is {_rate(left)}."
    )


def symptoms(shortcut: Shortcut) -> str:
    """Says which other probes' findings the shortcut explains."""
    if not shortcut.symptoms:
        return ""
    *most, last = shortcut.symptoms
    tests = f"{', '.join(most)} and {last} tests" if most else f"{last} test"
    return f"This also explains what the {tests} found: that goes when this cue is evened out."


def others(audit: AuditRecord) -> Others:
    """Sorts the headlines that no shortcut already tells into the report's lists."""
    told = {name for one in audit.shortcuts for name in (one.probe, *one.symptoms)}
    found = Others([], [], [], [])
    sensitive = answer.sensitivities(audit)
    # A probe that flags one class may leave another open.
    partly = [one.probe for one in audit.shortcuts if audit.results[one.probe].verdict == "relies"]
    open_probes = [*answer.unsettled(audit), *partly]
    for line in headlines(audit):
        if line.verdict == "skipped":
            found.skipped.append(line)
        elif line.probe in open_probes and (
            line.verdict in ("inconclusive", "failed")
            or (line.verdict == "relies" and line.probe not in told)
        ):
            found.unsettled.append(line)
        elif line.probe in sensitive and line.verdict == "relies":
            found.sensitivities.append(line)
        elif line.probe not in told:
            found.rest.append(line)
    return found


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
