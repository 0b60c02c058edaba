"""The `replication` probe's finding in plain words."""

import shlex

from cuecheck.core.text import counted
from cuecheck.report.numbers import effect, percent, quoted
from cuecheck.results.record import AuditRecord, ProbeResult

# {} names the attributes.
_HEADLINES = {
    "works": "The model leans on {}, and retraining only its last layer can fix that. Use the "
    "remedy dfr.",
    "helps": "Retraining only the model's last layer helps against {}, but may leave most errors. "
    "Try the remedy dfr, and then group-dro on all layers.",
    "fails": "The model leans on {}, and retraining only its last layer will not fix that, since "
    "the earlier layers pass on little else. Retrain all layers with the remedy group-dro.",
    "unneeded": "No fix is called for: accuracy was not found to depend on {}.",
    "unsettled": "It is not settled whether retraining only the model's last layer would help "
    "against {}. Add images to the smallest groups.",
    "allowed": "No fix is called for: the model leans on {}, which you allowed.",
}
_REMEDIES = {"works": "dfr", "helps": "dfr", "fails": "group-dro"}


def sentences(audit: AuditRecord, result: ProbeResult) -> tuple[str, str]:
    (outcome, names), found = _outcome(audit, result), result.estimates
    return _HEADLINES[outcome].format(quoted(names)), (
        "With groups of images weighted equally, the model gets "
        f"{percent(found['own_accuracy'].value)} right, and with a new last layer it gets "
        f"{percent(found['refit_accuracy'].value)}. The new layer "
        f"{effect(found['gain'], 'accuracy')}.{_counted(result)}"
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
    work = "Retrain the whole network" if whole else "Retrain the last layer"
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
    each = [f"{own['features']:,} on “{name}”" for name, own in counts["attributes"].items()]
    return (
        f" The last layer reads {counted(result.details['features'], 'internal feature')}, with "
        f"{counts['label']['features']:,} depending mainly on the class and {', '.join(each)}."
    )
