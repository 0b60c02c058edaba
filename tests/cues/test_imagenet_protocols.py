"""Shape bias, further test sets and mCE, on a 1,000-way model that says what it is told to."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import cuecheck
from cuecheck.cues.robustness.corruptions import ALEXNET_ERROR, BENCHMARK
from cuecheck.models import imagenet
from cuecheck.models.labels import imagenet_vocabulary

import helpers
import scenes
from scenes import result, values

KNIFE, OVEN, DOG, TENCH, GOLDFISH, AIRLINER = 499, 766, 200, 0, 1, 404
WNID = [aliases[0] for aliases in imagenet_vocabulary().aliases]


class Told(nn.Module):
    """The first two pixels spell its first and second choice."""

    def forward(self, images):
        codes = (images[:, :2, 0, :2] * 255).round().long()
        choices = (codes[:, 0] * 256 + codes[:, 1]).clamp(0, 999)
        logits = torch.zeros(len(images), 1000).scatter(1, choices[:, 1:], 7.0)
        return logits.scatter(1, choices[:, :1], 8.0)


def told(path, first, second=999):
    image = Image.new("RGB", (32, 32))
    for place, choice in enumerate((first, second)):
        image.putpixel((place, 0), (*divmod(choice, 256), 0))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.fixture
def model():
    return cuecheck.Classifier(Told(), size=32)


@pytest.fixture
def stimuli():
    told("stimuli/knife/knife1-oven1.png", KNIFE)
    told("stimuli/knife/knife2-oven1.png", OVEN)
    told("stimuli/knife/knife3-dog1.png", DOG, KNIFE)  # a sum over 109 dogs would say texture
    told("stimuli/knife/knife4-knife1.png", KNIFE)
    told("stimuli/oven/oven1-knife2.png", KNIFE)
    told("stimuli/oven/oven2-knife2.png", AIRLINER)
    return "stimuli"


@pytest.fixture
def validation():
    for number, (label, answers) in enumerate(
        [(TENCH, [TENCH]), (TENCH, [DOG, TENCH]), (DOG, [DOG]), (DOG, [DOG]), (KNIFE, [OVEN])]
    ):
        told(f"val/{WNID[label]}/{number}.png", *answers)
    return "val"


def test_the_category_lists_have_their_published_sizes():
    assert sum(map(len, imagenet.SIXTEEN.values())) == 207
    assert sum(map(len, imagenet.NINE.values())) == 370
    published = helpers.REFERENCE_DATA / "imagenet_16_categories.json"
    if published.exists():
        lists = json.loads(published.read_text())
        assert {name: tuple(sorted(group)) for name, group in lists.items()} == imagenet.SIXTEEN


def test_shape_bias_averages_within_categories(model, stimuli, validation):
    for found in (
        result(model, stimuli, "cue-conflict"),
        result(model, validation, "cue-conflict", images=stimuli),
    ):
        assert values(found) == pytest.approx(
            {"shape_bias": 2 / 4, "shape_rate": 2 / 5, "texture_rate": 2 / 5, "control_accuracy": 1}
        )
        assert {name: values(j)["shape_bias"] for name, j in found.classes.items()} == (
            pytest.approx({"knife": 2 / 3, "oven": 0})
        )
        assert found.verdict == "measured"


def test_stimuli_are_found_loose_and_shown_whole(model, stimuli):
    Path("loose").mkdir()
    for file in Path(stimuli).rglob("*.png"):
        file.rename(Path("loose", file.name))
    cropping = model.variant(spec=model.spec.__class__((32, 32), 0.8, False))
    assert values(result(cropping, "loose", "cue-conflict"))["shape_bias"] == 0.5


def test_a_texture_label_column_serves_any_classes(scene_folder):
    for part, bias in (("object", 1), ("background", 0)):
        found = result(scenes.reader(part), scene_folder / "test.csv", "cue-conflict")
        assert (values(found)["shape_bias"], found.details["conflicts"]) == (bias, 120)


def test_geirhos_stimuli_need_imagenet_classes(stimuli, scene_folder):
    with pytest.raises(cuecheck.InputError, match="need an ImageNet model"):
        result(scenes.reader("object"), scene_folder / "test.csv", "cue-conflict", images=stimuli)


def test_a_gap_covers_the_shared_classes_and_can_be_restricted_to_them(model, validation):
    told(f"sketch/{WNID[TENCH]}/a.png", OVEN, TENCH)
    told(f"sketch/{WNID[GOLDFISH]}/b.png", GOLDFISH)
    found = values(result(model, validation, "shift", sets="sketch,r=sketch", restrict="r"))
    keys = "reference_accuracy", "accuracy", "gap"
    assert [found[f"{key}:sketch"] for key in keys] == [0.5, 0.5, 0.5]
    assert [found[f"{key}:r"] for key in keys] == [1, 1, 0]


def test_imagenet_v2_folders_are_indices(model, validation):
    told(f"v2/{DOG}/a.png", DOG)
    told(f"v2/{DOG}/b.png", TENCH)
    assert values(result(model, validation, "shift", sets="v2"))["gap:v2"] == 0.5


def test_numbers_are_not_outputs_where_the_audited_ones_are_not():
    data = helpers.striped_images(2)
    helpers.write_images(Path("ours"), data.with_table(data.table, "123"))
    helpers.write_images(Path("theirs"), data.with_table(data.table, "012"))
    with pytest.raises(cuecheck.InputError, match=r"theirs has classes that ours does not: '0'"):
        result(cuecheck.Classifier(helpers.StripeReader()), "ours", "shift", sets="theirs")


def test_imagenet_9_maps_the_top_class(model, validation):
    for name, answers in (("mixed_same", [201, 2]), ("mixed_rand", [KNIFE, 2])):
        for folder, answer in zip(("00_dog", "08_fish"), answers, strict=True):
            told(f"{name}/val/{folder}/a.png", answer, DOG)
    found = values(result(model, validation, "shift", sets="own=val,mixed_same/val,mixed_rand"))
    assert (found["accuracy:mixed_same"], found["background_gap"]) == (1, 0.5)
    assert found["reference_accuracy:mixed_rand"] == 0.75
    assert cuecheck.audit(model, "mixed_rand", probes="texture", quiet=True).accuracy.value == 0.5


@pytest.mark.parametrize(
    "text",
    [
        "carp,tench\n",
        "Label;Class\r\ncarp; n01440764;\r\n",
        '{"carp": "tench"}',
        "carp\ttench",
        "class,note,label\ntench,,carp",
    ],
)
def test_a_class_map_joins_look_alike_classes(model, validation, text):
    told("sct/carp/a.png", TENCH)
    with pytest.raises(cuecheck.InputError, match=r"'carp'.*shift\.class_map"):
        result(model, validation, "shift", sets="sct")
    Path("map.csv").write_text(text)
    found = result(model, validation, "shift", sets="sct", class_map="map.csv")
    assert values(found)["gap:sct"] == -0.5


def test_avg_tpr_keeps_the_audited_partition(striped_folder):
    helpers.quick_audit(data=striped_folder, out="first")
    plain = helpers.striped_images(10, seed=1)
    swapped = plain.with_table(plain.table, ("coarse", "striped", "plain"))
    helpers.write_images(Path("swapped"), swapped)
    masks = cuecheck.load_audit("first").results["frequency"].classes
    found = result(helpers.stripe_model(), striped_folder, "shift", sets="swapped", masks="first")
    panels = {panel["title"]: panel["points"][4] for panel in found.details["curves"]}
    assert list(panels) == ["Audited images", "swapped", "Corruptions", "FGSM"]
    strong = {name: tpr for name, j in masks.items() if (tpr := values(j)["tpr"]) > 0.5}
    assert "striped" in strong
    assert {point["shortcut"]["classes"] for point in panels.values()} == {len(strong)}
    at_home = panels["Audited images"]["shortcut"]
    assert at_home["filtered"]["value"] == pytest.approx(np.mean(list(strong.values())))
    assert panels["swapped"]["shortcut"]["unfiltered"]["value"] == ("coarse" in strong) / len(
        strong
    )


def test_mce_is_the_mean_of_errors_over_alexnets():
    told(f"val/{WNID[DOG]}/a.png", DOG)
    always_wrong = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
    always_wrong[2].bias.data[DOG] = -100
    model = cuecheck.Classifier(always_wrong, size=224)
    found = result(model, "val", "corruptions", names=BENCHMARK)
    assert values(found)["mean_error"] == 1
    assert values(found)["mce"] == pytest.approx(np.mean([1 / ALEXNET_ERROR[n] for n in BENCHMARK]))
    assert any("cannot be set beside published" in note for note in found.notes)


def test_a_model_is_its_own_baseline_at_an_mce_of_one(scene_folder):
    data, model = scene_folder / "test.csv", scenes.reader("background")
    settings = {"corruptions.images": 8}
    first = cuecheck.audit(model, data, probes=["corruptions"], settings=settings, out="first")
    errors = values(first.results["corruptions"])
    assert "mce" not in errors
    assert errors["mean_error"] == pytest.approx(np.mean([errors[f"error:{n}"] for n in BENCHMARK]))
    found = result(model, data, "corruptions", images=8, baseline="first")
    assert values(found)["mce"] == pytest.approx(1)
    with pytest.raises(cuecheck.InputError, match="first was measured on other images"):
        result(model, data, "corruptions", images=9, baseline="first")
