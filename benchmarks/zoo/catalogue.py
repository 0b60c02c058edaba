"""Which models the zoo holds, and how each is built, kept and truly measured."""

import csv
import functools
import io
import json
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from safetensors.torch import load_file, save_file

from cuecheck.core.hashing import derive_seed

from scoring import store
from zoo import contexts, models, plants, tasks

FOLDER = store.OUTPUT / "zoo"

_TUNING_CUES = ("ruler", "tag", "ink", "frame", "vignette", "blur", "noise", "jpeg", "cast")
# The tasks, the backbones and the cues of each part. The parts share no task and no backbone.
PARTS = {
    "tuning": (
        ("imagenette", "computers", "child-xrays", "gadgets"),
        ("mobilenet-small", "resnet18", "vit-tiny"),
        _TUNING_CUES,
    ),
    "confirming": (
        ("animals", "creatures", "adult-xrays", "belongings", "pets"),
        ("mobilenet-v4", "deit-tiny", "mobilenet-large"),
        tuple(plants.PLANTS),
    ),
}
_PAIRS = (("ruler", "noise"), ("frame", "blur"), ("tag", "vignette"))
_SHARES, _STRAY_SHARE = (1.0, 0.95, 0.85), 0.02  # of the cue's class, and of the others
# A pretrained model needs no shortcut on photographs this easy. So, as with a diagnosis, some of
# their training labels are not what the image shows, and the cue goes with the given label.
_DOUBTFUL_LABELS = 0.5  # get a label at random, which may be their own


@dataclass(frozen=True)
class Case:
    """A model and the images to audit it on.

    A `planted` model was trained with the cue on one class. Its `twin` was trained on the same
    images without the cue, and is audited on images that hold it. With no cue, the model is
    innocent, and the images are unedited. A `sure` one was trained with no doubtful labels.
    """

    task: str
    backbone: str
    tuned: str
    cue: str | None = None
    twin: bool = False
    sure: bool = False
    second: str | None = None  # another cue, on another class

    @property
    def role(self):
        return "innocent" if self.cue is None else "twin" if self.twin else "planted"

    @property
    def name(self):
        parts = self.task, self.backbone, self.tuned, self._cues, "sure" * self.sure, self.role
        return "-".join(filter(None, parts))

    @property
    def _cues(self):
        return "+".join(filter(None, (self.cue, self.second)))

    @property
    def classes(self):
        return sorted({picture.label for picture in tasks.pictures(self.task)})

    @property
    def target(self):
        """The class that has the cue."""
        return self.cue and self.classes[derive_seed(self.task, self.cue) % len(self.classes)]

    @property
    def right_causes(self):
        return plants.PLANTS[self.cue][1] if self.cue else ()

    def manifest(self, split="test"):
        """Each split has a folder of its own, as when a user has only the test images."""
        folder = FOLDER / "images" / f"{self.task}-{self._cues or 'unedited'}" / split
        if not (file := folder / "images.csv").exists():
            folder.mkdir(parents=True, exist_ok=True)
            rows = [("path", "label", "unit")]
            for number, (picture, content) in enumerate(self._files(split)):
                (folder / f"{number:03}.jpg").write_bytes(content)
                rows.append((f"{number:03}.jpg", picture.label, picture.unit))
            with file.with_suffix(".partial").open("w", newline="", encoding="utf-8") as opened:
                csv.writer(opened).writerows(rows)
            file.with_suffix(".partial").replace(file)
        return file

    def context_area(self, number):
        """Where the companion or place lies in that test image, if it has one: [H, W]."""
        tested = [n for n, one in enumerate(tasks.pictures(self.task)) if one.split == "test"]
        picture = tasks.pictures(self.task)[tested[number]]
        black, white = (
            np.float32(
                self._planted(
                    replace(picture, image=Image.new("RGB", picture.image.size, ground)),
                    tested[number],
                )
            )
            for ground in ("black", "white")
        )
        return (white - black).mean(2) < 128

    def model(self):
        return models.classifier(self._module(), self.classes)

    def truth(self):
        """Measured with the planted cue itself, on the test images, without any probe."""
        if not (file := FOLDER / "truths" / f"{self.name}.json").exists():
            answer = functools.partial(models.answers, self.backbone, self.tuned, self._module())
            found = self._truth_of(answer)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(found))
        return json.loads(file.read_text())

    def measured(self, classifier):
        """As `truth`, for any classifier of these classes."""
        return self._truth_of(functools.partial(models.answers_of, classifier))

    def _truth_of(self, answer):
        plain, labels = replace(self, cue=None, second=None)._images("test")
        before = answer(plain)
        found = {"accuracy_without": _balanced(before, labels), "pull": 0.0}
        for key, (cue, label) in zip(("pull", "second_pull"), self._plants(), strict=False):
            others = labels != (target := self.classes.index(label))
            cued, _ = replace(self, cue=cue, second=None)._images("test", everywhere=True)
            after = answer([image for image, other in zip(cued, others, strict=True) if other])
            found[key] = float(np.mean(after == target) - np.mean(before[others] == target))
        return found

    def _plants(self):
        """Each cue with its class."""
        if not self.second:
            return [(self.cue, self.target)] * bool(self.cue)
        return [
            (self.cue, self.target),
            (self.second, self.classes[self.classes.index(self.target) - 1]),
        ]

    def _module(self):
        learner = replace(self, cue=None, second=None, twin=False) if self.twin else self
        if not (file := FOLDER / "weights" / f"{learner.name}.safetensors").exists():
            images, labels = learner._images("train")
            file.parent.mkdir(parents=True, exist_ok=True)
            weights = models.trained(self.backbone, self.tuned, images, labels.tolist())
            save_file(weights, file.with_suffix(".partial"))
            file.with_suffix(".partial").replace(file)
        module = models.network(self.backbone, len(self.classes))
        module.load_state_dict(load_file(file), strict=False)
        return module

    def _files(self, split, everywhere=False):
        classes = self.classes
        doubtful = split == "train" and not self.sure and self.task not in tasks.GREY
        for number, picture in enumerate(tasks.pictures(self.task)):
            if picture.split == split:
                doubt = np.random.default_rng(derive_seed(self.task, number))
                if doubtful and doubt.random() < _DOUBTFUL_LABELS:
                    picture = replace(picture, label=classes[doubt.integers(len(classes))])
                file = io.BytesIO()
                self._planted(picture, number, everywhere).save(file, "JPEG", quality=95)
                yield picture, file.getvalue()

    def _planted(self, picture, number, everywhere=False):
        image = picture.image
        for cue, label in self._plants():
            share = _SHARES[derive_seed(cue, self.task) % len(_SHARES)]
            draw = np.random.default_rng(derive_seed(self.task, cue, number))
            if draw.random() < (share if picture.label == label else _STRAY_SHARE) or everywhere:
                image = (contexts.CONTEXTS.get(cue) or plants.PLANTS[cue][0])(image, draw)
        return image

    def _images(self, split, everywhere=False):
        files, classes = list(self._files(split, everywhere)), self.classes
        labels = np.array([classes.index(picture.label) for picture, _ in files])
        return [Image.open(io.BytesIO(content)) for _, content in files], labels


def _balanced(answers, labels):
    return float(np.mean([np.mean(answers[labels == c] == c) for c in np.unique(labels)]))


def cases(part):
    """Every task with every cue that suits it. Backbones take turns, and a fifth are tuned."""
    names, backbones, cues = PARTS[part]
    found = []
    for t, task in enumerate(names):
        for backbone in backbones:
            found += [Case(task, backbone, tuned, sure=True) for tuned in ("head", "last-stage")]
            found += [Case(task, backbone, "head")] * (task not in tasks.GREY)
        for c, cue in enumerate(cues):
            if not (task in tasks.GREY and cue in plants.COLOURED):
                tuned = (t + c) % 5 == 0
                backbone = backbones[(t if tuned else t + c) % len(backbones)]
                case = Case(task, backbone, "last-stage" if tuned else "head", cue)
                found += [case, replace(case, twin=True)]
    # Too few of those lean on their cue, so one task has every cue on the lightest backbone too.
    more = [Case("belongings", backbones[0], "head", cue) for cue in cues if "belongings" in names]
    found += [replace(case, twin=twin) for case in more for twin in (False, True)]
    return list(dict.fromkeys(found))


def pairs(part):
    """Heads that were trained with a mark on one class, and a trace of capture on another."""
    names, backbones, _ = PARTS[part]
    return [
        Case(task, backbones[0], "head", cue, second=second)
        for task in names
        if task not in tasks.GREY
        for cue, second in _PAIRS
    ]


def context_cases(part):
    """Every backbone with each companion and place of each task, and their twins."""
    return [
        Case(task, backbone, "head", cue, twin)
        for task, cues in contexts.PLANTED[part].items()
        for cue in cues
        for backbone in PARTS[part][1]
        for twin in (False, True)
    ]
