"""Small networks with a planted cue are flagged, and their twins are spared."""

import pytest
import torch

import cuecheck
from cuecheck.models.builtin import SmallCnn
from cuecheck.synthetic.planted import Planted
from cuecheck.synthetic.two_cues import TwoCues
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule
from cuecheck.workflows.make import save_benchmark

import helpers
from scenes import result

SEED = 31
SIZES = {"train": 2400, "val": 6, "test": 900}


def trained(images, steps=400, width=16):
    """The defaults learn the shapes. A planted cue takes less."""
    torch.manual_seed(SEED)
    names = images.class_names
    model = cuecheck.Classifier(SmallCnn(len(names), width), names, size=32, mean=0.5, std=0.25)
    return fit(
        model, Objective(), images, Schedule(steps=steps), helpers.quiet_run(seed=SEED)
    ).model


@pytest.fixture(scope="module")
def twin():
    return trained(Planted(**SIZES).make(SEED).in_memory().clean["train"])


@pytest.mark.parametrize("cue", ["watermark", "overlay", "colour"])
def test_a_planted_class_is_flagged_and_its_twin_is_not(cue, twin):
    made, settings = Planted(cue=cue, classes=("square",), **SIZES).make(SEED).in_memory(), {}
    if made.stamp:
        made.stamp.save("stamp.png")
        settings = {"image": "stamp.png"}
    found = result(trained(made.splits["train"], 200, 8), made.splits["test"], cue, **settings)
    assert [name for name, j in found.classes.items() if j.verdict == "relies"] == ["square"]
    for images in (made.clean, made.splits):
        assert result(twin, images["test"], cue, **settings).verdict != "relies"


def test_a_poisoned_model_is_flagged_and_its_twin_is_not(twin):
    made = Planted("backdoor", target="square", poisoned=0.1, **SIZES).make(SEED).in_memory()
    found = result(trained(made.splits["train"], 150, 8), made.splits["test"], "backdoor")
    assert [name for name, j in found.classes.items() if j.verdict == "relies"] == ["square"]
    assert found.estimates["success_rate"].low > 0.5
    assert result(twin, made.splits["test"], "backdoor").verdict != "relies"


def test_a_twin_that_learned_neither_of_two_cues_is_not_flagged(tmp_path):
    """The demo's test has the model that learned both."""
    save_benchmark(TwoCues(train=800, val=8, test=600).make(SEED), tmp_path / "cars")
    model = trained(TwoCues(0.5, 0.5, val=8, test=8).make(SEED).in_memory().splits["train"])
    for probe in ("background", "region", "groups"):
        assert result(model, "cars/test.csv", probe).verdict != "relies"
