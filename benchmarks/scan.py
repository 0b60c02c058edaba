"""What `cuecheck scan` finds in real images, and how long it takes.

python benchmarks/scan.py [speed] [natural] [planted] [copies] [low-detail]
"""

import csv
import io
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import cuecheck

from common import FASHION, fashion_mnist, save, unpacked

LEARNED = ("file-properties", "borders", "colour-statistics", "noise", "spectrum")
PHOTOS = {"imagenette_val": "images", "pets": "images", "imagenet_sample": "images"}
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


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def timed(data, files, scratch, repeats=3):
    """The least CPU time of decoding with plain Pillow, and of a whole scan with its report."""
    decoding, scanning = [], []
    for _ in range(repeats):
        decoding.append(cpu_seconds(lambda: [np.asarray(opened(file)).shape for file in files]))
        options = {"out": scratch / "out", "overwrite": True, "quiet": True}
        scanning.append(cpu_seconds(lambda: cuecheck.scan(data, **options)))  # noqa: B023
    seconds = {"decode": min(decoding), "scan": min(scanning)}
    return {"images": len(files), **seconds, "ratio": seconds["scan"] / seconds["decode"]}


def speed(scratch):
    """Imports are left out: they cost the same for any number of images."""
    cifar = unpacked("cifar10")
    small = files_in(cifar)
    yield "32 px WebP", timed(cifar, small, scratch)
    photos = [file for name, part in PHOTOS.items() for file in files_in(unpacked(name) / part)]
    listed = manifest(scratch / "photos.csv", photos, shuffled_labels(len(photos), 10))
    yield "photos", timed(listed, photos, scratch)
    folder = unpacked("imagenette_val") / "images"
    yield "imagenette", timed(folder, files_in(folder), scratch)

    # Turns and flips make different images of the same kind, so the search for copies is real.
    many = []
    for turn in (None, *list(Image.Transpose)[:3]):
        for index, file in enumerate(small):
            many.append(scratch / "many" / file.parent.name / f"{turn}-{index}.png")
            many[-1].parent.mkdir(parents=True, exist_ok=True)
            image = opened(file)
            (image if turn is None else image.transpose(turn)).save(many[-1], compress_level=1)
    seconds = []
    for files in (many[::10], many):
        listed = manifest(scratch / "many.csv", files, [file.parent.name for file in files])
        seconds.append(timed(listed, files, scratch, repeats=2))
        yield f"32 px PNG, {len(files)}", seconds[-1]
    yield "ten times the images", {"ratio": seconds[1]["scan"] / seconds[0]["scan"]}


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


PARTS = {
    part.__name__.replace("_", "-"): part for part in (speed, natural, planted, copies, low_detail)
}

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
