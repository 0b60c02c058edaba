"""What an audit prints as each probe ends, before the findings are folded into one answer."""

from collections.abc import Sequence

from cuecheck.probing.binding import Bound
from cuecheck.probing.probe import CLASSES, Cause
from cuecheck.report.numbers import outcome, quoted
from cuecheck.results.record import ProbeResult


def finding_line(name: str, result: ProbeResult, causes: Sequence[Cause], bound: Bound) -> str:
    """The probe's verdict, and in words the first shortcut that it found."""
    verdict, words = outcome(result), ""
    if verdict == "relies" and not result.in_data:
        verdict, words = "sensitive", "That cue is no shortcut in these images."
    elif cause := next((one for one in causes if one.verdict == "relies"), None):
        titles, names = bound.subject.class_titles(), bound.data.class_names
        classes = [titles.get(names[label], names[label]) for label in cause.labels]
        words = cause.sentence.replace(CLASSES, quoted(classes) if classes else "")
    return f"{'Found':<11}{name}: {verdict}. {words}".rstrip()
