"""Small stand-ins for the files and variables that the manual's examples name."""

import csv
import functools
import re
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

import cuecheck
from cuecheck.models.builtin import SmallCnn

import common

HOME = common.OUTPUT / "manual"
STORE = HOME / "stand-ins"
CLASSES = ("cat", "dog", "ring")
SPLITS = {"train": 24, "val": 12, "test": 12}
NET = """import torch

from cuecheck.models.builtin import SmallCnn


def build():
    return {network}
"""


def picture(kind, bright, tagged, random):
    """A disc, a square or a ring, and its mask."""
    mask = Image.new("L", (32, 32))
    x, y = random.integers(9, 15, 2).tolist()
    box, pen = (x, y, x + 15, y + 15), ImageDraw.Draw(mask)
    if kind == 1:
        pen.rectangle(box, fill=255)
    else:
        pen.ellipse(box, fill=None if kind else 255, outline=255, width=3)
    pixels = random.normal(170 if bright else 60, 12, (32, 32, 3))
    pixels[np.array(mask) > 0] = random.uniform(0, 255, 3)
    if tagged:
        pixels[1:9, 1:9] = np.kron(np.indices((4, 4)).sum(0) % 2, np.ones((2, 2)))[..., None] * 255
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask


@functools.cache
def drawn(name, classes=CLASSES, tag_every=1, **counts):
    """`PART/CLASS/image`, with `PART.csv` and `all.csv`. Each count is a part's images a class.

    The first class has a tag in its corner, for the searches to find.
    """
    folder, random, rows = STORE / name, np.random.default_rng(list(name.encode())), []
    masks = STORE / f"{name}-masks"
    masks.mkdir(parents=True)
    for part, count in counts.items():
        for kind, label in enumerate(classes):
            (folder / part / label).mkdir(parents=True)
            for index in range(count):
                stem = f"{part}-{label}-{index}"
                files = folder / part / label / f"{stem}.png", masks / f"{stem}.png"
                pair = picture(kind, index % 2, kind == 0 and index % tag_every == 0, random)
                for image, file in zip(pair, files, strict=True):
                    image.save(file)
                rows.append((*files, label, ("dim", "bright")[index % 2], stem, part))
    tables = STORE / f"{name}-tables"
    tables.mkdir()
    for part in (*counts, "all"):
        with (tables / f"{part}.csv").open("w", newline="", encoding="utf-8") as file:
            heading = ("path", "mask", "label", "light", "patient", "split")
            width = 6 if part == "all" else 4
            chosen = (row for row in rows if part in (row[-1], "all"))
            csv.writer(file).writerows(row[:width] for row in (heading, *chosen))
    return folder


def manifests(name="small", **counts):
    drawn(name, **counts or SPLITS)
    return STORE / f"{name}-tables"


def photos():
    return drawn("photos", train=24, val=48, test=12)


@functools.cache
def sample(name, part, classes, count):
    """The first images of some classes of the reference data."""
    folder = STORE / name
    for label in classes:
        (folder / label).mkdir(parents=True)
        for file in sorted((common.unpacked(name) / part / label).iterdir())[:count]:
            shutil.copy(file, folder / label)
    return folder


@functools.cache
def made(benchmark, **settings):
    from cuecheck.cli import app

    options = [f"--set={benchmark}.{name}={value}" for name, value in settings.items()]
    app(["make", benchmark, str(STORE / benchmark), "--quiet", *options], standalone_mode=False)
    return STORE / benchmark


@functools.cache
def network(data, out, steps=2):
    """A narrow `builtin:small-cnn`, trained and saved."""
    start = cuecheck.load_model("builtin:small-cnn", arguments={"width": 8})
    settings = {"train.steps": steps, "train.batch_size": 32}
    cuecheck.mitigate(
        start, data, remedies=["erm"], probes=["watermark"], settings=settings, out=STORE / out
    )
    return STORE / out / "models" / "erm"


def model():
    return network(manifests("lessons", train=100, val=8, test=8) / "all.csv", "model", steps=120)


def module():
    from safetensors.torch import load_file

    trained = SmallCnn(len(CLASSES), 8)
    trained.load_state_dict(load_file(model() / "model.safetensors"))
    return trained.eval()


@functools.cache
def fixes():
    cuecheck.mitigate(
        cuecheck.load_model(model()),
        manifests() / "all.csv",
        remedies=["lle", "stylize", "cutmix", "auto"],
        probes=["background"],
        settings={"train.steps": 2, "train.copies": 1, "auto.lle": False, "auto.rounds": 1},
        out=STORE / "fixes",
    )
    return STORE / "fixes"


def written(name, content):
    STORE.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        (STORE / name).write_text(content, encoding="utf-8")
    else:
        torch.save(content.state_dict(), STORE / name)
    return STORE / name


@functools.cache
def exported():
    cuecheck.export(cuecheck.load_model(model()), STORE / "model.onnx")
    return STORE / "model.onnx"


def scans():
    """12-bit arrays, for a loader to read."""
    rows, random = ["path,label"], np.random.default_rng(0)
    STORE.mkdir(parents=True, exist_ok=True)
    for index in range(4):
        with (STORE / f"{index}.npy").open("wb") as file:
            np.save(file, random.integers(4096, size=(32, 32), dtype=np.uint16))
        rows.append(f"{STORE / f'{index}.npy'},{CLASSES[index % 2]}")
    return written("scans.csv", "\n".join(rows))


def fill_in(listed):
    """Labels the first 30 production images in a list that `mitigate` wrote, by their folders."""
    with listed.open(newline="", encoding="utf-8-sig") as file:
        paths = [Path(row["path"]) for row in csv.DictReader(file)]
    rows = (f"{path.resolve()},{path.parent.name * (n < 30)}" for n, path in enumerate(paths))
    listed.write_text("\n".join(["path,label", *rows]), encoding="utf-8")


def cars():
    return made("two-cues", train=80, val=16, test=16)


def scenes():
    """A manifest with co-objects, whose paths hold from any folder."""
    rows = (cars() / "train.csv").read_text("utf-8")
    return written("scenes.csv", re.sub("(images|masks)/", lambda m: f"{cars()}/{m[0]}", rows))


def dominoes():
    return made("dominoes", train=32, val=16, test=32)


PLACEHOLDERS = {
    "MODEL": model,
    "DATA": lambda: manifests() / "test.csv",
    "TRAIN": lambda: manifests() / "train.csv",
}
FILES = {
    "photos": photos,
    "data": lambda: drawn("small", **SPLITS),
    "train.csv": lambda: manifests() / "train.csv",
    "test.csv": lambda: manifests() / "test.csv",
    "all.csv": lambda: manifests() / "all.csv",
    "scans.csv": scans,
    "production": lambda: drawn("other", test=12) / "test",
    "cat.jpg": lambda: photos() / "test" / "cat" / "test-cat-0.png",
    "more-photos": lambda: photos() / "test" / "dog",
    "stamp-1.png": lambda: made("planted", cue="overlay", train=12, val=6, test=6) / "stamp.png",
    "imagenet-r": lambda: drawn("renditions", test=8) / "test",
    "site-b": lambda: manifests("site-b", test=8),
    "pets": lambda: drawn("pets", CLASSES[:2], train=14, test=8),
    "lesions": lambda: drawn("isic", ("melanoma", "nevus"), **SPLITS) / "train",
    "mnist": lambda: drawn("mnist", ("0", "1", "2"), train=20, test=8),
    "PACS": lambda: drawn("PACS", art_painting=10, cartoon=10, photo=10, sketch=10),
    "cifar10": lambda: sample("cifar10", "train", ("automobile", "cat", "truck"), 30),
    "stimuli": lambda: sample("cue_conflict", "images", ("cat", "dog"), 8),
    "cars": cars,
    "dominoes": dominoes,
    "slabs": lambda: made("slabs", train=100, val=100, test=200),
    "net.py": lambda: written("net.py", NET.format(network=f"SmallCnn({len(CLASSES)}, 8)")),
    "best.pt": lambda: written("best.pt", module()),
    "net.pt": lambda: written("net.pt", torch.nn.Linear(50, 2)),
    "model.onnx": exported,
    "twin": fixes,
    "audits/plain": lambda: fixes() / "audits" / "erm",
    **{f"audits/{name}": lambda n=name: fixes() / "audits" / n for name in ("cutmix", "lle")},
    **{
        f"fixes/models/{name}": lambda n=name: fixes() / "models" / n
        for name in ("auto", "lle", "stylize")
    },
}
# An example that holds the key means something else by these names.
SPECIAL = {
    "timm:": {
        "photos/val": lambda: sample("imagenette_val", "images", ("n01440764", "n03028079"), 8)
    },
    "slabs/": {"net.py": lambda: written("flat.py", NET.format(network="torch.nn.Linear(50, 2)"))},
    "dominoes/": {"MODEL": lambda: network(dominoes(), "dominoes-model")},
    "--probe slices": {"data": lambda: manifests("sliced", tag_every=2, train=24, test=80)},
    "TRAIN --processes": {"TRAIN": lambda: manifests() / "all.csv"},
    "RandomScene": {"train.csv": scenes},
}


def dataset_dict(image="image", label="label"):
    import datasets

    def part(split):
        files = sorted((drawn("small", **SPLITS) / split).glob("*/*.png"))
        columns = {image: [str(f) for f in files], label: [f.parent.name for f in files]}
        kinds = {image: datasets.Image(), label: datasets.ClassLabel(names=list(CLASSES))}
        return datasets.Dataset.from_dict(columns, features=datasets.Features(kinds))

    return datasets.DatasetDict(train=part("train"), validation=part("val"), test=part("test"))


def boxes(start, stop):
    masks = torch.zeros(4, 1, 224, 224, dtype=torch.bool)
    masks[..., start:stop, start:stop] = True
    return masks


VARIABLES = {
    "model": lambda: cuecheck.load_model(model()),
    "module": module,
    "names": lambda: list(CLASSES),
    "mean": lambda: (0.0, 0.0, 0.0),
    "std": lambda: (1.0, 1.0, 1.0),
    "train": lambda: cuecheck.load_images(manifests() / "train.csv"),
    "test": lambda: cuecheck.load_images(manifests() / "test.csv"),
    "dataset_dict": dataset_dict,
    "pets": lambda: dataset_dict("photo", "breed"),
    "numpy": lambda: np,
    "predict": lambda: lambda pixels: pixels.mean((2, 3)),
    "images": lambda: torch.rand(4, 3, 32, 32),
    "masks": lambda: boxes(60, 160),
    "co_object_masks": lambda: boxes(170, 210),
}
SPECIAL_VARIABLES = {
    "RandomScene": {"images": lambda: torch.rand(4, 3, 224, 224)},
    "onnxruntime": {"images": lambda: torch.rand(4, 3, 32, 32).numpy()},
}
