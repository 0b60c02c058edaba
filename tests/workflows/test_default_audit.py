"""Choosing probes, allowing cues, gating, and keeping images out of the results."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cuecheck
from cuecheck.data.imageset import TensorImages

import helpers
import scenes
from helpers import command
from scenes import result, values


def audit(folder, *words, part="background"):
    return command("audit", *scenes.model(part), folder / "test.csv", *words)


def test_the_default_says_what_it_skipped_and_how_to_enable_it(striped_folder):
    done = command("audit", helpers.MODEL, striped_folder, "--set", "frequency.steps=10")
    results = cuecheck.load_audit("cuecheck-audit").results
    ran = [name for name, found in results.items() if found.status == "ok"]
    assert ran == ["artefacts", "capture", "colour", "frequency", "texture", "watermark"]
    mends = {
        "attacks": "--probe attacks",
        "backdoor": "--probe backdoor",
        "background": "background.masks=automatic",
        "border": "fills the frame",
        "concepts": "--probe concepts",
        "corruptions": "--probe corruptions",
        "cue-conflict": "cue-conflict.images=",
        "groups": "manifest",
        "overlay": "overlay.image=",
        "region": "mask_NAME",
        "shift": "shift.sets=",
    }
    page = Path("cuecheck-audit/report.html").read_text("utf-8")
    for name, mend in mends.items():
        assert results[name].status == "skipped"
        assert all(mend in text for text in (results[name].reason, done.stdout, page))
    assert "patches" not in results  # it is for BagNets alone


def test_a_set_too_small_for_one_probe_still_gets_the_others():
    results = cuecheck.audit(helpers.stripe_model(), helpers.striped_images(3), quiet=True).results
    assert (results["frequency"].status, results["watermark"].status) == ("skipped", "ok")


def test_probes_share_one_clean_pass():
    seen, data = [], helpers.striped_images(200)

    class Counting(helpers.StripeReader):
        def forward(self, images):
            seen.extend(images[:, 0, 5, :2].flatten(1).tolist() if not images.requires_grad else [])
            return super().forward(images)

    model, probes = helpers.stripe_model(Counting()), ["watermark", "texture", "colour"]
    results = cuecheck.audit(model, data, probes=probes, quiet=True).results
    costs = {name: found.cost.forward_images for name, found in results.items()}
    pictured = {"watermark": 9, "texture": 18, "colour": 15}
    edited = {"watermark": 2 * 600, "texture": 5 * 600, "colour": 2 * 600 + 2 * 3 * 200}
    assert costs == {name: edited[name] + pictured[name] for name in probes}
    assert 600 < len(seen) - sum(costs.values()) < 600 + 512 + 300  # the preflight and its checks


def test_the_gate_the_tolerance_and_allowed_cues(scene_folder):
    gated = "--probe", "background", "--fail-on", "relies", "--overwrite"
    done = audit(scene_folder, *gated)
    assert (done.exit_code, done.stderr.splitlines()[-1]) == (
        1,
        "The gate is tripped by: background.",
    )
    assert command("report", "cuecheck-audit", "--fail-on", "relies").exit_code == 1
    train, test = (str(scene_folder / name) for name in ("train.csv", "test.csv"))
    assert shlex.split(done.stdout.split("Next:")[1])[3:6] == [train, "--test", test]
    assert audit(scene_folder, *gated, part="object").exit_code == 0
    assert audit(scene_folder, *gated, "--set", "background.tolerance=0.6").exit_code == 0
    doubtful = "--set", "background.tolerance=0.4"
    assert audit(scene_folder, *gated, *doubtful).exit_code == 0
    assert audit(scene_folder, *gated, *doubtful, "--fail-on", "inconclusive").exit_code == 1
    done = audit(scene_folder, *gated, "--probe", "watermark", "--allow", "Background", "--json")
    found = json.loads(done.stdout)["results"]["background"]
    assert (done.exit_code, found["verdict"]) == (0, "measured")
    assert found["estimates"]["gap"]["value"] > 0.3


def test_a_plan_file_takes_the_same_options(scene_folder):
    Path("plan.toml").write_text(
        'probes = ["background", "region"]\nfail-on = "relies"\nallow = "tag"\nno-images = true\n'
        "mask-values = [255]\n[watermark]\ntolerance = 0.1\n"
    )
    assert audit(scene_folder, "--config", "plan.toml", part="tag").exit_code == 0
    assert audit(scene_folder, "--config", "plan.toml", "--overwrite").exit_code == 1
    assert not cuecheck.load_audit("cuecheck-audit").pictured


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--allow", "colur"], "Did you mean 'colour'"),
        (["--fail-on", "amplified"], "no verdict 'amplified'"),
        (["--probe", "overlay"], "overlay.image=FILE"),
        (["--set", "overlay.scale=0.5"], "overlay.image=FILE"),
        (["--set", "overlay.image=gone.png"], "gone.png cannot be read"),
        (["--set", "watermark.tolerance=2"], "watermark.tolerance cannot be"),
        (["--set", "region.names=ruler"], "no column mask_ruler"),
        (["--set", "groups.attributes=site"], "no attribute 'site'"),
        (["--set", "corruptions.names=fogg"], "Did you mean 'fog'"),
        (["--set", "attacks.epsilon=8"], "attacks.epsilon cannot be '8'"),
        (["--set", "shift.sets=nowhere"], "nowhere does not exist"),
        (["--set", "background.donors=nowhere"], "nowhere does not exist"),
    ],
)
def test_bad_input_gives_one_message_before_any_computation(scene_folder, words, message):
    done = audit(scene_folder, *words)
    assert (done.exit_code, done.stdout, done.stderr.count("Error:")) == (2, "", 1)
    assert message in done.stderr.splitlines()[-1]
    assert "Accuracy" not in done.stderr


def test_attacks_need_gradients():
    model, data = helpers.stripe_model(helpers.Opaque()), helpers.striped_images(2)
    with pytest.raises(cuecheck.InputError, match="attacks needs gradients"):
        cuecheck.audit(model, data, probes=["attacks"])
    found = cuecheck.audit(model, data, probes=["all"], quiet=True).results["attacks"]
    assert (found.status, "needs gradients" in found.reason) == ("skipped", True)


def pictures(folder):
    return (Path(folder) / "report.html").read_text("utf-8").count("<img")


def test_users_text_stays_text_in_every_section_and_no_images_leaves_none(scene_folder):
    folder = Path(shutil.copytree(scene_folder, "scenes"))
    for name in ("train.csv", "test.csv"):
        text = (folder / name).read_text().replace("dark", "<i>dark").replace("ground", "<i>ground")
        (folder / name).write_text(text.replace("mask_tag", "mask_<i>tag"))
    settings = {**scenes.settings(folder), "shift": {"sets": f"<i>={folder / 'train.csv'}"}}
    model = cuecheck.Classifier(scenes.Reader("background"), ["<i>dark", "light"], size=32)
    run = {"probes": ["all"], "settings": settings, "quiet": True, "out": "out"}
    shown = cuecheck.audit(model, folder / "test.csv", **run)
    unmet = {name for name, found in shown.results.items() if found.status != "ok"}
    assert unmet <= {"shape-dimensions", "slices", "concepts"}  # no features, and no helper
    page, ran = Path("out/report.html").read_text("utf-8"), len(shown.results) - len(unmet)
    assert "<i>" not in page
    assert page.count("<section id=") == ran + 1 >= 14  # and the heat maps

    assert pictures("out") > 100
    shutil.copytree("out", "copy")
    assert command("report", "copy", "--no-images").exit_code == 0
    bare = cuecheck.audit(model, folder / "test.csv", no_images=True, **run)
    assert pictures("copy") == pictures("out") == 4  # each class's two maps of frequencies
    arrays = [array for file in Path("out").rglob("*.npz") for array in np.load(file).values()]
    assert all(array.ndim < 3 or array.shape[-1] != 3 for array in arrays)
    assert {n: r.estimates for n, r in bare.results.items()} == {
        n: r.estimates for n, r in shown.results.items()
    }


def flat(colours, per_class=100):
    labels = torch.arange(len(colours)).repeat_interleave(per_class)
    images = torch.tensor(colours)[labels, :, None, None].repeat(1, 1, 32, 32)
    return TensorImages(images + 0.01 * torch.randn_like(images), labels, scenes.CLASSES)


def test_a_cast_is_a_difference_of_colours_without_brightness():
    data = flat([[0.3, 0.3, 0.3], [0.7, 0.4, 0.4]])
    red = cuecheck.Classifier(scenes.Linear([[[1]], [[-1]], [[0]]], 0.15 * 1024), size=32)
    bright = cuecheck.Classifier(scenes.Linear(1, 1.2 * 1024), size=32)
    found = result(red, data, "colour")
    assert found.details["casts"]["light"] == pytest.approx([0.2, -0.1, -0.1], abs=1e-3)
    assert (found.verdict, values(found.classes["light"])["excess"]) == ("relies", 1)
    assert values(found)["greyscale_gap"] == 0.5
    found = result(bright, data, "colour")
    assert (found.verdict, values(found)["gap"]) == ("clear", 0)


def test_pull_is_the_rise_among_other_classes(scene_folder):
    settings = {"image": scene_folder / "stamp.png", "place": "centre", "scale": 0.4}
    found = result(scenes.reader("object"), scene_folder / "test.csv", "overlay", **settings)
    assert [values(j)["pull"] for j in found.classes.values()] == [0, 1]
    assert (values(found)["gap"], values(found)["flip_rate"]) == (0.5, 0.5)
    assert values(found)["clean_auroc"] == 1


def test_an_audit_saved_without_the_font_still_calls_its_strokes_a_stand_in():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/audit-v1-every-probe", "saved")
    saved = Path("saved/audit.json")
    command("report", "saved")
    assert "stand-in" not in Path("saved/report.html").read_text("utf-8").split('id="watermark"')[1]
    record = json.loads(saved.read_text("utf-8"))
    record["results"]["watermark"]["details"] = {"font": "stand-in strokes", "stand_in": True}
    saved.write_text(json.dumps(record), "utf-8")
    command("report", "saved")
    assert "strokes were a stand-in for the text" in Path("saved/report.html").read_text("utf-8")


def test_texture_tells_a_local_reader_from_one_that_needs_the_layout(scene_folder):
    local = values(result(helpers.stripe_model(), helpers.striped_images(20), "texture"))
    assert local["control_kept"] == pytest.approx(2 / 3, abs=0.05)  # the stripe is gone
    placed = values(result(scenes.reader("object"), scene_folder / "test.csv", "texture"))
    assert placed["shuffle_8_kept"] < 0.65
    assert placed["silhouette_accuracy"] == 0.5
