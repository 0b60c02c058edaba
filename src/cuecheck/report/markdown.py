"""`summary.md`: the answer in a few lines, for a pull request or a CI job's summary."""

import re

from cuecheck.core.paths import shareable
from cuecheck.core.text import FILES, counted, harmless
from cuecheck.report import answer
from cuecheck.report.advice import next_step
from cuecheck.results.record import AuditRecord

_MARKS = {"relies": "▲", "inconclusive": "?", "clear": "✓"}
_MOST = 5


def summary(audit: AuditRecord) -> str:
    top, others, step = answer.answer_of(audit), answer.others(audit), next_step(audit)
    name = _text(answer.model_name(audit))
    blocks = [
        f"### {_MARKS[top.verdict]} Cuecheck: {name}, `{top.verdict}`",
        f"**{_text(top.sentence)}**",
        f"{top.accuracy} It was tested on {counted(audit.images.used, audit.noun)}.",
        *(f"> Warning: {_text(warning.partition(FILES)[0])}" for warning in audit.warnings),
    ]
    items = [
        f"`{one.verdict}`: "
        + _text(
            " ".join((one.sentence, one.evidence, answer.consequence(one), answer.symptoms(one)))
        )
        for one in audit.shortcuts[:_MOST]
    ]
    items += [f"`{line.verdict}`: {_text(line.text)}" for line in others.unsettled[:_MOST]]
    items += [f"Not in these images: {_text(line.text)}" for line in others.sensitivities]
    if items:
        blocks.append("\n".join(f"- {item}" for item in items))
    blocks += [f"Next: {_text(step.advice)}", f"    {harmless(shareable(step.command))}"]
    return "\n\n".join(blocks) + "\n"


def _text(words: str) -> str:
    """Users' names for files and classes must not become markup, links or mentions."""
    plain = harmless(" ".join(shareable(words).split()))
    escaped = re.sub(r"[\\`*_\[\]<>|#~&$]", r"\\\g<0>", plain)
    return escaped.replace("@", "@\N{ZERO WIDTH SPACE}")
