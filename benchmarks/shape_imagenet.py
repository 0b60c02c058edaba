"""Head-only stylize on ImageNet models: trained on imagenet_sample, tested on Geirhos' stimuli."""

import argparse
import itertools

import numpy as np
from torchvision.utils import save_image

import cuecheck
from cuecheck.models.imagenet import SIXTEEN
from cuecheck.stats.changes import error_consistency
from cuecheck.synthetic.restyled import swatches

import common

MODELS = {"resnet18": "timm:resnet18.a1_in1k", "vit": "hf:google/vit-base-patch16-224"}


def photo_styles():
    """A repeated square from each training photograph outside the stimuli's 16 categories."""
    folder = common.OUTPUT / "photo-styles"
    if not folder.exists():
        data = cuecheck.load_images(common.unpacked("imagenet_sample") / "images")
        outside = np.setdiff1d(np.arange(len(data)), np.concatenate([*SIXTEEN.values()]))
        folder.mkdir()
        for row in outside:
            save_image(swatches(data, row[None], (224, 224))[0], folder / f"{row}.png")
    return folder


def audits(name, copies, styles):
    model, out = cuecheck.load_model(MODELS[name], crop=1), common.OUTPUT / f"shape-{name}"
    test = common.unpacked("imagenette_val") / "images"
    stimuli = {"cue-conflict.images": common.unpacked("cue_conflict") / "images"}
    options = {"probes": ["cue-conflict"], "overwrite": True, "quiet": True}
    cuecheck.mitigate(
        model,
        common.unpacked("imagenet_sample") / "images",
        test=test,
        remedies=["stylize"],
        settings={**stimuli, "train.copies": copies, "stylize.styles": styles},
        out=out,
        **options,
    )
    return {
        "as given": cuecheck.audit(model, test, settings=stimuli, **options),
        **{row: cuecheck.load_audit(out / "audits" / row) for row in ("erm", "stylize")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--copies", type=int, default=4)
    parser.add_argument("--styles", choices=("photos", "drawn"), default="photos")
    arguments, right = parser.parse_args(), {}
    styles = photo_styles() if arguments.styles == "photos" else None
    for name in arguments.models:
        for row, audit in audits(name, arguments.copies, styles).items():
            result = audit.results["cue-conflict"]
            table = audit.arrays[result.table]
            right.setdefault(row, {})[name] = (table["clean"] == table["label"])[table["conflict"]]
            print(
                f"{name}, {row}: shape bias {common.written(result.estimates['shape_bias'])}; "
                f"{result.details['shape_answers']} shape and {result.details['texture_answers']} "
                f"texture answers; accuracy {common.written(audit.accuracy)}",
                flush=True,
            )
    for row, models in right.items():
        for first, second in itertools.combinations(models, 2):
            kappa = error_consistency(models[first], models[second])
            print(f"{row}: kappa of {first} and {second} {kappa:.3f}")


if __name__ == "__main__":
    main()
