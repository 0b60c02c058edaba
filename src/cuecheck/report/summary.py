"""What an audit found, in plain sentences."""

from collections.abc import Iterable
from dataclasses import replace

from cuecheck.report import frequency
from cuecheck.report.numbers import VERDICT_ORDER, Headline, outcome
from cuecheck.report.sentences import SENTENCES
from cuecheck.report.views import VIEWS
from cuecheck.results.record import AuditRecord, ProbeResult

_PLAIN = {
    "relies": "The model relies on {}.",
    "inconclusive": "It is not settled whether the model relies on {}.",
    "clear": "No reliance on {} was found.",
    "measured": "The effect of {} was measured.",
}


def headlines(audit: AuditRecord) -> list[Headline]:
    """Worst first."""
    found = [
        replace(headline, probe=name)
        for name, result in audit.results.items()
        for headline in _of(name, audit, result)
    ]
    return sorted(found, key=lambda headline: VERDICT_ORDER.index(headline.verdict))


def _of(name: str, audit: AuditRecord, result: ProbeResult) -> Iterable[Headline]:
    verdict = outcome(result)
    if result.status != "ok":
        text = f"The {name} probe {'failed' if verdict == 'failed' else 'was skipped'}."
        return [Headline(verdict, text, result.reason or "")]
    if name == "frequency" and not result.allowed:
        return frequency.headlines(audit, result)
    text, detail = _PLAIN[verdict].format(result.cue), ""
    if name in VIEWS:
        text, detail = VIEWS[name].headline(audit, result)
    elif name in SENTENCES:
        text, detail = SENTENCES[name](audit, result)
    if result.allowed:
        text = f"You allowed what the {name} probe looks for, so it is only measured."
    elif verdict == "inconclusive" and audit.guessing:
        text, detail = f"The {name} probe cannot clear a model that may be guessing.", ""
    elif (
        verdict == "inconclusive" and not result.cannot_clear and (needed := images_needed(result))
    ):
        each = " a class" if result.details.get("too_small") else ""
        detail += f" About {needed:,} more {audit.noun}s{each} would settle it."
    return [Headline(verdict, text, detail.strip())]


def images_needed(result: ProbeResult) -> int | None:
    """Enough for most of what is open. A value that sits on its tolerance is never settled."""
    counts = [result.images_needed, *(j.images_needed for j in result.classes.values())]
    known = sorted(count for count in counts if count)
    return known[round(0.9 * (len(known) - 1))] if known else None
