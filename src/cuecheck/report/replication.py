"""The `replication` probe's finding in plain words."""

from cuecheck.core.text import counted
from cuecheck.report.numbers import percent, points, quoted
from cuecheck.results.record import AuditRecord, ProbeResult

_RETRAIN = "cuecheck mitigate --remedy group-dro --set train.layers=all"
# For each outcome: the headline, and what to do. {} names the attributes.
_WORDS = {
    "works": (
        "A head-only fix can work: the head leans on {}, but the features hold the class. "
        "Use the remedy dfr.",
        "Run cuecheck mitigate --remedy dfr, on training images that have these attributes.",
    ),
    "helps": (
        "A head-only fix helps against {}, but may leave most errors. Try the remedy dfr.",
        f"If that is not enough, retrain the backbone: {_RETRAIN}.",
    ),
    "fails": (
        "A head-only fix will not work: the model leans on {}, and a new head finds little else "
        "in its features. Retrain it with the remedy group-dro.",
        f"Run {_RETRAIN}, on training images that have these attributes.",
    ),
    "unneeded": ("No fix is called for: accuracy was not found to depend on {}.", ""),
    "unsettled": (
        "It is not settled whether a head-only fix would help against {}.",
        "Add images to the smallest groups.",
    ),
    "allowed": ("No fix is called for: the model leans on {}, which you allowed.", ""),
}


def sentences(audit: AuditRecord, result: ProbeResult) -> tuple[str, str]:
    details, found = result.details, result.estimates
    named = details["leans_on"] or details["attributes"]
    unwanted = [name for name in named if name not in audit.plan.allowed]
    excused = details["leans_on"] and not unwanted
    headline, advice = _WORDS["allowed" if excused else details["head_fix"]]
    refit = (
        f"With groups weighted equally, the model's head gets "
        f"{percent(found['own_accuracy'].value)} right and a refitted one "
        f"{percent(found['refit_accuracy'].value)}, a gain of {points(found['gain'])}."
    )
    detail = " ".join(filter(None, [_counted(result), refit, advice]))
    return headline.format(quoted(unwanted or named)), detail


def _counted(result: ProbeResult) -> str:
    if (counts := result.details["counts"]) is None:
        return ""
    each = (f"{own['features']:,} for “{name}”" for name, own in counts["attributes"].items())
    return (
        f"Of {counted(result.details['features'], 'feature')}, the count is "
        f"{counts['label']['features']:,} for the class and {', '.join(each)}."
    )
