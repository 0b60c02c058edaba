"""`object-pool` and `object-teacher` on images in unusual places.

Half of those images are given without labels and the other half is scored, and then the halves
change places. `bar` has real places. `pets` has each breed cut out and put in a place of its own.
"""

import argparse
import csv
import shutil
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

import cuecheck
from cuecheck.cues.concepts.teacher import teacher_of
from cuecheck.engine.run import Run
from cuecheck.stats.measures import Share
from cuecheck.workflows.mitigation.plan import MitigationPlan
from cuecheck.workflows.mitigation.production import check_production
from cuecheck.workflows.mitigation.splits import checked, find_splits, readable
from cuecheck.workflows.mitigation.start import start_from
from cuecheck.workflows.mitigation.trainer import Trainer

import common
from zoo import models, tasks

HANDED_BACK = 30
_PLACES = {"Abyssinian": "climbing", "Bengal": "diving", "american_bulldog": "fishing"}
_USUAL_SHARE = 0.95
_BALANCED = Share(column="prediction", equals="label", balance="label")


def written(file, rows):
    with file.open("w", newline="", encoding="utf-8") as opened:
        writer = csv.DictWriter(opened, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return file


def bar(home):
    """Returns the rows in usual places, with their splits, and those in unusual ones."""
    folder = common.unpacked("bar")
    return (
        [{**row, "path": str(folder / row["path"])} for row in tasks.rows_of("bar", name)]
        for name in ("usual.csv", "unusual.csv")
    )


def pets(home):
    """The official test images stand for production, each in another breed's place."""
    folder, draw, usual, unusual = common.unpacked("pets"), np.random.default_rng(0), [], []
    scenes = tasks.rows_of("bar", "usual.csv")
    for number, row in enumerate(tasks.rows_of("pets", "labels.csv")):
        own = row["split"] == "train" and draw.random() < _USUAL_SHARE
        place = draw.choice([p for breed, p in _PLACES.items() if (breed == row["breed"]) == own])
        file = draw.choice([scene["path"] for scene in scenes if scene["label"] == place])
        pet = Image.open(folder / row["file"]).convert("RGB")
        image = ImageOps.fit(Image.open(common.unpacked("bar") / file).convert("RGB"), pet.size)
        outline = Image.fromarray(np.asarray(Image.open(folder / row["mask"])) == 1).convert("L")
        image.paste(pet, mask=outline.filter(ImageFilter.GaussianBlur(1)))
        image.save(path := home / f"{number}.jpg", quality=90)
        listed = {"path": str(path), "label": row["breed"]}
        if row["split"] == "train":
            usual.append({**listed, "split": "train" if len(usual) % 5 else "test"})
        else:
            unusual.append(listed)
    return usual, unusual


def original(usual):
    """A logistic head on a frozen ResNet-18."""
    rows = [row for row in usual if row["split"] == "train"]
    classes = sorted({row["label"] for row in rows})
    images = [Image.open(row["path"]).convert("RGB") for row in rows]
    module = models.network("resnet18", len(classes))
    weights = models.trained("resnet18", "head", images, [classes.index(r["label"]) for r in rows])
    module.load_state_dict(weights, strict=False)
    return models.classifier(module, classes)


class Study:
    """Trains as `mitigate` does, with its defaults, and scores in place of its audits."""

    def __init__(self, name):
        self.home = common.OUTPUT / f"objects-{name}"
        shutil.rmtree(self.home, ignore_errors=True)
        self.home.mkdir(parents=True)
        usual, self.unusual = {"bar": bar, "pets": pets}[name](self.home)
        self.usual, self.model = written(self.home / "usual.csv", usual), original(usual)
        self.run = Run(device="cpu", quiet=True)
        everything = cuecheck.load_images(written(self.home / "unusual.csv", self.unusual))
        self.scored = readable(everything, "", self.run)[0]
        self.answers = {}  # by row: for the unusual images
        self.usual_scores = {}

    def trainer(self, out, **production):
        plan = MitigationPlan(remedies=["object-teacher"], out=self.home / out)
        splits = checked(find_splits(self.usual, None, None, **production), self.run)
        start = start_from(self.model, splits, plan.train, self.run)
        return Trainer(self.model, start, splits, plan, self.run)

    def score(self, row, trainer, remedy, scored):
        """The teacher answers from its cached pass, as its saved model does from the pixels."""
        sets = self.scored.select(scored), trainer.test
        if remedy == "object-pool":
            teacher = teacher_of(trainer.start.model, trainer.context("erm", 0))
            there, here = (teacher.chances(data).argmax(1).numpy() for data in sets)
        else:
            model = trainer.trained(remedy, 0) if remedy else self.model
            there, here = (self.run.predict(model, data)["prediction"] for data in sets)
        self.answers.setdefault(row, np.full(len(self.scored), -1))[scored] = there
        self.usual_scores.setdefault(row, []).append(balanced(trainer.test, here)["value"])
        print(row, f"{balanced(sets[0], there)['value']:.3f}", flush=True)

    def fold(self, number, given, scored):
        paths = [{"path": self.unusual[row]["path"]} for row in given]
        trainer = self.trainer(f"{number}", unlabelled=written(self.home / "given.csv", paths))
        production = check_production(trainer)
        for remedy in ("object-pool", "object-teacher"):
            self.score(remedy, trainer, remedy, scored)
        with (file := trainer.plan.out / production.to_label).open(encoding="utf-8-sig") as opened:
            rows = list(csv.DictReader(opened))
        truth = {Path(row["path"]).resolve(): row["label"] for row in self.unusual}
        for row in rows[:HANDED_BACK]:
            row["label"] = truth[Path(row["path"]).resolve()]
        trainer = self.trainer(f"{number}-labelled", labelled=written(file, rows))
        self.score(f"erm with {HANDED_BACK} labels", trainer, "erm", scored)
        return production.model_dump()


def balanced(data, answers):
    return _BALANCED.estimate(data.table.with_columns(prediction=answers)).model_dump()


def measured(name):
    study = Study(name)
    order = np.random.default_rng(0).permutation(len(study.unusual))
    halves, plain = np.array_split(order, 2), study.trainer("plain")
    alone = {"original": None, "erm": "erm", "object-pool without production images": "object-pool"}
    for row, remedy in alone.items():
        study.score(row, plain, remedy, order)
    warnings = [study.fold(n, halves[n], halves[1 - n]) for n in range(2)]
    rows = {
        row: {
            "unusual": balanced(study.scored, answers),
            "halves": [balanced(study.scored.select(h), answers[h])["value"] for h in halves[::-1]],
            "usual": float(np.mean(study.usual_scores[row])),
        }
        for row, answers in study.answers.items()
    }
    return {"images": len(order), "rows": rows, "production": warnings}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("bar", "pets"))
    name = parser.parse_args().name
    torch.manual_seed(0)
    figures = measured(name)
    common.save(f"objects-{name}", {**figures, "seconds": round(time.process_time())})


if __name__ == "__main__":
    main()
