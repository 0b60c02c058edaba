"""The saved details of the `groups` and `slices` probes, and their findings in words."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from cuecheck.core.text import counted
from cuecheck.report.answer import audit_again
from cuecheck.report.numbers import Titles, cost, effect, percent, quoted, rate
from cuecheck.report.pictures import picture
from cuecheck.results.finding import EXAMPLES
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.results.views import Compared, CueView, NextStep, Sentences, by_verdict
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.rules import Verdict

_ROWS = 50


class Group(BaseModel):
    """The images of one class that have the same value of every attribute."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    group: int = Field(description="Its number in the table's column `group`.")
    class_name: Annotated[str, Field(alias="class", description="The class of its images.")]
    values: dict[str, str] = Field(description="Its value of each attribute.")
    images: int = Field(description="The number of its images, which may be zero.")
    few: bool = Field(description="Whether it has too few images for a precise accuracy.")
    accuracy: Estimate = Field(description="The model's accuracy on it.")


class Pattern(BaseModel):
    """The images in which the same attributes differ from their class's usual training value."""

    conflicting: str = Field(description="Those attributes, joined by `+`. Empty if none differs.")
    training_share: float = Field(description="The share of training images with this pattern.")
    images: int = Field(description="The number of audited images with this pattern.")


class GroupsDetails(BaseModel):
    attributes: list[str] = Field(description="The attributes that make the groups.")
    groups: list[Group] = Field(description="Every combination of a class and attribute values.")
    worst_group: int = Field(description="The number of the group with the lowest accuracy.")
    patterns: list[Pattern] = Field(description="Empty unless the training images are known.")


class Slice(BaseModel):
    """A part of one class, as measured on the held-out images.

    The model is surer of either the slice or the rest of its class. That side has the *trait*.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    class_name: Annotated[str, Field(alias="class", description="The class that it is a part of.")]
    slice: int = Field(description="Its number within the class, from 1 for the largest.")
    images: int = Field(description="The number of its held-out images.")
    share: float = Field(description="Its share of the class's held-out images.")
    weak: bool = Field(description="Whether it has clearly more errors than the rest.")
    distinct: bool = Field(description="Whether it stands clearly apart from the rest.")
    harmed: bool = Field(
        default=False, description="Whether it is weak, and unlike other classes too."
    )
    verdict: Verdict = Field(description="Whether it points to a shortcut.")
    accuracy: Estimate = Field(description="The accuracy on the slice.")
    rest_accuracy: Estimate = Field(description="The accuracy on the rest of its class.")
    gap: Estimate = Field(description="The rest's accuracy less the slice's.")
    dip: Estimate = Field(description="1 if no image lies between it and the rest, 0 if many do.")
    lack: Estimate = Field(
        default=Estimate(), description="The share of other classes without the trait."
    )
    pull: Estimate = Field(description="The share of them that the trait pulls to this class.")
    cost: Estimate = Field(
        default=Estimate(), description="The accuracy that the trait costs them."
    )


class SlicesDetails(BaseModel):
    level: float = Field(description="The confidence level of each slice's intervals.")
    searched: int = Field(description="The number of classes that were searched.")
    too_small: int = Field(description="The number of classes with too few images to search.")
    tested: int = Field(description="The number of slices that were tested.")
    weak: int = Field(description="The number of those that are weak.")
    distinct: int = Field(description="The number of those that are distinct.")
    shown: int = Field(description="The number of slices, from the first, that have a gallery.")
    slices: list[Slice] = Field(description="Up to 200 tested slices, the worst first.")

    @property
    def weak_classes(self) -> list[str]:
        return list(dict.fromkeys(one.class_name for one in self.slices if one.weak))

    @property
    def harmed_classes(self) -> list[str]:
        return list(dict.fromkeys(one.class_name for one in self.slices if one.harmed))


class GroupsView(CueView[GroupsDetails]):
    details = GroupsDetails
    position = 1

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        judged = [
            key.partition(":")[2] for key in (result.class_rule.above if result.class_rule else ())
        ]
        details = self.read(result)
        names = result.over_tolerance() or judged or details.attributes
        worst = details.groups[details.worst_group]
        accuracy = result.estimates["worst_group_accuracy"]
        gaps = [
            f" Having an unusual “{name}” for the class, going by the training images, {cost(gap)}."
            for name in details.attributes[:4]
            if (gap := result.estimates.get(f"gap:{name}")) and (gap.value or 0) > 0
        ]
        return by_verdict(result, f"the attribute{'s' * (len(names) > 1)} {quoted(names)}"), (
            f"The model does worst on {_title(audit, worst)}, where it gets {rate(accuracy)} "
            f"of {counted(worst.images, 'image')} right.{''.join(gaps)}"
        )

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        details = self.read(result)
        ranked = sorted(details.groups, key=lambda g: (not g.images, g.accuracy.value or 0))
        worst = details.groups[details.worst_group]
        return {"groups": ranked[:_ROWS], "worst": _title(audit, worst)}

    def columns(self, result: ProbeResult) -> Mapping[str, Compared]:
        found = {}
        for name in self.read(result).attributes:
            if result.estimates.get(f"gap:{name}", Estimate()).value is not None:
                meaning = f"Accuracy lost when {name} alone contradicts the training images."
                found[f"gap:{name}"] = Compared(f"{name} conflicts", meaning)
            else:
                meaning = f"Accuracy at the best value of {name} less that at the worst."
                found[f"spread:{name}"] = Compared(f"{name} spread", meaning, worst_class=True)
        return found

    def has_thin_groups(self, result: ProbeResult) -> bool:
        return any(group.few and group.images for group in self.read(result).groups)


class SlicesView(CueView[SlicesDetails]):
    details = SlicesDetails

    def sentences(self, audit: AuditRecord, result: ProbeResult) -> Sentences:
        details, titles = self.read(result), Titles(audit)
        flagged = [titles[name] for name, j in result.classes.items() if j.verdict == "relies"]
        if flagged:
            headline = (
                f"The model relies on something that only some images of {quoted(flagged)} have."
            )
        elif harmed := [titles[name] for name in details.harmed_classes]:
            headline = (
                f"Something unusual makes the model fail on some images of {quoted(harmed)}, but "
                "no shortcut is shown."
            )
        elif result.verdict != "inconclusive":
            weak = [titles[name] for name in details.weak_classes]
            but = f", but the model does worse on some images of {quoted(weak)}" if weak else ""
            headline = f"No part of any class points to a shortcut{but}."
        else:
            headline = "It is not settled whether any part of a class points to a shortcut."
        words = [
            "The search looked within each class for slices: groups of images that the model "
            "treats differently from the rest. It cannot see a shortcut that all of a class has."
        ]
        if details.tested:
            words.append(
                f"Of {counted(details.tested, 'slice')} tested, {details.weak:,} had clearly "
                f"more errors than the rest of the class, and {details.distinct:,} stood "
                "clearly apart from it."
            )
        elif details.searched:
            words.append("It found none.")
        if details.shown:
            top = details.slices[0]
            words.append(
                f"Slice {top.slice} of “{titles[top.class_name]}” holds {percent(top.share)} "
                f"of that class. The model gets {percent(top.accuracy.value)} of the slice "
                f"right, and {percent(top.rest_accuracy.value)} of the rest."
            )
            if top.harmed:
                words.append("Few images of other classes are like this slice.")
            elif top.distinct and top.pull.value is not None:
                words.append(
                    "Giving other classes' images the trait that divides this class "
                    f"{effect(top.pull, 'the share mistaken for it')}."
                )
        if details.too_small:
            words.append(
                f"There are too few images to search {counted(details.too_small, 'class')}."
            )
        return headline, " ".join(words)

    def section(self, audit: AuditRecord, result: ProbeResult) -> dict[str, Any]:
        slices, titles = self.read(result).slices[:_ROWS], Titles(audit)
        galleries: dict[int, dict[str, list[dict[str, Any]]]] = {}  # by place in `slices`
        if audit.pictured and EXAMPLES in result.exhibits:
            shown = audit.arrays[result.exhibits[EXAMPLES]]
            columns = (shown[name] for name in ("images", "answers", "gallery", "inside"))
            for pixels, answer, place, inside in zip(*columns, strict=True):
                one = slices[place]
                gallery = galleries.setdefault(int(place), {"members": [], "rest": []})
                gallery["members" if inside else "rest"].append(
                    {
                        "picture": picture(pixels),
                        "condition": f"{'in' if inside else 'outside'} slice {one.slice}",
                        "label": titles[one.class_name],
                        "answer": titles[str(answer)],
                        "right": answer == one.class_name,
                    }
                )
        unsettled = [(name, j) for name, j in result.classes.items() if j.verdict == "inconclusive"]
        return {"slices": slices, "galleries": galleries, "unsettled": unsettled[:_ROWS]}

    def fix(self, audit: AuditRecord, result: ProbeResult) -> NextStep | None:
        """Suggests training with the slices as groups, if no other probe found anything."""
        wanting = audit.probes_with(["relies"]) or audit.probes_with(["inconclusive"])
        if wanting != ["slices"]:
            return None
        if result.verdict != "relies" and not self.read(result).harmed_classes:
            return None
        if not {"slices/train.csv", "slices/audited.csv"} <= set(result.files):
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
        advice = (
            "Look at the galleries for what sets a slice apart. If it should not matter, train "
            "with the slices as groups."
        )
        return NextStep(advice, first + second)

    def columns(self, result: ProbeResult) -> Mapping[str, Compared]:
        return {}  # each model has its own slices, so none can be paired


def _title(audit: AuditRecord, group: Group) -> str:
    values = ", ".join(f"{name} = {value}" for name, value in group.values.items())
    return f"“{Titles(audit)[group.class_name]}” with {values}"


def _for_manifests(options: Sequence[str]) -> list[str]:
    """Drops the options that the exported manifests have applied, or that `mitigate` lacks."""
    kept, words = [], iter(options)
    for word in words:
        if word in ("--column", "--split"):
            next(words)
        elif word != "--only-present-classes":
            kept.append(word)
    return kept
