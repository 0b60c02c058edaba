"""The `randomise` and `replication` probes in words."""

import shlex
from collections.abc import Mapping

from cuecheck.core.text import counted
from cuecheck.report.advice import audit_again
from cuecheck.report.numbers import effect, percent, quoted
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, NextStep, NoDetails, Sentences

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


class RandomiseView(CueView[NoDetails]):
    position = 4

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        found, name = result.estimates, quoted([result.details["region"]])
        what = f"the {'features' if 'coordinates' in result.details else 'region'} {name}"
        headline = {
            "relies": f"The model's answers follow {what} alone.",
            "inconclusive": f"It is not settled whether the model's answers follow {what} alone.",
            "clear": f"The model's answers do not follow {what} alone.",
        }.get(result.verdict or "", f"The effect of shuffling {what} was measured.")
        clean, region, rest = (
            percent(found[f"{key}_accuracy"].value) for key in ("clean", "region", "rest")
        )
        return headline, (
            f"Accuracy is {clean} on unchanged {audit.noun}s. It is {region} when {name} is "
            f"shuffled between {audit.noun}s, and {rest} when everything except {name} is shuffled."
        )

    def fix(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        if audit.probes_with(["relies"]) != ["randomise"] and "coordinates" not in result.details:
            return None
        advice = (
            "If that part is legitimate for this task, add --allow randomise. Otherwise confirm it "
            "with fresh shuffles, then train on data in which it varies apart from the label."
            if result.verdict == "relies"
            else "For more assurance, repeat it with fresh shuffles."
        )
        fresh = {"seed": audit.plan.seed + 1}
        return NextStep(advice, audit_again(audit, "confirm", {}, fresh, ["randomise"]))

    def columns(self, result: ProbeResult) -> Mapping[str, Compared]:
        name = result.details["region"]
        meaning = f"Accuracy lost when {name} is shuffled across the data."
        # A shuffle of the object has no rule, and so no verdict.
        judged = result.rule is not None
        return {"gap": Compared(f"{name} shuffled", meaning, judged=judged)}


class ReplicationView(CueView[NoDetails]):
    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        (outcome, names), found = _outcome(audit, result), result.estimates
        return _HEADLINES[outcome].format(quoted(names)), (
            "With groups of images weighted equally, the model gets "
            f"{percent(found['own_accuracy'].value)} right, and with a new last layer it gets "
            f"{percent(found['refit_accuracy'].value)}. The new layer "
            f"{effect(found['gain'], 'accuracy')}.{_counted(result)}"
        )

    def fix(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        """The remedy that the probe names, if it names one."""
        if result.allowed:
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
        advice = f"{work} on training images whose manifest gives {quoted(names)}."
        return NextStep(advice, command, explains_low_accuracy=True)
