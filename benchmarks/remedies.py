"""Every remedy on two-cues made of real images: Fashion-MNIST garments over CIFAR-10 scenes.

Needs Fashion-MNIST's IDX files, by default where Debian's dataset-fashion-mnist puts them.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import cuecheck
from cuecheck.workflows.make import run_make

import common

OBJECTS = {"coat": 4, "pullover": 2}
CO_OBJECTS = {"bag": 8, "sneaker": 7}
BACKGROUNDS = ("deer", "ship")
GAPS = ("groups.gap:background", "groups.gap:co_object")
CELL = {"value", "verdict", "seeds"}


def layers(fashion):
    home = common.OUTPUT / "layers"
    if not home.exists():
        images, labels = common.fashion_mnist(fashion, "train")
        for layer, kinds in (("objects", OBJECTS), ("co_objects", CO_OBJECTS)):
            for kind, label in kinds.items():
                (home / layer / kind).mkdir(parents=True)
                for row in np.flatnonzero(labels == label)[:4600]:
                    grey = images[row]
                    alpha = ndimage.binary_fill_holes(grey > 10) * np.uint8(255)
                    Image.fromarray(np.dstack([grey] * 3 + [alpha])).save(
                        home / layer / kind / f"{row}.png"
                    )
        for kind in BACKGROUNDS:
            for split in ("train", "test"):
                (home / "backgrounds" / kind).mkdir(parents=True, exist_ok=True)
                for file in (common.unpacked("cifar10") / split / kind).iterdir():
                    shutil.copy(file, home / "backgrounds" / kind / f"{split}-{file.name}")
    return {f"two-cues.{layer}": home / layer for layer in ("objects", "co_objects", "backgrounds")}


def composed(fashion, seed, agreement):
    folder = common.OUTPUT / f"two-cues-{seed}-{agreement}"
    if not (folder / "benchmark.json").exists():
        cues = {f"two-cues.{cue}_agreement": agreement for cue in ("background", "co_object")}
        run_make(
            "two-cues",
            folder,
            {**layers(fashion), **cues, "two-cues.test": 4000},
            seed=seed,
            quiet=True,
        )
    return folder


def show(comparison):
    print("| Remedy | Background gap | Co-object gap | Worst group | Balanced |")
    for name, row in comparison.rows.items():
        if row.failure:
            print(f"| `{name}` | {row.failure} |")
            continue
        cells = [
            f"{row.measures[key].value:.3f} "
            f"{'' if name == comparison.baseline else row.measures[key].verdict}"
            for key in GAPS
        ]
        accuracies = (f"{e.value:.3f}" for e in (row.worst_group_accuracy, row.mean_group_accuracy))
        print(f"| `{name}` | {' | '.join([*cells, *accuracies])} |")
    print("recommended:", comparison.recommended, flush=True)


def figures(comparison):
    return {
        name: {
            **{key.split(":")[1]: row.measures[key].model_dump(include=CELL) for key in GAPS},
            "worst_group": row.worst_group_accuracy.value,
            "balanced": row.mean_group_accuracy.value,
        }
        for name, row in comparison.rows.items()
        if not row.failure
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("remedies", nargs="*", default=["all"])
    parser.add_argument("--fashion", type=Path, default=common.FASHION)
    parser.add_argument("--data-seed", type=int, default=1, help="tuning used 0")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--no-shortcut", action="store_true", help="train with both agreements at 0.5"
    )
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", default="remedies")
    options = parser.parse_args()
    data = composed(options.fashion, options.data_seed, 0.5 if options.no_shortcut else 0.95)
    settings = {"train.seeds": options.seeds, **dict(item.split("=") for item in options.set)}
    if {"all", "overlay-aug"} & set(options.remedies):  # there is no stamp here, so any will do
        Image.new("RGB", (8, 4), "yellow").save(stamp := common.OUTPUT / "stamp.png")
        settings["overlay-aug.image"] = stamp
    comparison = cuecheck.mitigate(
        cuecheck.load_model("builtin:small-cnn", mean=0.5, std=0.25),
        data,
        remedies=options.remedies,
        probes=["groups"],
        settings=settings,
        out=common.OUTPUT / options.out,
        seed=options.seed,
        overwrite=True,
    )
    show(comparison)
    common.save(options.out, {"seeds": options.seeds, "rows": figures(comparison)})


if __name__ == "__main__":
    main()
