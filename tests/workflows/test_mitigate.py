import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import cuecheck
from cuecheck import plugins
from cuecheck.synthetic.planted import Planted
from cuecheck.training.context import Unconditional
from cuecheck.training.objective import Objective
from cuecheck.workflows.mitigation import searching, trainer

import helpers
import scenes

TINY = "builtin:small-cnn", "--model-arg", "width=2", "--size", "32"


def mitigate(data, *words, steps=3):
    return helpers.command("mitigate", *TINY, data, "--set", f"train.steps={steps}", *words)


def quick(data, *words):
    return mitigate(data, "--probe", "groups", *words)


@pytest.fixture
def folder(scene_folder):
    return Path(shutil.copytree(scene_folder, "scenes"))


def test_the_folder_follows_the_interface_and_repeating_trains_nothing(scene_folder, monkeypatch):
    words = "--remedy", "cutmix", "--set", "train.seeds=2", "--out", "fixes"
    done = quick(scene_folder / "train.csv", "--test", scene_folder / "test.csv", *words, "--json")
    record = json.loads(done.stdout)
    assert record == json.loads(Path("fixes/comparison.json").read_text())
    assert (record["schema_version"], record["baseline"]) == (1, "erm")
    cell = record["rows"]["cutmix"]["measures"]["groups.gap:ground"]
    assert {"baseline", "value", "ratio", "change", "verdict"} <= cell.keys()
    for shown in ("A new head is fitted for 'dark', 'light'", "30 training images are set aside"):
        assert shown in done.stderr
    first, second = (cuecheck.load_model(f"fixes/models/erm{sub}") for sub in ("", "/seed-1"))
    assert not torch.equal(first.module.head.weight, second.module.head.weight)
    again = cuecheck.compare("fixes/audits/erm", "fixes/audits/cutmix")
    assert (
        again.rows["cutmix"].measures == cuecheck.load_comparison("fixes").rows["cutmix"].measures
    )
    audited = helpers.command(
        "audit", "fixes/models/cutmix", scene_folder / "test.csv", "--probe", "groups", "--json"
    )
    assert json.loads(audited.stdout)["subject"]["model"]["training"]["remedy"] == "cutmix"

    monkeypatch.setattr(Objective, "forward", None)
    assert quick(scene_folder, *words).exit_code == 0
    assert "with other seed" in quick(scene_folder, *words, "--seed", "1").stderr
    assert "other cutmix settings" in quick(scene_folder, *words, "--set", "cutmix.alpha=2").stderr


def test_controls_of_two_seeds_can_be_compared(scene_folder):
    for seed in "01":
        done = mitigate(
            scene_folder,
            "--remedy",
            "erm",
            "--probe",
            "region",
            "--probe",
            "groups",
            "--seed",
            seed,
            "--out",
            seed,
        )
        assert done.exit_code == 0
    assert len(cuecheck.compare("0/audits/erm", "1/audits/erm").rows) == 2


def test_one_manifest_gives_all_three_splits(folder):
    train, test = (scenes.read_rows(folder / f"{name}.csv") for name in ("train", "test"))
    rows = [[*train[0], "split"], *([*row, "train"] for row in train[1:])]
    rows += [[*row, "test" if n % 3 else "validation"] for n, row in enumerate(test[1:])]
    scenes.save_rows(folder / "all.csv", rows)
    done = quick(folder / "all.csv", "--remedy", "subg")
    assert "200 to train on, 80 to choose by, 160 to test on" in done.stderr


def test_images_and_patients_of_the_test_set_are_not_trained_on(folder):
    shutil.copy(folder / "train" / "1.png", folder / "test" / "9.png")
    for name in ("train", "test"):
        header, *rows = scenes.read_rows(folder / f"{name}.csv")
        units = [[*row, "both" if n < 2 else f"{name}{n}"] for n, row in enumerate(rows)]
        scenes.save_rows(folder / f"{name}.csv", [[*header, "unit"], *units])
    early = quick(folder, "--remedy", "erm").stderr.split("Training erm")[0]
    for text in (early, " ".join(cuecheck.load_comparison("cuecheck-fixes").warnings)):
        assert "1 image shared between the training and test sets" in text
        assert "leaves out the 2 images of 1 patient or other unit shared" in text
    assert "169 to train on, 29 to choose by" in early  # of 200


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--remedy", "mixupp"], "Did you mean 'mixup'"),
        (["--remedy", "background-swap"], "It needs object masks"),
        (["--remedy", "region-swap"], "mask_NAME"),
        (["--remedy", "group-dro"], "It needs attributes"),
        (["--remedy", "overlay-aug"], "overlay.image=FILE"),
        (["--remedy", "colour-aug", "--allow", "colour"], "which --allow keeps"),
        (["--remedy", "lle", "--set", "lle.shifts=fog"], "no edit for 'fog'"),
        (["--set", "mixup.alpha=1"], "Add --remedy mixup"),
        (["--set", "train.epochs=2"], "both set the budget"),
        (["--set", "train.select=worst-group"], "train.select=worst-group cannot use"),
        (["--set", "train.head=keep"], "10 unnamed outputs"),
        (["--probe", "groups"], "groups probe cannot run"),
        (["--fail-on", "relies"], "Use 'amplified'"),
    ],
)
def test_what_is_lacking_is_said_before_anything_trains(striped_folder, words, message):
    test = helpers.write_images(Path("test"), helpers.striped_images(4, seed=1))
    done = mitigate(striped_folder, "--test", test, *words)
    assert (done.exit_code, done.stdout, done.stderr.count("Error:")) == (2, "", 1)
    assert message in done.stderr.splitlines()[-1]
    assert "Training" not in done.stderr
    assert not Path("cuecheck-fixes").exists()


def test_no_input_and_no_other_result_is_overwritten(folder):
    assert quick(folder, "--remedy", "erm", "--out", "out").exit_code == 0
    done = helpers.command("mitigate", "out/models/erm", folder, "--out", "out", "--overwrite")
    assert (done.exit_code, "is an input" in done.stderr) == (2, True)
    shutil.copy(folder / "tag.png", folder / "object.png")
    assert "with other images" in quick(folder, "--remedy", "erm", "--out", "out").stderr
    (folder / "val.csv").write_text("nonsense\n")
    assert "val.csv has no column" in quick(folder).stderr


def test_a_new_head_escapes_a_closing_sigmoid(scene_folder):
    layers = nn.Flatten(), nn.Linear(3072, 4), nn.Linear(4, 1), nn.Sigmoid()
    settings = {"train": {"head": "new", "layers": "head", "steps": 2}}
    model = cuecheck.Classifier(nn.Sequential(*layers), size=32)
    cuecheck.mitigate(
        model,
        scene_folder,
        remedies="erm",
        probes="groups",
        settings=settings,
        out="out",
        quiet=True,
    )
    logits = cuecheck.load_model("out/models/erm")(100 * torch.randn(20, 3, 32, 32))
    assert logits.shape == (20, 2)
    assert logits.min() < 0


class Exploding(Objective):
    def forward(self, student, step):
        return super().forward(student, step) * torch.inf


@dataclass(frozen=True)
class Explode(Unconditional):
    """Diverges."""

    def apply(self, model, context, run):
        return context.fit(model, Exploding())


def test_a_diverged_loss_fails_that_remedy_alone(scene_folder, monkeypatch):
    monkeypatch.setitem(plugins.REGISTRY, "explode", plugins.Plugin("explode", 1, Explode))
    assert quick(scene_folder, "--remedy", "explode", "--remedy", "mixup").exit_code == 3
    rows = cuecheck.load_comparison("cuecheck-fixes").rows
    assert "The loss diverged" in rows["explode"].failure
    assert rows["mixup"].failure is None
    assert not Path("cuecheck-fixes/models/explode").exists()


def test_auto_cures_a_cast_and_never_sees_a_test_image(monkeypatch):
    made = (
        Planted(cue="colour", classes=("disc",), train=600, val=300, test=300).make(5).in_memory()
    )
    audited = []

    def watched(audit):
        return lambda m, data, *rest: (
            audited.append((m.remedied, data.fingerprint())) or audit(m, data, *rest)
        )

    for module in (trainer, searching):
        monkeypatch.setattr(module, "examine", watched(module.examine))
    model = cuecheck.load_model("builtin:small-cnn", arguments={"width": 8}, mean=0.5, std=0.25)
    comparison = cuecheck.mitigate(
        model,
        made.splits["train"],
        val=made.splits["val"],
        test=made.splits["test"],
        probes=["colour"],
        settings={"train.steps": 120, "auto.lle": False, "auto.rounds": 1, "auto.labels": False},
        quiet=True,
    )
    row = comparison.rows["auto"]
    assert ("colour" in row.training.edits, row.training.group_labels) == (True, [])
    assert row.measures["colour.excess"].baseline > 0.7
    assert row.measures["colour.excess"].value < 0.2
    test = made.splits["test"].fingerprint()
    assert test != made.splits["val"].fingerprint()
    assert [record.remedy for record, source in audited if source == test] == ["erm", "auto"]
