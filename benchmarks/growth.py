"""Whether an audit's memory, time and report stay in hand as images and classes grow.

`images` runs the default audit on 2,000 and 20,000 photographs at 224 px, from an empty cache.
`classes` runs the default audit on 1,000 classes, with a short frequency search.
`production` gives `mitigate` a ResNet-18, with 200 and with 2,000 unlabelled photographs.
"""

import argparse
import csv
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import common

HOME = common.OUTPUT / "growth"
CLASSES, CELLS, SIDE = 1000, 8, 64


def tiny(outputs=10):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 16, 16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, outputs))


def patterns():
    return np.random.default_rng(0).random((CLASSES, 3, CELLS, CELLS), np.float32)


def matcher():
    """Knows each class by its coarse pattern."""
    known, head = torch.from_numpy(patterns()).flatten(1), nn.Linear(3 * CELLS**2, CLASSES)
    head.load_state_dict({"weight": known, "bias": -known.square().sum(1) / 2})
    return nn.Sequential(nn.AdaptiveAvgPool2d(CELLS), nn.Flatten(), head)


def audited(network, data, *options):
    """Peak memory in MB, CPU seconds and seconds of one audit."""
    cost = common.timed("audit", f"{__file__}:{network}", data, *options, "--overwrite")
    return cost["megabytes"], cost["cpu_seconds"], cost["seconds"]


def images(counts=(2000, 20_000)):
    photos, costs = sorted((common.unpacked("imagenette_val") / "images").glob("*/*")), []
    for count in counts:
        with tempfile.TemporaryDirectory(dir=HOME) as folder:
            for number in range(count):
                # Each copy joins another class, or the copies would be that class's mark.
                copy, place = divmod(number, len(photos))
                photo = photos[place]
                (target := Path(folder, f"class-{(place + copy) % 10}")).mkdir(exist_ok=True)
                os.link(photo, target / f"{number}.jpg")
            options = "--size", "224", "--out", HOME / f"audit-{count}"
            costs.append(audited("tiny", folder, *options))
    figures = {}
    for name, few, many in zip(("peak MB", "CPU seconds", "seconds"), *costs, strict=True):
        print(f"{name}: {few:.0f} and {many:.0f}, a ratio of {many / few:.2f}")
        figures[name] = few, many
    common.save("growth-images", figures)


def classes():
    folder, draws, rows = HOME / "classes", np.random.default_rng(1), [("path", "label", "site")]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for label, pattern in enumerate(patterns()):
        cells = pattern.transpose(1, 2, 0).repeat(SIDE // CELLS, 0).repeat(SIDE // CELLS, 1)
        for number in range(32 if label < 20 else 8):
            pixels = np.clip(cells + draws.normal(0, 0.1, cells.shape), 0, 1)
            Image.fromarray((255 * pixels).astype(np.uint8)).save(folder / f"{label}-{number}.png")
            rows.append((f"{label}-{number}.png", f"class {label:03}", "ab"[number % 2]))
    with (folder / "all.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    out = HOME / "audit-classes"
    short = "--set", "frequency.steps=2", "--set", "frequency.other_images=20"
    peak, cpu, _ = audited("matcher", folder / "all.csv", "--size", str(SIDE), *short, "--out", out)
    sizes = {name: (out / name).stat().st_size / 1e6 for name in ("report.html", "audit.json")}
    print(f"MB: {sizes}; peak {peak:.0f} MB; {cpu:.0f} CPU seconds")
    common.save("growth-classes", sizes)


def production(counts=(200, 2000)):
    photos = sorted((common.unpacked("imagenette_val") / "images").glob("*/*"))
    others = sorted((common.unpacked("bar") / "images").glob("*/**/*.jpg"))
    words = ["mitigate", "timm:resnet18.a1_in1k", listed("train", photos[::10])]
    words += ["--test", listed("test", photos[1::10]), "--remedy", "erm", "--probe", "watermark"]
    words += ["--allow", "background"]  # so that no helper model reads the photographs
    costs = [common.timed(*words, "--unlabelled", listed("others", others[:n])) for n in counts]
    common.save("growth-production", {"images": counts, "MB": [c["megabytes"] for c in costs]})


def listed(name, files):
    with (table := HOME / f"{name}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((one, one.parent.name) for one in files)])
    return table


def main():
    parts = {part.__name__: part for part in (images, classes, production)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    HOME.mkdir(parents=True, exist_ok=True)
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
