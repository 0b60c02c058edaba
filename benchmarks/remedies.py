"""Remedies on two-cues made of real images: Fashion-MNIST garments over CIFAR-10 scenes.

Needs Fashion-MNIST's IDX files, by default where Debian's dataset-fashion-mnist puts them.
"""

import argparse
import shutil
import statistics
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import cuecheck
from cuecheck.synthetic.two_cues import TwoCues

import common

KINDS = {"pullover": 2, "dress": 3, "coat": 4, "sneaker": 7, "bag": 8}  # Fashion-MNIST's labels
CO_OBJECTS = ("bag", "sneaker")
BACKGROUNDS = ("deer", "ship")
CUES = ("background", "co_object")
CELL = {"value", "verdict", "seeds"}


def cut_outs(fashion, kinds):
    folder = common.OUTPUT / "layers" / "-".join(kinds)
    if not folder.exists():
        images, labels = common.fashion_mnist(fashion, "train")
        for kind in kinds:
            (folder / kind).mkdir(parents=True)
            for row in np.flatnonzero(labels == KINDS[kind])[:4600]:
                grey = images[row]
                alpha = ndimage.binary_fill_holes(grey > 10) * np.uint8(255)
                Image.fromarray(np.dstack([grey] * 3 + [alpha])).save(folder / kind / f"{row}.png")
    return folder


def scenes():
    folder = common.OUTPUT / "layers" / "scenes"
    if not folder.exists():
        for kind in BACKGROUNDS:
            (folder / kind).mkdir(parents=True)
            for split in ("train", "test"):
                for file in (common.unpacked("cifar10") / split / kind).iterdir():
                    shutil.copy(file, folder / kind / f"{split}-{file.name}")
    return folder


def composed(options):
    agreement = 0.5 if options.no_shortcut else 0.95
    recipe = TwoCues(
        background_agreement=agreement,
        co_object_agreement=agreement,
        test=4000,
        objects=cut_outs(options.fashion, options.objects),
        backgrounds=scenes(),
        co_objects=cut_outs(options.fashion, CO_OBJECTS),
    )
    return recipe.make(options.data_seed).in_memory().splits


def figures(row, audits):
    """A comparison has no column for both cues in conflict, so each seed's audit is read."""
    folders = [audits, *sorted(audits.glob("seed-*"))]
    seeds = [cuecheck.load_audit(folder).results["groups"].estimates for folder in folders]
    both = [own[f"gap:{'+'.join(CUES)}"].value for own in seeds]
    return {
        **{cue: row.measures[f"groups.gap:{cue}"].model_dump(include=CELL) for cue in CUES},
        "both": {"value": statistics.fmean(both), "seeds": both},
        "in_distribution": statistics.fmean(own["id_accuracy"].value for own in seeds),
        "worst_group": row.worst_group_accuracy.value,
        "balanced": row.mean_group_accuracy.value,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("remedies", nargs="+")
    parser.add_argument("--objects", nargs=2, choices=KINDS, default=["coat", "pullover"])
    parser.add_argument("--fashion", type=Path, default=common.FASHION)
    parser.add_argument("--data-seed", type=int, default=1, help="tuning used 0")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--no-shortcut", action="store_true", help="train with both agreements at 0.5"
    )
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", default="remedies")
    options = parser.parse_args()
    splits, out = composed(options), common.OUTPUT / options.out
    comparison = cuecheck.mitigate(
        cuecheck.load_model("builtin:small-cnn", mean=0.5, std=0.25),
        splits["train"],
        val=splits["val"],
        test=splits["test"],
        remedies=options.remedies,
        probes=["groups"],
        settings={"train.seeds": options.seeds, **dict(item.split("=") for item in options.set)},
        out=out,
        overwrite=True,
        quiet=True,
    )
    if failed := comparison.failed_rows():
        raise SystemExit(f"{failed[0]} failed: {comparison.rows[failed[0]].failure}")
    rows = {name: figures(row, out / "audits" / name) for name, row in comparison.rows.items()}
    common.save(options.out, {"seeds": options.seeds, "rows": rows})


if __name__ == "__main__":
    main()
