"""The `replication` probe's finding in plain words."""

import shlex

from cuecheck.core.text import counted
from cuecheck.report.numbers import percent, points, quoted
from cuecheck.results.record import AuditRecord, ProbeResult

# {} names the attributes.
_HEADLINES = {
    "works": "A head-only fix can work: the head leans on {}, but the features hold the class. "
    "Use the remedy dfr.",
    "helps": "A head-only fix helps against {}, but may leave most errors. Try the remedy dfr, "
    "and then group-dro on all layers.",
    "fails": "A head-only fix will not work: the model leans on {}, and a new head finds little "
    "else in its features. Retrain all layers with the remedy group-dro.",
    "unneeded": "No fix is called for: accuracy was not found to depend on {}.",
    "unsettled": "It is not settled whether a head-only fix would help against {}. Add images to "
    "the smallest groups.",
    "allowed": "No fix is called for: the model leans on {}, which you allowed.",
}
_REMEDIES = {"works": "dfr", "helps": "dfr", "fails": "group-dro"}


def sentences(audit: AuditRecord, result: ProbeResult) -> tuple[str, str]:
    (outcome, names), found = _outcome(audit, result), result.estimates
    return _HEADLINES[outcome].format(quoted(names)), (
        f"{_counted(result)} With groups weighted equally, the model's head gets "
        f"{percent(found['own_accuracy'].value)} right and a refitted one "
        f"{percent(found['refit_accuracy'].value)}, a gain of {points(found['gain'])}."
    )


def next_fix(audit: AuditRecord) -> tuple[str, str] | None:
    """Advice and a command, if the probe names a remedy and nothing is more urgent."""
    result = audit.results.get("replication")
    urgent = audit.failed_probes() or "backdoor" in audit.probes_with(["relies"])
    if urgent or result is None or result.status != "ok" or result.allowed:
        return None
    outcome, names = _outcome(audit, result)
    if (remedy := _REMEDIES.get(outcome)) is None:
        return None
    whole, allowed = outcome == "fails", audit.plan.allowed
    if audit.environment.command is None:
        command = (
            f"cuecheck.mitigate(model, train, test=data, remedies=[{remedy!r}]"
            + (", settings={'train.layers': 'all'}" if whole else "")
            + (f", allow={allowed!r})" if allowed else ")")
        )
    else:
        options = ["--remedy", remedy, *(["--set", "train.layers=all"] if whole else [])]
        options += [word for cue in allowed for word in ("--allow", cue)]
        command = f"cuecheck mitigate MODEL TRAIN --test DATA {shlex.join(options)}"
    work = "Retrain the whole network" if whole else "Fit a new head"
    return f"{work} on training images whose manifest gives {quoted(names)}.", command


def _outcome(audit: AuditRecord, result: ProbeResult) -> tuple[str, list[str]]:
    """A key of the headlines, and the attributes that it is about."""
    leans_on = result.details["leans_on"]
    unwanted = [name for name in leans_on if name not in audit.plan.allowed]
    if leans_on and not unwanted:
        return "allowed", leans_on
    return result.details["head_fix"], unwanted or result.details["attributes"]


def _counted(result: ProbeResult) -> str:
    if (counts := result.details["counts"]) is None:
        return ""
    each = (f"{own['features']:,} for “{name}”" for name, own in counts["attributes"].items())
    return (
        f"Of {counted(result.details['features'], 'feature')}, the count is "
        f"{counts['label']['features']:,} for the class and {', '.join(each)}."
    )
