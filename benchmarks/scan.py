"""What `cuecheck scan` finds in real images.

python benchmarks/scan.py [natural] [planted] [copies] [low-detail]
"""

import csv
import io
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import cuecheck

from common import FASHION, fashion_mnist, save, unpacked

LEARNED = ("file-properties", "borders", "colour-statistics", "noise", "spectrum")
SUFFIXES = {".jpg", ".jpeg", ".webp", ".png"}


def files_in(folder):
    return sorted(file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES)


def opened(file):
    with Image.open(file) as image:
        return image.convert("RGB")


def manifest(path, files, labels, splits=None):
    with path.open("w", newline="") as file:
        rows = zip(files, labels, splits or [""] * len(files), strict=True)
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return path


def shuffled_labels(count, classes, seed=0):
    return np.random.default_rng(seed).permutation(count) % classes


def flagged(result):
    return [name for name, found in result.classes.items() if found.verdict == "relies"]


def natural(scratch):
    for name, data in (
        ("cifar10", unpacked("cifar10")),
        ("imagenette", unpacked("imagenette_val") / "images"),
    ):
        for scan, result in cuecheck.scan(data, quiet=True).results.items():
            figures = {key: estimate.value for key, estimate in result.estimates.items()}
            if result.status == "ok":
                summary = {"verdict": result.verdict, "classes": len(flagged(result))}
                yield f"{name} {scan}", summary | figures


def recompressed(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return opened(file)


def resized(image, factor, resampling=Image.Resampling.BICUBIC):
    return image.resize([round(factor * length) for length in image.size], resampling)


def cast(image, strength):
    gains = np.array([1 + strength, 1, 1 - strength])
    return Image.fromarray((np.asarray(image) * gains).clip(0, 255).round().astype(np.uint8))


# For each: the scan that should flag it, the edit, and the JPEG quality that it is saved at.
PLANTS = {
    "quality 75": ("file-properties", lambda image: image, 75),
    "size": ("file-properties", lambda image: resized(image, 1.25), 95),
    "cast 10%": ("colour-statistics", lambda image: cast(image, 0.1), 95),
    "cast 20%": ("colour-statistics", lambda image: cast(image, 0.2), 95),
    "quality 50, saved again": ("noise", lambda image: recompressed(image, 50), 95),
}


def planted(scratch):
    """Labels are dealt at random, so only the plant on class 0 sets any class apart."""
    for name, files, counts in (
        ("cifar10", files_in(unpacked("cifar10") / "test"), (10, 100)),
        ("imagenette", files_in(unpacked("imagenette_val") / "images"), (10,)),
    ):
        plain = [scratch / f"{index}.jpg" for index in range(len(files))]
        for file, target in zip(files, plain, strict=True):
            opened(file).save(target, quality=95)
        for classes in counts:
            labels = shuffled_labels(len(files), classes)
            for plant, (scan, edit, quality) in PLANTS.items():
                paths = list(plain)
                for row in np.flatnonzero(labels == 0):
                    paths[row] = scratch / f"odd-{row}.jpg"
                    edit(opened(files[row])).save(paths[row], quality=quality)
                paths = [path.name for path in paths]  # folds follow the paths
                listed = manifest(scratch / "planted.csv", paths, labels)
                result = cuecheck.scan(listed, scans=[scan], quiet=True).results[scan]
                manifest(listed, paths, shuffled_labels(len(files), classes, seed=1 + len(plant)))
                control = cuecheck.scan(listed, scans=LEARNED, quiet=True, no_images=True)
                figures = {
                    "flagged": flagged(result),
                    "accuracy": result.classes["0"].estimates["balanced_accuracy"].value,
                    "flagged when shuffled": control.probes_with(["relies"]),
                }
                about = {"data": name, "classes": classes, "plant": plant}
                yield f"{name}, {classes} classes, {plant}", about | figures


def copy_sets(data):
    scan = cuecheck.scan(data, scans=["duplicates"], quiet=True, no_images=True)
    table = scan.arrays[scan.table]
    return dict(zip(table["path"].tolist(), table["copy"].tolist(), strict=True))


def copies(scratch):
    """A hundred test images are copies of training images, made in each way."""
    for name, files, factors in (
        ("cifar10", files_in(unpacked("cifar10") / "test"), (0.75, 2)),
        ("imagenette", files_in(unpacked("imagenette_val") / "images"), (0.25, 0.5, 1.5)),
    ):
        ways = [(factor, 85) for factor in factors] + [(1, 75), (1, 50)]
        originals = np.random.default_rng(0).permutation(len(files))[: 100 * len(ways)]
        made = {}
        for index, row in enumerate(originals):
            factor, quality = ways[index % len(ways)]
            made[copy := scratch / f"{name}-{index}.jpg"] = files[row]
            resized(opened(files[row]), factor).save(copy, quality=quality)
        splits = ["train"] * len(files) + ["test"] * len(made)
        labels = [file.parent.name for file in (*files, *made.values())]
        sets = copy_sets(manifest(scratch / "copies.csv", [*files, *made], labels, splits))
        found = [sets[str(copy)] == sets[str(original)] for copy, original in made.items()]
        for index, (factor, quality) in enumerate(ways):
            share = float(np.mean(found[index :: len(ways)]))
            yield f"{name}, size × {factor}, quality {quality}", {"found": share}
        merged = len(files) - len({sets[str(file)] for file in files})
        yield f"{name}, originals", {"images": len(files), "taken for copies": merged}


def low_detail(scratch):
    """Fashion-MNIST's garments are simple and alike, so few should pass for copies."""
    images, labels = fashion_mnist(FASHION, "t10k")
    files = [scratch / f"{index}.png" for index in range(len(images))]
    for file, pixels in zip(files, images, strict=True):
        Image.fromarray(pixels).save(file)
    sets = copy_sets(manifest(scratch / "fashion.csv", files, labels))
    yield "fashion", {"images": len(files), "taken for copies": len(files) - len({*sets.values()})}


PARTS = {part.__name__.replace("_", "-"): part for part in (natural, planted, copies, low_detail)}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        scratch, figures = Path(tempfile.mkdtemp()), {}
        try:
            for title, found in PARTS[part](scratch):
                figures[title] = found
                rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in found.items()}
                print(f"{title}: {rounded}", flush=True)
        finally:
            shutil.rmtree(scratch)
        save(f"scan-{part}", figures)
