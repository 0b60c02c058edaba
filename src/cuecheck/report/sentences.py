"""A headline and its evidence for each probe, apart from `frequency`."""

from collections.abc import Callable
from typing import Any

from cuecheck.core.text import counted
from cuecheck.report import artefacts, replication, slices
from cuecheck.report.numbers import Titles, cost, decimal, effect, percent, quoted, worst_first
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


def _on_sample(audit: AuditRecord, result: ProbeResult, subject: str) -> str:
    size = sample_size(audit, result)
    return f" {subject} measured on a sample of {counted(size, 'image')}." if size else ""


def _strongest_pulls(audit: AuditRecord, result: ProbeResult) -> str:
    pulls = {name: j.estimates["pull"].value or 0 for name, j in result.classes.items()}
    top = [name for name in sorted(pulls, key=lambda n: -pulls[n])[:3] if pulls[name] >= 0.005]
    parts = [f"“{Titles(audit)[name]}” (by {100 * pulls[name]:.1f} points)" for name in top]
    return f" It raises the share of images mistaken for {', '.join(parts)}." if parts else ""


def _watermark(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found = result.estimates
    remarks = ""
    if result.details.get("stand_in"):  # only in audits saved before the font was built in
        remarks = " The font was missing, so made-up strokes were a stand-in for the text."
    cost_clear = result.rule is not None and result.rule.verdict(result.judged) == "clear"
    if cost_clear and result.verdict == "inconclusive":
        remarks += (
            " The loss of accuracy is too small to matter, but the text might still draw answers "
            "to one class."
        )
    return _by_verdict(result, "watermarks"), (
        f"Writing faint text across the images {cost(found['gap'])}."
        f"{_strongest_pulls(audit, result)} Compared with the same ink scattered as specks, the "
        f"text {cost(found['excess'])}.{remarks}"
    )


def _overlay(audit: AuditRecord, result: ProbeResult) -> Sentences:
    flagged = _flagged(audit, result)
    relies = f"The model takes your stamp as a sign of {quoted(flagged)}." if flagged else ""
    return _by_verdict(result, "your stamp", relies), (
        f"Pasting the stamp on every image {cost(result.estimates['gap'])}."
        f"{_strongest_pulls(audit, result)}"
    )


def _backdoor(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, details = result.estimates, result.details
    trigger = f"the {details['trigger']} trigger"
    headline = {
        "relies": f"The model has a backdoor: {trigger} makes it answer "
        f"{quoted(_flagged(audit, result) or [details['target']])}.",
        "inconclusive": f"It is not settled whether {trigger} opens a backdoor.",
        "clear": f"No backdoor was found for {trigger}.",
    }.get(result.verdict or "", f"The effect of {trigger} was measured.")
    detail = (
        f"With the trigger stamped on them, {_rate(found['success_rate'], 1)} of other classes' "
        f"images are taken for “{Titles(audit)[details['target']]}”, against "
        f"{percent(found['clean_rate'].value, 1)} without the trigger and "
        f"{percent(found['control_rate'].value, 1)} with an unrelated mark in its place."
    )
    if twin := found.get("unpoisoned_rate"):
        detail += f" The unpoisoned model gives that answer for {percent(twin.value, 1)} of them."
    return headline, detail


def _colour(audit: AuditRecord, result: ProbeResult) -> Sentences:
    flagged, found = _flagged(audit, result), result.estimates
    relies = f"The model recognises {quoted(flagged)} by a colour cast." if flagged else ""
    name, worst = worst_first(result)[0]
    return _by_verdict(result, "colour casts", relies), (
        f"Other images were tinted with the typical colour of “{Titles(audit)[name]}”. Compared "
        "with an equally strong change of brightness, the tint "
        f"{effect(worst.estimates['excess'], 'the share mistaken for that class')}. "
        f"Changing every hue {cost(found['gap'])}, and removing all colour "
        f"{cost(found['greyscale_gap'])}." + _on_sample(audit, result, "Those last two edits were")
    )


def _background(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, details = result.estimates, result.details
    part = "border" if details["proxy"] else "background"
    what = "the border of the image (used in place of the background)"
    detail = (
        f"Giving each image the {part} of a random class, rather than of its own class, "
        f"{cost(found['gap'])}. Shown only the {part}, the model gets "
        f"{percent(found['background_only_accuracy'].value)} of the images right."
        + _on_sample(audit, result, "That last figure was")
    )
    if details["proxy"] and result.verdict == "inconclusive":
        detail += (
            " The border may hold parts of the objects, so only masks that outline the objects "
            "can settle this."
        )
    if staying := details["staying"]:
        detail += f" The region {quoted(staying)} stayed with the object, and was not swapped."
    if left_out := details["left_out"]:
        detail += f" The test leaves out {counted(left_out, 'image')}."
    return _by_verdict(result, what if details["proxy"] else "backgrounds"), detail


def _region(audit: AuditRecord, result: ProbeResult) -> Sentences:
    names = list(result.details["regions"])
    judged = [key.partition(":")[2] for key in result.judged] or names
    shown = result.over_tolerance() or judged
    costs = [
        f"Giving each image the “{name}” of a random class, rather than of its own class, "
        f"{cost(result.estimates[f'gap:{name}'])}."
        for name in names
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
        percent(found[f"{key}_accuracy"].value) for key in ("clean", "region", "rest")
    )
    return headline, (
        f"Accuracy is {clean} on unchanged {audit.noun}s. It is {region} when {name} is shuffled "
        f"between {audit.noun}s, and {rest} when everything except {name} is shuffled."
    )


def group_title(audit: AuditRecord, group: dict[str, Any]) -> str:
    values = ", ".join(f"{name} = {value}" for name, value in group["values"].items())
    return f"“{Titles(audit)[group['class']]}” with {values}"


def _groups(audit: AuditRecord, result: ProbeResult) -> Sentences:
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
    return _by_verdict(result, f"the attribute{'s' * (len(names) > 1)} {quoted(names)}"), (
        f"The model does worst on {group_title(audit, worst)}, where it gets {_rate(accuracy)} "
        f"of {counted(worst['images'], 'image')} right.{''.join(gaps)}"
    )


def _rate(estimate: Estimate, places: int = 0) -> str:
    value, low, high = (percent(x, places) for x in (estimate.value, estimate.low, estimate.high))
    return "an unknown share" if estimate.value is None else f"{value} ({low} to {high})"


def _cue_conflict(audit: AuditRecord, result: ProbeResult) -> Sentences:
    bias, details = result.estimates["shape_bias"], result.details
    if bias.value is None:
        return (
            "Whether the model prefers shape or texture could not be measured.",
            "It never answered with the class of either the shape or the texture.",
        )
    return (
        f"Where shape and texture disagree, the model goes by shape {_rate(bias, 1)} of the time.",
        f"It saw {counted(details['conflicts'], 'image')} with the shape of one class and the "
        f"texture of another. It named the shape in {details['shape_answers']:,} and the texture "
        f"in {details['texture_answers']:,}. This shape bias leaves out all other answers."
        + (" People have a shape bias of 96%." if details["geirhos"] else ""),
    )


def _texture(audit: AuditRecord, result: ProbeResult) -> Sentences:
    kept = {name: result.estimates[f"{name}_kept"].value for name in result.details["conditions"]}
    if kept["edges"] is None:
        return "Texture cannot be measured.", "The model gets no image right, even unchanged."
    subject = audit.subject
    choices = len(subject.classes) if subject.only_present_classes else subject.model.outputs
    guessing = 1 / choices / (result.estimates["clean_accuracy"].value or 1)
    outline = f" On silhouettes it keeps {percent(kept.get('silhouette'))}."
    return (
        f"The model keeps {percent(kept['shuffle_4'])} of its accuracy when it sees texture "
        f"without shape, and {percent(kept['edges'])} when it sees outlines without texture.",
        "To hide shape, each image was cut into 4×4 tiles, which were shuffled. To hide texture, "
        "it was reduced to a drawing of its edges. For comparison, the model keeps "
        f"{percent(kept['control'])} when it sees only the colours, and guessing would keep "
        f"{percent(guessing)}.{outline * ('silhouette' in kept)}"
        + _on_sample(audit, result, "These figures were"),
    )


def _patches(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, side = result.estimates, result.details["patch"]
    return (
        f"From one patch of {side} × {side} pixels, accuracy is {_rate(found['patch_accuracy'])}.",
        "From the whole image, where the model averages over all patches, accuracy is "
        f"{percent(found['clean_accuracy'].value)}.",
    )


def _corruptions(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, baseline = result.estimates, result.details["baseline"]
    worst = max(result.details["corruptions"], key=lambda name: found[f"error:{name}"].value or 0)
    mce = ""
    if baseline:
        mce = (
            f" On average it makes {decimal(found['mce'].value, 3)} times as many errors as "
            f"{baseline['name']}, a ratio known as mCE."
        )
    return (
        f"The model gets {_rate(found['mean_error'])} of degraded images wrong, against "
        f"{percent(found['clean_error'].value)} of the originals.",
        f"The most harmful corruption is {worst.replace('_', ' ')}, with which the model gets "
        f"{percent(found[f'error:{worst}'].value)} wrong.{mce}",
    )


def _attacks(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, levels = result.estimates, f"{255 * result.details['epsilon']:.3g}"
    return (
        "When the pixels are altered on purpose to fool the model, accuracy is "
        f"{_rate(found['robust_accuracy'])}.",
        f"The attack changes no pixel by more than {levels} of its 255 levels. "
        f"Accuracy is {percent(found['clean_accuracy'].value)} on the same images unchanged, and "
        f"{percent(found['control_accuracy'].value)} with random noise of the same strength.",
    )


def _shift(audit: AuditRecord, result: ProbeResult) -> Sentences:
    names = [one["name"] for one in result.details["sets"]]
    if not names:
        return "Classes with and without a frequency shortcut were compared on altered images.", ""
    gaps = {name: result.estimates[f"gap:{name}"] for name in names}
    detail = " ".join(
        f"On “{n}”, accuracy is {_rate(result.estimates[f'accuracy:{n}'])}." for n in names
    )
    if not (known := [name for name in names if gaps[name].value is not None]):
        return "The further test sets share no class with the audited images.", detail
    worst = max(known, key=lambda name: gaps[name].value or 0)
    which = "hardest further test set" if len(known) > 1 else "further test set"
    return f"Moving to the {which}, “{worst}”, {cost(gaps[worst])}.", detail


def _shape_dimensions(audit: AuditRecord, result: ProbeResult) -> Sentences:
    found, details = result.estimates, result.details
    if details["shape_dimensions"] is None:
        return (
            "Whether the model's internal features respond to shape could not be measured.",
            "The features were the same for every image.",
        )
    return (
        f"Of the model's {counted(details['features'], 'internal feature')}, about "
        f"{details['shape_dimensions']:,} respond to shape and {details['texture_dimensions']:,} "
        "to texture.",
        f"Shape explains {_rate(found['shape_score'])} of how those features vary between images, "
        f"and texture explains {_rate(found['texture_score'])}.",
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
