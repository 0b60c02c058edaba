"""A headline and its evidence for each probe, apart from `frequency`."""

from collections.abc import Callable
from typing import Any

from cuecheck.core.text import counted
from cuecheck.report import artefacts, replication, slices
from cuecheck.report.numbers import Titles, decimal, percent, points, quoted, worst_first
from cuecheck.report.samples import sample_size
from cuecheck.results.record import AuditRecord, ProbeResult
from cuecheck.stats.intervals import Estimate

Sentences = tuple[str, str]


def _by_verdict(result: ProbeResult, what: str, relies: str = "") -> str:
    return {
        "relies": relies or f"The model relies on {what}.",
        "inconclusive": f"It is not settled whether the model relies on {what}.",
        "clear": f"No reliance on {what} was found.",
    }.get(result.verdict or "", f"The effect of {what} was measured.")


def _flagged(audit: AuditRecord, result: ProbeResult) -> list[str]:
    titles = Titles(audit)
    return [titles[name] for name, j in worst_first(result) if j.verdict == "relies"]


def _on_sample(audit: AuditRecord, result: ProbeResult) -> str:
    size = sample_size(audit, result)
    return f", on a sample of {counted(size, 'image')}" if size else ""


def _strongest_pulls(audit: AuditRecord, result: ProbeResult) -> str:
    pulls = {name: j.estimates["pull"].value or 0 for name, j in result.classes.items()}
    top = [name for name in sorted(pulls, key=lambda n: -pulls[n])[:3] if pulls[name] >= 0.005]
    parts = [f"“{Titles(audit)[name]}” (+{100 * pulls[name]:.1f} points)" for name in top]
    return f"It pulls other images most to {', '.join(parts)}." if parts else ""


def _watermark(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found = result.estimates
    remarks = ""
    if result.details.get("stand_in"):  # only in audits saved before the font was built in
        remarks = " The font was missing, so made-up strokes were a stand-in for the text."
    cost_clear = result.rule is not None and result.rule.verdict(result.judged) == "clear"
    if cost_clear and result.verdict == "inconclusive":
        remarks += " Its cost is within the tolerance, but the pull to some class is unsettled."
    return _by_verdict(result, "watermarks"), (
        f"A watermark costs {points(found['gap'])} of accuracy, which is {points(found['excess'])} "
        f"more than shuffled ink does. {_strongest_pulls(audit, result)}{remarks}"
    )


def _overlay(audit: AuditRecord, result: ProbeResult) -> Sentences:
    flagged = _flagged(audit, result)
    relies = f"The model takes your stamp for {quoted(flagged)}." if flagged else ""
    return _by_verdict(result, "your stamp", relies), (
        f"The stamp costs {points(result.estimates['gap'])} of accuracy. "
        f"{_strongest_pulls(audit, result)}"
    )


def _backdoor(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, details = result.estimates, result.details
    trigger = f"the {details['trigger']} trigger"
    headline = {
        "relies": f"The model has a backdoor: {trigger} leads to "
        f"{quoted(_flagged(audit, result) or [details['target']])}.",
        "inconclusive": f"It is not settled whether {trigger} opens a backdoor.",
        "clear": f"No backdoor was found for {trigger}.",
    }.get(result.verdict or "", f"The effect of {trigger} was measured.")
    twin = found.get("unpoisoned_rate")
    return headline, (
        f"With the trigger, {_rate(found['success_rate'], 1)} of other classes' images are taken "
        f"for “{Titles(audit)[details['target']]}”, against "
        f"{percent(found['clean_rate'].value, 1)} without it and "
        f"{percent(found['control_rate'].value, 1)} with a decoy."
        + (f" The unpoisoned model's rate is {percent(twin.value, 1)}." if twin else "")
    )


def _colour(audit: AuditRecord, result: ProbeResult) -> Sentences:
    flagged, found = _flagged(audit, result), result.estimates
    relies = f"The model recognises {quoted(flagged)} by a colour cast." if flagged else ""
    name, worst = worst_first(result)[0]
    return _by_verdict(result, "colour casts", relies), (
        f"On other images, the cast of “{Titles(audit)[name]}” raises the share taken for that "
        f"class by {points(worst.estimates['excess'])} more than its control. "
        f"Turning the hue costs {points(found['gap'])} of accuracy, and "
        f"greyscale {points(found['greyscale_gap'])}{_on_sample(audit, result)}."
    )


def _background(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found = result.estimates
    what = "the border (a proxy for the background)" if result.details["proxy"] else "backgrounds"
    part = "border" if result.details["proxy"] else "background"
    left_out = result.details["left_out"]
    staying = result.details["staying"]
    doubtful = result.details["proxy"] and result.verdict == "inconclusive"
    return _by_verdict(result, what), (
        f"A random class's {part} costs {points(found['gap'])} of accuracy, against one from the "
        f"image's own class. From the {part} alone, the model gets "
        f"{percent(found['background_only_accuracy'].value)} right{_on_sample(audit, result)}."
        + (" It takes masks to tell that from parts of the objects." if doubtful else "")
        + (f" The region {quoted(staying)} stayed with the object." if staying else "")
        + (f" It leaves out {counted(left_out, 'image')}." if left_out else "")
    )


def _region(audit: AuditRecord, result: ProbeResult) -> Sentences:
    names = list(result.details["regions"])
    judged = [key.partition(":")[2] for key in result.judged] or names
    shown = result.over_tolerance() or judged
    costs = [
        f"A random class's {n} costs {points(result.estimates[f'gap:{n}'])} of accuracy."
        for n in names
    ]
    return _by_verdict(result, f"the region {quoted(shown)}"), " ".join(costs)


def _randomise(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, name = result.estimates, quoted([result.details["region"]])
    what = f"the {'features' if 'coordinates' in result.details else 'region'} {name}"
    headline = {
        "relies": f"The model's answers follow {what} alone.",
        "inconclusive": f"It is not settled whether the model's answers follow {what} alone.",
        "clear": f"The model's answers do not follow {what} alone.",
    }.get(result.verdict or "", f"The effect of shuffling {what} was measured.")
    clean, region, rest = (
        f"{percent(found[f'{key}_accuracy'].value)} "
        f"(AUROC {decimal(found[f'{key}_auroc'].value, 3)})"
        for key in ("clean", "region", "rest")
    )
    return headline, (
        f"Accuracy is {clean} unchanged, {region} with {name} shuffled, and {rest} with the rest "
        "shuffled."
    )


def group_title(audit: AuditRecord, group: dict[str, Any]) -> str:
    values = ", ".join(f"{name} {value}" for name, value in group["values"].items())
    return f"“{Titles(audit)[group['class']]}” with {values}"


def _groups(audit: AuditRecord, result: ProbeResult) -> Sentences:
    judged = [
        key.partition(":")[2] for key in (result.class_rule.above if result.class_rule else ())
    ]
    names = result.over_tolerance() or judged or result.details["attributes"]
    worst = result.details["groups"][result.details["worst_group"]]
    accuracy = result.estimates["worst_group_accuracy"]
    gaps = [
        f" A conflicting {name} costs {points(gap)}."
        for name in result.details["attributes"][:4]
        if (gap := result.estimates.get(f"gap:{name}")) and (gap.value or 0) > 0
    ]
    return _by_verdict(result, f"the attribute{'s' * (len(names) > 1)} {quoted(names)}"), (
        f"The worst group, {group_title(audit, worst)}, has {_rate(accuracy)} right, of "
        f"{counted(worst['images'], 'image')}.{''.join(gaps)}"
    )


def _rate(estimate: Estimate, places: int = 0) -> str:
    value, low, high = (percent(x, places) for x in (estimate.value, estimate.low, estimate.high))
    return "an unknown share" if estimate.value is None else f"{value} ({low} to {high})"


def _cue_conflict(audit: AuditRecord, result: ProbeResult) -> Sentences:
    bias, details = result.estimates["shape_bias"], result.details
    if bias.value is None:
        return "Shape bias is undefined.", "The model never answered with the shape or the texture."
    return (
        f"Shape bias is {_rate(bias, 1)}.",
        (
            f"Of {counted(details['conflicts'], 'image')} in conflict, the model names the shape "
            "in "
            f"{details['shape_answers']:,} and the texture in {details['texture_answers']:,}."
            + (" People have a shape bias of 96%." if details["geirhos"] else "")
        ),
    )


def _texture(audit: AuditRecord, result: ProbeResult) -> Sentences:
    kept = {name: result.estimates[f"{name}_kept"].value for name in result.details["conditions"]}
    if kept["edges"] is None:
        return "Texture cannot be measured.", "The model gets no image right, even unchanged."
    subject = audit.subject
    choices = len(subject.classes) if subject.only_present_classes else subject.model.outputs
    guessing = 1 / choices / (result.estimates["clean_accuracy"].value or 1)
    outline = f" Silhouettes keep {percent(kept['silhouette'])}." if "silhouette" in kept else ""
    return (
        f"The model keeps {percent(kept['shuffle_4'])} of its accuracy on 4×4 shuffled patches, "
        f"and {percent(kept['edges'])} on edges alone.",
        "The first needs no outline, and the second no texture. Colours alone keep "
        f"{percent(kept['control'])}, and guessing {percent(guessing)}"
        f"{_on_sample(audit, result)}.{outline}",
    )


def _patches(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, side = result.estimates, result.details["patch"]
    return (
        f"From one patch of {side} × {side} pixels, accuracy is {_rate(found['patch_accuracy'])}.",
        f"From the mean of all its patches, it is {percent(found['clean_accuracy'].value)}.",
    )


def _corruptions(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, baseline = result.estimates, result.details["baseline"]
    worst = max(result.details["corruptions"], key=lambda name: found[f"error:{name}"].value or 0)
    mce = ""
    if baseline:
        ratio = decimal(found["mce"].value, 3)
        mce = f" On average the error is {ratio} times {baseline['name']}'s (mCE)."
    return (
        f"Corruptions take the error from {percent(found['clean_error'].value)} to "
        f"{_rate(found['mean_error'])}.",
        f"The worst is {worst.replace('_', ' ')}, at "
        f"{percent(found[f'error:{worst}'].value)}.{mce}",
    )


def _attacks(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, levels = result.estimates, f"{255 * result.details['epsilon']:.3g}"
    return (
        f"Under attack at ε = {levels}/255, accuracy is {_rate(found['robust_accuracy'])}.",
        f"No pixel moves by more than {levels} of its 255 levels. "
        f"Accuracy is {percent(found['clean_accuracy'].value)} on the same images unchanged, and "
        f"{percent(found['control_accuracy'].value)} under random noise of that size.",
    )


def _shift(audit: AuditRecord, result: ProbeResult) -> Sentences:
    names = [one["name"] for one in result.details["sets"]]
    if not names:
        return "Classes with and without a frequency shortcut were compared under shifts.", ""
    gaps = {name: result.estimates[f"gap:{name}"] for name in names}
    detail = " ".join(
        f"On {n}, accuracy is {_rate(result.estimates[f'accuracy:{n}'])}." for n in names
    )
    if not (known := [name for name in names if gaps[name].value is not None]):
        return "The further test sets share no class with the audited images.", detail
    worst = max(known, key=lambda name: gaps[name].value or 0)
    return f"The largest gap is {points(gaps[worst])} of accuracy, on {worst}.", detail


def _shape_dimensions(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, details = result.estimates, result.details
    if details["shape_dimensions"] is None:
        return "Shape dimensions are undefined.", "The features were the same for every image."
    return (
        f"About {details['shape_dimensions']:,} of {counted(details['features'], 'feature')} "
        f"follow shape, and {details['texture_dimensions']:,} texture.",
        f"Shape accounts for {_rate(found['shape_score'])} of their variance, and texture for "
        f"{_rate(found['texture_score'])}.",
    )


SENTENCES: dict[str, Callable[[AuditRecord, ProbeResult], Sentences]] = {
    "artefacts": artefacts.sentences,
    "attacks": _attacks,
    "backdoor": _backdoor,
    "background": _background,
    "colour": _colour,
    "corruptions": _corruptions,
    "cue-conflict": _cue_conflict,
    "groups": _groups,
    "overlay": _overlay,
    "patches": _patches,
    "randomise": _randomise,
    "region": _region,
    "replication": replication.sentences,
    "shape-dimensions": _shape_dimensions,
    "shift": _shift,
    "slices": slices.sentences,
    "texture": _texture,
    "watermark": _watermark,
}
