"""The object teacher and its two remedies, with a helper model that goes by colour."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import cuecheck
from cuecheck.core.errors import InputError, NothingToTreatError
from cuecheck.cues.concepts.discovery import Search
from cuecheck.cues.concepts.teacher import taught, teacher_of
from cuecheck.probing.backbone import load_backbone
from cuecheck.workflows.mitigation.plan import MitigationPlan
from cuecheck.workflows.mitigation.splits import checked, find_splits
from cuecheck.workflows.mitigation.start import start_from
from cuecheck.workflows.mitigation.trainer import Trainer

import helpers
import places

pytestmark = pytest.mark.usefixtures("colour_helper")


@pytest.fixture(scope="module")
def folder(places_file, tmp_path_factory):
    """The usual scenes in train.csv, val.csv and test.csv, and others in the class folders of
    `production`, where `b` and `c` lie on water and `a` has a ball beside it."""
    home = tmp_path_factory.mktemp("teacher")
    # Draws follow the listed paths, so these must not hold the temporary folder's name.
    shutil.copytree(places_file.parent, home / "places")
    for name, numbers in {"train": range(38), "val": range(38, 41), "test": range(41, 47)}.items():
        rows = [f"places/{c}{n}.png,{c}" for c in places.CLASSES for n in numbers]
        (home / f"{name}.csv").write_text("\n".join(["path,label", *rows]))
    for label, name in enumerate(places.CLASSES):
        (home / "production" / name).mkdir(parents=True)
        for shift in range(6):
            image = Image.new("RGB", (84, 84), places.WATER if label else places.GROUNDS[1])
            pen = ImageDraw.Draw(image)
            pen.ellipse((21 + shift, 23, 59 + shift, 61), places.OBJECTS[label])
            if not label:
                pen.rectangle((0, 55, 23, 78), places.BALL)
            image.save(home / "production" / name / f"{shift}.png")
    return home


def reliant():
    return places.reader(water=0.4, ball=3.0)


def trainer_for(folder, allow=(), unlabelled="production"):
    run, plan = helpers.quiet_run(), MitigationPlan(allow=allow)
    splits = checked(find_splits(folder, None, None, unlabelled and folder / unlabelled), run)
    return Trainer(reliant(), start_from(reliant(), splits, plan.train, run), splits, plan, run)


def mitigate(folder, *remedies, **options):
    options = {"unlabelled": folder / "production", "out": "fixes", "quiet": True, **options}
    return cuecheck.mitigate(reliant(), folder, remedies=remedies, probes=["colour"], **options)


def accuracy(model, folder):
    batch = cuecheck.load_images(folder / "production").load(range(18), model.spec)
    return float((model(batch.images).argmax(1) == batch.labels).float().mean())


def listed(name="fixes/to_label.csv"):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_both_remedies_learn_the_object_and_their_models_reload_without_the_helper(
    folder, monkeypatch
):
    before = torch.get_rng_state()
    settings = {"train.layers": "head", "train.steps": 100, "train.learning_rate": 1.0}
    comparison = mitigate(folder, "object-pool", "object-teacher", settings=settings)
    assert torch.equal(torch.get_rng_state(), before)
    stages = comparison.rows["object-teacher"].training.stages
    assert [(s.name, s.steps, s.extra) for s in stages] == [
        ("teacher", 0, True),
        ("training", 100, False),
    ]
    monkeypatch.setattr("cuecheck.probing.backbone.load_network", None)
    names = "erm", "object-pool", "object-teacher"
    models = {name: cuecheck.load_model(f"fixes/models/{name}") for name in names}
    scores = {name: accuracy(model, folder) for name, model in models.items()}
    assert scores.pop("erm") < 0.5
    assert scores == {"object-pool": 1, "object-teacher": 1}
    saved = json.loads(Path("fixes/models/object-pool/model.json").read_text())
    assert saved["built_from"] == "graph"

    found = cuecheck.load_comparison("fixes").production
    assert (found.disagreement.value, found.test_disagreement.value, found.warns) == (1, 0, True)
    assert 0 < found.excess.low < 1
    assert "expect it to do worse in production" in Path("fixes/report.html").read_text("utf-8")
    rows = listed()
    assert {row["teacher says"] for row in rows[:3]} == set(places.CLASSES)
    assert all(row["teacher says"] == Path(row["path"]).parent.name for row in rows)
    assert [row["label"] for row in rows] == [""] * 18


def test_auto_mends_a_place_by_the_teacher_and_never_by_an_edit(folder):
    def auto(unlabelled):
        run, model = helpers.quiet_run(), places.reader(water=1)
        settings = {"train.layers": "head", "train.steps": 100, "train.learning_rate": 1.0}
        plan = MitigationPlan(probes=["concepts"], settings=settings, allow=["colour", "watermark"])
        splits = checked(find_splits(folder, None, None, unlabelled), run)
        trainer = Trainer(model, start_from(model, splits, plan.train, run), splits, plan, run)
        return accuracy(model, folder), trainer.trained("auto", 0)

    with pytest.raises(NothingToTreatError, match=r"flagged places.*--unlabelled") as raised:
        auto(None)
    assert raised.value.suggests == ["object-pool"]
    before, fixed = auto(folder / "production")
    assert (before < 0.7, accuracy(fixed, folder)) == (True, 1)
    assert (fixed.remedied.edits, fixed.remedied.suggests) == ([], ["object-pool"])


def test_the_teacher_takes_one_pass_and_no_test_image_and_weighs_production_as_half(folder):
    trainer = trainer_for(folder)
    context = trainer.context("erm", 0)
    train, sampling = taught(trainer.start.model, context)
    taught(trainer.start.model, trainer.context("erm", 1))
    assert places.ByColour.seen == 114 + 9 + 18
    assert np.array_equal(train.table["id"][:114], context.train.table["id"])
    assert np.bincount(train.table["label"][114:]).tolist() == [6, 6, 6]
    assert sampling.weights[114:].sum() == pytest.approx(0.5)


def test_a_companion_is_left_out_and_an_allowed_concept_is_kept(folder):
    def teacher(*allow):
        trainer = trainer_for(folder, allow, unlabelled=None)
        return teacher_of(trainer.start.model, trainer.context("erm", 0))

    def share(fitted, colour):
        """How much of a colour the pooled features hold, in the images that have it."""
        pooled = fitted.pooling(fitted.backbone.patches(splits.train).features) / 20
        return float((pooled @ fitted.backbone.network.basis)[:, colour].max())

    trainer = trainer_for(folder)
    splits, backbone = trainer.splits, load_backbone("helper", "", trainer.run)
    search, labels = Search.of(backbone, splits.train, 200, [0, 1, 2])
    # By class too, since in some draws one of the grounds also passes for a place of `b`.
    ids = {(c.class_name, c.role): f"concepts:{c.id}" for c, _, _ in search.telling(labels[:2])}
    ball, water, plain = 3, 4, teacher()
    assert share(plain, ball) < 0.2 < share(teacher(ids["b", "companion"]), ball)
    assert share(plain, water) < 0.3 < 0.8 < share(teacher(ids["a", "place"]), water)
    with pytest.raises(InputError, match="not found in the training images"):
        teacher("concepts:c-000000000000")


@pytest.mark.parametrize(
    ("remedy", "options", "message"),
    [
        ("object-teacher", {"unlabelled": None}, "with unlabelled=DATA, or use object-pool"),
        ("object-pool", {"allow": ["background"]}, "remove background, which allow= keeps"),
    ],
)
def test_a_remedy_that_cannot_run_is_refused_before_any_work(folder, remedy, options, message):
    with pytest.raises(InputError, match=message):
        mitigate(folder, remedy, **options)
    assert not places.ByColour.seen


def test_a_list_that_is_begun_is_never_overwritten_and_its_labels_are_carried_on(
    folder, monkeypatch
):
    monkeypatch.setattr("cuecheck.probing.backbone.load_network", None)
    options = {"settings": {"train.steps": 2}, "overwrite": True}
    first = mitigate(folder, "erm", **options).production
    assert "ranked by how unsure the model is. The helper model" in first.sentence
    assert first.disagreement.value is None

    file, path = Path("fixes/to_label.csv"), listed()[0]["path"]
    begun = file.read_bytes().replace(f"{path},".encode(), f"{path},b".encode())
    file.write_bytes(begun)
    assert mitigate(folder, "erm", **options).production.to_label == "to_label-2.csv"
    again = mitigate(folder, "erm", unlabelled=None, labelled=file, **options).production
    assert (file.read_bytes(), again.images, again.to_label) == (begun, 17, "to_label-2.csv")
    rows = listed("fixes/to_label-2.csv")
    assert [(row["path"], row["label"]) for row in rows if row["label"]] == [(path, "b")]
    assert len(rows) == 18
