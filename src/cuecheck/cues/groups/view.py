"""The `groups` and `slices` probes in words and pictures."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from cuecheck.core.text import counted
from cuecheck.report.advice import audit_again
from cuecheck.report.numbers import Titles, cost, effect, percent, quoted, rate
from cuecheck.report.pictures import picture
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, NextStep, NoDetails, Sentences, by_verdict
from cuecheck.stats.intervals import Estimate

_ESTIMATES = ("accuracy", "rest_accuracy", "gap", "dip", "lack", "pull", "cost")
_ROWS = 50


def _for_manifests(options: Sequence[str]) -> list[str]:
    """Without those that the exported files have already applied, or that `mitigate` lacks."""
    kept, words = [], iter(options)
    for word in words:
        if word in ("--column", "--split"):
            next(words)
        elif word != "--only-present-classes":
            kept.append(word)
    return kept


def _classes_with(result: ProbeResult, trait: str) -> list[str]:
    return list(dict.fromkeys(one["class"] for one in result.details["slices"] if one.get(trait)))


def _entries(result: ProbeResult) -> list[dict[str, Any]]:
    return [
        {**entry, **{name: Estimate(**entry.get(name, {})) for name in _ESTIMATES}}
        for entry in result.details["slices"]
    ]


_GROUPS_SHOWN = 50


def group_title(audit: AuditRecord, group: dict[str, Any]) -> str:
    values = ", ".join(f"{name} = {value}" for name, value in group["values"].items())
    return f"“{Titles(audit)[group['class']]}” with {values}"


class GroupsView(CueView[NoDetails]):
    position = 1

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        judged = [
            key.partition(":")[2] for key in (result.class_rule.above if result.class_rule else ())
        ]
        names = result.over_tolerance() or judged or result.details["attributes"]
        worst = result.details["groups"][result.details["worst_group"]]
        accuracy = result.estimates["worst_group_accuracy"]
        gaps = [
            f" Having an unusual “{name}” for the class, going by the training images, {cost(gap)}."
            for name in result.details["attributes"][:4]
            if (gap := result.estimates.get(f"gap:{name}")) and (gap.value or 0) > 0
        ]
        return by_verdict(result, f"the attribute{'s' * (len(names) > 1)} {quoted(names)}"), (
            f"The model does worst on {group_title(audit, worst)}, where it gets {rate(accuracy)} "
            f"of {counted(worst['images'], 'image')} right.{''.join(gaps)}"
        )

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        groups = result.details["groups"]
        filled = sorted((g for g in groups if g["images"]), key=lambda g: g["accuracy"]["value"])
        shown = [*filled, *(group for group in groups if not group["images"])][:_GROUPS_SHOWN]
        return {
            "groups": [{**group, "accuracy": Estimate(**group["accuracy"])} for group in shown],
            "worst": group_title(audit, groups[result.details["worst_group"]]),
        }

    def columns(self, result: ProbeResult) -> Mapping[str, Compared]:
        found = {}
        for name in result.details["attributes"]:
            if result.estimates.get(f"gap:{name}", Estimate()).value is not None:
                meaning = f"Accuracy lost when {name} alone contradicts the training images."
                found[f"gap:{name}"] = Compared(f"{name} conflicts", meaning)
            else:
                meaning = f"Accuracy at the best value of {name} less that at the worst."
                found[f"spread:{name}"] = Compared(f"{name} spread", meaning, worst_class=True)
        return found

    def has_thin_groups(self, result: ProbeResult) -> bool:
        return any(group["few"] and group["images"] for group in result.details["groups"])


class SlicesView(CueView[NoDetails]):
    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        details, titles = result.details, Titles(audit)
        flagged = [titles[name] for name, j in result.classes.items() if j.verdict == "relies"]
        if flagged:
            headline = (
                f"The model relies on something that only some images of {quoted(flagged)} have."
            )
        elif harmed := [titles[name] for name in _classes_with(result, "harmed")]:
            headline = (
                f"Something unusual makes the model fail on some images of {quoted(harmed)}, but "
                "no shortcut is shown."
            )
        elif result.verdict == "clear":
            weak = [titles[name] for name in _classes_with(result, "weak")]
            but = f", but the model does worse on some images of {quoted(weak)}" if weak else ""
            headline = f"No part of any class points to a shortcut{but}."
        else:
            headline = "It is not settled whether any part of a class points to a shortcut."
        words = [
            "The search looked within each class for slices: groups of images that the model "
            "treats differently from the rest."
        ]
        if details["tested"]:
            words.append(
                f"Of {counted(details['tested'], 'slice')} tested, {details['weak']:,} had clearly "
                f"more errors than the rest of the class, and {details['distinct']:,} stood "
                "clearly apart from it."
            )
        elif details["searched"]:
            words.append("It found none.")
        if details["shown"]:
            top = _entries(result)[0]
            words.append(
                f"Slice {top['slice']} of “{titles[top['class']]}” holds {percent(top['share'])} "
                f"of that class. The model gets {percent(top['accuracy'].value)} of the slice "
                f"right, and {percent(top['rest_accuracy'].value)} of the rest."
            )
            if top.get("harmed"):
                words.append("Few images of other classes are like this slice.")
            elif top["distinct"] and top["pull"].value is not None:
                words.append(
                    "Giving other classes' images the trait that divides this class "
                    f"{effect(top['pull'], 'the share mistaken for it')}."
                )
        if details["too_small"]:
            words.append(
                f"There are too few images to search {counted(details['too_small'], 'class')}."
            )
        return headline, " ".join(words)

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        entries, titles = _entries(result)[:_ROWS], Titles(audit)
        for entry in entries:
            entry["members"], entry["rest"] = [], []
        if audit.pictured and EXAMPLES in result.exhibits:
            shown = audit.arrays[result.exhibits[EXAMPLES]]
            columns = (shown[name] for name in ("images", "answers", "gallery", "inside"))
            for pixels, answer, place, inside in zip(*columns, strict=True):
                entry = entries[place]
                entry["members" if inside else "rest"].append(
                    {
                        "picture": picture(pixels),
                        "condition": f"{'in' if inside else 'outside'} slice {entry['slice']}",
                        "label": titles[entry["class"]],
                        "answer": titles[str(answer)],
                        "right": answer == entry["class"],
                    }
                )
        unsettled = [(name, j) for name, j in result.classes.items() if j.verdict == "inconclusive"]
        return {"slices": entries, "unsettled": unsettled[:_ROWS]}

    def fix(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        """Advice and a command, if only slices call for any."""
        wanting = audit.probes_with(["relies"]) or audit.probes_with(["inconclusive"])
        if wanting != ["slices"]:
            return None
        if result.verdict != "relies" and not _classes_with(result, "harmed"):
            return None
        files, look = result.files, "Look at the galleries for what sets a slice apart"
        if "slices/train.csv" not in files or "slices/audited.csv" not in files:
            return None
        # A record does not know its folder, so the command writes the manifests again.
        first = audit_again(audit, "slices", {}, {}, ["slices"])
        if audit.environment.command is None:
            out = first.rpartition("out='")[2].partition("'")[0]
            second = (
                f"; cuecheck.mitigate(model, '{out}/slices/train.csv', "
                f"test='{out}/slices/audited.csv',"
                " remedies=['group-dro'], settings={'group-dro.attributes': ['slice']}"
                + (f", allow={audit.plan.allowed!r})" if audit.plan.allowed else ")")
            )
        else:
            words = shlex.split(first)
            out = words[words.index("--out") + 1]
            _, _, model, _, *options = audit.environment.command
            second = " && " + shlex.join(
                [
                    *("cuecheck", "mitigate", model, f"{out}/slices/train.csv"),
                    *("--test", f"{out}/slices/audited.csv", *_for_manifests(options)),
                    *("--remedy", "group-dro", "--set", "group-dro.attributes=slice"),
                ]
            )
        advice = f"{look}. If it should not matter, train with the slices as groups."
        return NextStep(advice, first + second)

    def columns(self, result: ProbeResult) -> Mapping[str, Compared]:
        return {}  # each model has its own slices, so none can be paired
