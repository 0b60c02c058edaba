"""What an audit found and what to do next, in plain sentences."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cuecheck.core.text import counted
from cuecheck.report.numbers import VERDICT_ORDER, decimal, outcome, percent, worst_first
from cuecheck.results.record import AuditRecord, Judgement, ProbeResult

_SPELLED_OUT = 5  # classes that get a sentence of their own
_SAME_QUESTION = ("tolerance", "core_coverage", "skip_small_classes")


@dataclass(frozen=True)
class Headline:
    verdict: str
    text: str
    detail: str = ""


@dataclass(frozen=True)
class NextStep:
    advice: str
    command: str


def headlines(audit: AuditRecord) -> list[Headline]:
    """Worst first."""
    found: list[Headline] = []
    for name, result in audit.results.items():
        if result.status != "ok":
            text = f"The {name} probe {'failed' if result.status == 'failed' else 'was skipped'}."
            found.append(Headline(result.status, text, result.reason or ""))
        elif name == "frequency":
            found += _frequency_headlines(result, audit.class_titles())
        else:
            text = {
                "relies": "The model relies on {}.",
                "inconclusive": "It is not settled whether the model relies on {}.",
                "clear": "No reliance on {} was found.",
                "measured": "The effect of {} was measured.",
            }[outcome(result)]
            found.append(Headline(outcome(result), text.format(result.cue)))
    return sorted(found, key=lambda headline: VERDICT_ORDER.index(headline.verdict))


def _frequency_headlines(result: ProbeResult, titles: Mapping[str, str]) -> Iterator[Headline]:
    share = percent(result.details["core_coverage"])
    ranked = [(titles[name], judgement) for name, judgement in worst_first(result)]
    relies, unsettled, clear = (
        [item for item in ranked if item[1].verdict == verdict]
        for verdict in ("relies", "inconclusive", "clear")
    )
    for title, judgement in relies[:_SPELLED_OUT]:
        text = f"The model recognises “{title}” from {share} of the spatial frequencies."
        yield Headline("relies", text, _evidence(judgement))
    if rest := relies[_SPELLED_OUT:]:
        yield Headline(
            "relies", f"So it does for {counted(len(rest), 'more class')}.", _names(rest)
        )
    if unsettled:
        needed = [j.images_needed for _, j in unsettled if j.images_needed]
        more = f" The nearest needs about {min(needed):,} more held-out images." if needed else ""
        text = f"It is not settled whether {counted(len(unsettled), 'class')} can be recognised"
        yield Headline(
            "inconclusive", f"{text} from a few frequencies.", f"{_names(unsettled)}{more}"
        )
    if clear:
        which = "any of the" if len(clear) == len(ranked) > 1 else "the other"
        where = f"{which} {len(clear):,} classes tested." if len(clear) > 1 else _names(clear)
        yield Headline(
            "clear",
            f"No frequency shortcut was found in {where}",
            f"The search found no {share} of the frequencies that both suffice for such a class "
            "and cannot be done without. Other kinds of shortcut are not ruled out.",
        )
    if left_out := result.details["left_out"]:
        text = f"Too few images to test {counted(len(left_out), 'class')}."
        yield Headline("skipped", text, _names([(titles[name], None) for name in left_out]))


def _evidence(judgement: Judgement) -> str:
    rate = {name: percent(estimate.value) for name, estimate in judgement.estimates.items()}
    text = (
        f"Shown only those, it gives that answer for {rate['core_tpr']} of the class's images and "
        f"{rate['core_fpr']} of the others. Without them, recall falls from {rate['clean_tpr']} "
        f"to {rate['removed_tpr']}."
    )
    if (judgement.estimates["core_j_over_low_pass"].low or 0) <= 0:
        text += " A plain blur does about as well, so the cue may be coarse shape or colour."
    if (wrong := judgement.estimates["wrong_label_j"]).low and wrong.low > 0.5:
        text += (
            f" A search for a wrong label also scored {decimal(wrong.value)}, "
            "so filters steer this model easily."
        )
    return text


def _names(items: list[tuple[str, Any]]) -> str:
    more = f", and {len(items) - 10} more" if len(items) > 10 else ""
    return ", ".join(f"“{title}”" for title, _ in items[:10]) + f"{more}."


def next_step(audit: AuditRecord) -> NextStep:
    results, seed = audit.results, audit.plan.seed
    if any(warning.startswith("Accuracy") for warning in audit.warnings):
        return NextStep(
            "Mend the accuracy first. Start by listing the model's classes in output order, one a "
            "line, in classes.txt; then check the normalisation.",
            _command(audit, {}, seed, "with-classes", ["--classes", "classes.txt"]),
        )
    frequency = results.get("frequency")
    if frequency is None or any(result.status == "failed" for result in results.values()):
        return NextStep(
            "Run every probe, at full precision.",
            _command(audit, {}, seed, "again", ["--precision", "fp32"]),
        )
    used = audit.plan.probes["frequency"].settings
    settings = {name: used[name] for name in _SAME_QUESTION if used[name] not in (0.5, 0.02, False)}
    suspects = [name for name, j in worst_first(frequency) if j.verdict == frequency.verdict][:20]
    outputs = {match.name: str(match.output) for match in audit.subject.classes}
    named = ",".join(outputs[name] if "," in name else name for name in suspects)
    if frequency.verdict == "relies":
        advice = (
            "Confirm it with a fresh split and search. Then look in the training images for what "
            "puts those frequencies into that class alone: a camera, a resize, a compression."
        )
        return NextStep(
            advice, _command(audit, {**settings, "classes": named}, seed + 1, "confirm")
        )
    if frequency.verdict == "inconclusive":
        advice = (
            "Add images of the unsettled classes if you can, and test only those, which also "
            "narrows the corrected intervals."
        )
        settings |= {"classes": named, "other_images": 5 * used["other_images"]}
        return NextStep(advice, _command(audit, settings, seed + 1, "unsettled"))
    if used["classes"]:
        settings["classes"] = ",".join(used["classes"])
    return NextStep(
        "Nothing here needs mending. For more assurance, search three times as long.",
        _command(audit, {**settings, "steps": 3 * used["steps"]}, seed + 1, "longer"),
    )


def _command(
    audit: AuditRecord, settings: Mapping[str, Any], seed: int, out: str, extra: Sequence[str] = ()
) -> str:
    dotted = {f"frequency.{name}": value for name, value in settings.items()}
    out = f"cuecheck-audit-{out}-{seed}"
    if audit.environment.command is None:
        hint = f"  # with {extra[0].lstrip('-')} = {extra[1]!r}" if extra else ""
        return f"cuecheck.audit(model, data, settings={dotted!r}, seed={seed}, out={out!r}){hint}"
    sets = [word for name, value in dotted.items() for word in ("--set", f"{name}={value}")]
    return shlex.join(
        [*audit.environment.command, *extra, *sets, "--seed", str(seed), "--out", out]
    )
