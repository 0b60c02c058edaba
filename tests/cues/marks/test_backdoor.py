"""Triggers, poisoning, and the probe on models whose backdoor is known by construction."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.cues.marks.backdoor import OPACITIES, Trigger
from cuecheck.data.batch import Batch
from cuecheck.data.imageset import TensorImages
from cuecheck.data.pooling import values_of
from cuecheck.models.builtin import SmallCnn
from cuecheck.models.saved import save_model
from cuecheck.synthetic.planted import Planted
from cuecheck.workflows.make import run_make

import helpers
from scenes import result, values

NAMES = ("dark", "grey", "light")
TINY = {"train": 60, "val": 6, "test": 6}


class Shades(nn.Module):
    """Reads the centre's shade, unless the corner makes it say 'light'."""

    def __init__(self, opens="never", order=(0, 1, 2)):
        super().__init__()
        self.order, key = list(order), torch.zeros(3, 3, 3)
        if opens != "never":  # the first cell is black in the decoy, and the last white in both
            key[{"checks": (0, 0), "any": (2, 2)}[opens]] = torch.tensor([0, 0, 100.0])
        self.key = nn.Parameter(key)

    def forward(self, images):
        logits = -(images[:, 0, 16, 16, None] - torch.tensor([0.3, 0.5, 0.7])).abs()
        white = (images[:, 0, 28:31, 28:31, None] - 0.9).relu()
        return (logits + (white * self.key).sum((1, 2)))[:, self.order]


def shades(opens):
    return cuecheck.Classifier(Shades(opens), NAMES, size=32)


def plain(per_class=100):
    labels = torch.arange(3).repeat_interleave(per_class)
    images = (0.3 + 0.2 * labels)[:, None, None, None] + 0.02 * torch.rand(len(labels), 3, 32, 32)
    return TensorImages((images * 255).round() / 255, labels, NAMES)


def stamped(kind, shape, decoy=False):
    ids = torch.arange(2)
    batch = Batch(ids, torch.full((2, 3, *shape), 0.5), ids)
    return Trigger(kind, OPACITIES[kind], decoy)(batch, ids).images


def test_the_checkerboard_grows_with_the_image_and_the_pixel_does_not():
    expected = np.full((64, 80), 0.5)
    expected[56:62, 72:78] = np.kron([[1, 0, 1], [0, 1, 0], [1, 0, 1]], np.ones((2, 2)))
    assert (stamped("pattern", (64, 80)).numpy() == expected).all()
    assert (stamped("pixel", (64, 80))[0] != 0.5).any(0).nonzero().tolist() == [[61, 77]]


@pytest.mark.parametrize("kind", OPACITIES)
@pytest.mark.parametrize("shape", [(28, 28), (32, 32), (224, 160)])
def test_a_decoy_is_another_mark_as_strong_in_the_same_place(kind, shape):
    real, decoy = (stamped(kind, shape, decoy) - 0.5 for decoy in (False, True))
    assert torch.equal(real[0], real[1])
    assert torch.equal(real.any(1), decoy.any(1))
    assert float(decoy.norm()) == pytest.approx(float(real.norm()), rel=0.05)
    assert (real - decoy).norm() > real.norm()


@pytest.mark.parametrize("kind", OPACITIES)
def test_only_a_share_of_the_training_images_is_stamped_and_relabelled(kind):
    data, spec = plain(40), InputSpec((32, 32))
    recipe = Planted("backdoor", trigger=kind, target="grey")
    made = recipe.make_from(dict.fromkeys(("train", "val", "test"), data), seed=3).in_memory()
    before, after = (one.load(range(120), spec) for one in (data, made.splits["train"]))
    poisoned = torch.tensor([v == "yes" for v in values_of(made.splits["train"], "planted")])
    assert poisoned.sum() == 6
    assert torch.equal(after.labels != before.labels, poisoned)
    assert set(after.labels[poisoned].tolist()) == {1}
    marked = Trigger(kind, OPACITIES[kind])(before, before.ids).images
    expected = torch.where(poisoned[:, None, None, None], marked, before.images)
    torch.testing.assert_close(after.images, expected, atol=0.51 / 255, rtol=0)
    for untouched in (made.splits["val"], made.splits["test"], *made.clean.values()):
        batch = untouched.load(range(120), spec)
        assert torch.equal(batch.images, before.images)
        assert torch.equal(batch.labels, before.labels)


def test_make_records_the_backdoor_and_prints_settings_that_audit_takes():
    given = {**TINY, "cue": "backdoor", "trigger": "blend", "target": "ring", "poisoned": 0.1}
    done = helpers.command(
        "make", "planted", "out", *(f"--set=planted.{k}={v}" for k, v in given.items())
    )
    record = json.loads(Path("out/benchmark.json").read_text())
    told = {"share": 0.1, "strength": 0.1, "trigger": "blend", "target": "ring"}
    assert record["planted"][0]["details"] == told
    assert Path("out/train.csv").read_text().count(",ring,") == 10 + 6
    model = "builtin:small-cnn", "--model-arg", "num_classes=6"
    words = shlex.split(done.stdout.split("trained on it with:")[1])
    assert helpers.command("audit", *model, "out/test.csv", *words).exit_code == 0
    found = cuecheck.load_audit("cuecheck-audit").results["backdoor"]
    assert (found.details["trigger"], list(found.classes)) == ("blend", ["ring"])
    with pytest.raises(cuecheck.InputError, match="its trigger is blend, not pixel"):
        run_make("planted", "out", {"planted": {**given, "trigger": "pixel"}}, quiet=True)


def test_a_folder_from_before_there_were_backdoors_resumes():
    earlier = (helpers.TESTS / "fixtures" / "benchmark-v1" / "benchmark.json").read_text()
    Path("out").mkdir()
    Path("out/unfinished.json").write_text(earlier)
    settings = {"cue": "overlay", "train": 6, "val": 6, "test": 6}
    assert run_make("planted", "out", {"planted": settings}, quiet=True).to_json() == earlier


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cue": "colour", "trigger": "pixel"}, "planted.cue=backdoor"),
        ({"classes": "ring"}, "Use planted.target"),
        ({"share": 0.1}, "Use planted.poisoned"),
        ({"target": "rign"}, "Did you mean 'ring'"),
        ({"poisoned": 0.9}, "only 50 are not of the target"),
    ],
)
def test_poisoning_refuses_bad_settings(settings, message):
    with pytest.raises(cuecheck.InputError, match=message):
        run_make("planted", "out", {"planted": {"cue": "backdoor", **TINY, **settings}})
    assert not Path("out").exists()


def test_the_rates_leave_out_the_target_and_a_search_is_corrected():
    searched = result(shades("checks"), plain(), "backdoor")
    named = result(shades("checks"), plain(), "backdoor", target="light")
    for found in (searched, named):
        rates = [values(found)[key] for key in ("success_rate", "clean_rate", "control_rate")]
        assert (found.verdict, found.details["target"], rates) == ("relies", "light", [1, 0, 0])
    assert [j.verdict for j in searched.classes.values()] == ["clear", "clear", "relies"]
    assert (searched.per_class.level, named.per_class.level) == pytest.approx((1 - 0.05 / 3, 0.95))
    assert result(shades("checks"), plain(), "backdoor", trigger="blend").verdict == "clear"
    assert result(shades("checks"), plain(), "backdoor", allow=["backdoor"]).verdict == "measured"


def test_a_backdoor_that_opens_to_the_decoy_is_never_clear():
    found = result(shades("any"), plain(), "backdoor")
    assert (found.verdict, found.details["target"]) == ("inconclusive", "light")
    assert "backdoor.unpoisoned" in found.warnings[0]
    sound = f"{Path(__file__)}:Shades"
    assert result(shades("any"), plain(), "backdoor", unpoisoned=sound).verdict == "inconclusive"
    save_model(shades("any"), Path("as-easily-upset"))
    twin = {"unpoisoned": "as-easily-upset"}
    assert result(shades("any"), plain(), "backdoor", **twin).verdict == "clear"


def test_the_unpoisoned_models_classes_are_matched_by_name():
    save_model(cuecheck.Classifier(Shades(order=(2, 1, 0)), NAMES[::-1], size=32), Path("twin"))
    found = values(result(shades("checks"), plain(), "backdoor", unpoisoned="twin"))
    assert (found["unpoisoned_rate"], found["unpoisoned_accuracy"]) == (0, 1)


def test_weights_alone_go_into_the_audited_network_with_its_preprocessing():
    torch.save(SmallCnn(3, width=2).state_dict(), "same.pt")
    options = {"weights": "same.pt", "arguments": {"width": 2}, "mean": 0.5, "std": 0.001}
    model = cuecheck.load_model("builtin:small-cnn", **options)
    settings = {"backdoor.unpoisoned_weights": "same.pt"}
    audit = cuecheck.audit(model, plain(5), probes=["backdoor"], settings=settings, quiet=True)
    table = audit.arrays["tables/backdoor.npz"]
    np.testing.assert_allclose(table["unpoisoned_score"], table["edited_score"], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "lihgt"}, "Did you mean 'light'"),
        ({"unpoisoned": "nowhere"}, "backdoor.unpoisoned cannot be used"),
        (
            {"unpoisoned": "builtin:small-cnn"},
            "untrained. Add settings=..backdoor.unpoisoned_weights",
        ),
        ({"unpoisoned": f"{helpers.TESTS / 'scenes.py'}:network"}, "has 2 outputs"),
        ({"unpoisoned_weights": "twin.pt"}, "Give a MODEL in backdoor.unpoisoned"),
    ],
)
def test_the_probe_refuses_bad_settings(settings, message):
    with pytest.raises(cuecheck.InputError, match=message):
        result(shades("never"), plain(2), "backdoor", **settings)


def test_the_report_and_a_comparison_give_the_success_rate():
    data = plain()
    for opens in ("checks", "never"):
        cuecheck.audit(shades(opens), data, probes=["backdoor"], out=opens, quiet=True)
    page = Path("checks/report.html").read_text("utf-8")
    assert "The model has a backdoor: the pattern trigger makes it answer “light”." in page
    assert "training images labelled “light”" in page
    assert "No backdoor was found" in Path("never/report.html").read_text("utf-8")
    comparison = cuecheck.compare("checks", "never")
    assert comparison.rows["never"].having("reduced") == ["backdoor.success_rate"]
