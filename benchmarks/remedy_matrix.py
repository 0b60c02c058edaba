"""What each remedy leaves of one planted cue, on the task of `rates.py` at its strong level.

Reliance is measured with the planted cue itself, so no probe judges the remedy that it guided.
Accuracy is on test images without the cue. All settings but the schedule are defaults.
"""

import argparse
import tempfile
from pathlib import Path

import rates

import cuecheck
from cuecheck.synthetic.planted import draw_ruler

import common
from rate_scenes import SIDE, scenes

NAMED = ("dfm-x", "watermark-aug", "overlay-aug", "colour-aug", "background-swap", "cutmix")


def remedied(made, remedies, probe, seed, folder):
    """The control and each remedy's model."""
    draw_ruler().save(stamp := folder / "ruler.png")
    schedule = rates.SCHEDULE
    settings = {
        "train.steps": schedule.steps,
        "train.batch_size": schedule.batch_size,
        "train.learning_rate": schedule.learning_rate,
    }
    if "overlay-aug" in remedies:
        settings["overlay-aug.image"] = stamp
    network = {"width": rates.WIDTH, "num_classes": len(made.splits["train"].class_names)}
    comparison = cuecheck.mitigate(
        cuecheck.load_model("builtin:small-cnn", arguments=network, size=SIDE, mean=0.5, std=0.25),
        made.splits["train"],
        test=made.splits["test"],
        remedies=remedies,
        probes=[probe],
        settings=settings,
        out=folder / remedies[0],
        seed=seed,
        quiet=True,
    )
    if failed := comparison.failed_rows():
        raise SystemExit(f"{failed[0]} failed: {comparison.rows[failed[0]].failure}")
    models = folder / remedies[0] / "models"
    trained = [name for name in comparison.rows if name != "original"]
    saved = {name: name for name in trained} | dict.fromkeys(comparison.untreated, "erm")
    return {name: cuecheck.load_model(models / folder) for name, folder in saved.items()}


def column(cue, seed):
    splits = scenes(seed)
    family = next(family for family in rates.FAMILIES if family.cue == cue)
    recipe = family.recipe(family.strengths[-1], splits["train"].class_names, seed)
    made = rates.planted(recipe, splits, seed)
    named = [*NAMED, "region-swap"] if cue == "region" else list(NAMED)
    # `auto` runs the two searches only if they are in the plan. It is never given the stamp.
    search = {"frequency": "frequency", "overlay": "artefacts"}.get(cue, "colour")
    with tempfile.TemporaryDirectory() as scratch:
        models = remedied(made, named, "colour", seed, Path(scratch))
        models |= remedied(made, ["auto"], search, seed, Path(scratch))
        clean = made.clean["test"]
        return {
            name: {
                "reliance": float(rates.reliance(model, made, seed)),
                "accuracy": float((rates.answers(model, clean) == clean.table["label"]).mean()),
            }
            for name, model in models.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cue", choices=sorted({family.cue for family in rates.FAMILIES}))
    parser.add_argument("seed", type=int)
    options = parser.parse_args()
    rows = column(options.cue, options.seed)
    common.save(f"matrix-{options.cue}-{options.seed}", {"cue": options.cue, "rows": rows})


if __name__ == "__main__":
    main()
