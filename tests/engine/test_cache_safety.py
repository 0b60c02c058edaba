"""The cache never answers for another model, and shows nobody a picture."""

import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import cuecheck
from cuecheck.cli.options import MitigateOptions
from cuecheck.core import files
from cuecheck.data.imageset import TensorImages
from cuecheck.engine.engine import NotFiniteError
from cuecheck.engine.identity import identity_of
from cuecheck.probing import features

import helpers

# Only images whose first pixel is 0.25 show a change, and no fixed picture has that.
NET = """
import os
import torch
import beside

GAIN, CALLS = 1.0, []

def gain():
    return GAIN

class Net(torch.nn.Module):
    scale = 1.0

    def __init__(self, lift=0.0):
        super().__init__()
        self.lift, self.table, self.step = lift, torch.ones(1), lambda z: z * 1

    def forward(self, x):
        CALLS.append(len(x))
        scores = x.mean((2, 3))
        if (rare := x[:, 0, 0, 0] == 0.25).any():
            extra = float(os.environ.get("EXTRA", 0)) + self.lift + beside.more()
            extra = self.step(self.table * self.scale * gain() * (1 + extra))
            scores = scores + rare[:, None] * extra * torch.eye(3)[0]
        return scores
"""
DATA = TensorImages(torch.full((30, 3, 28, 28), 0.25), torch.arange(30) % 3, helpers.CLASSES)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def loaded(old="", new="", **arguments):
        sys.modules.pop("beside", None)
        Path("beside.py").write_text("def more():\n    return 0.0\n".replace(old, new))
        Path("net.py").write_text(NET.replace(old, new))
        return cuecheck.load_model("net.py:Net", size=28, arguments=arguments)

    return loaded


def test_any_edit_to_the_code_or_its_settings_makes_another_model(load):
    same = {identity_of(load()) for _ in range(2)}
    assert len(same) == 1
    edits = [("(1 + extra)", "(2 + extra)"), ("return 0.0", "return 9.0")]
    others = {identity_of(load(*edit)) for edit in edits} | {identity_of(load(lift=1.0))}
    assert len(same | others) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(type(net), "scale", 2.0),
        lambda net: setattr(net, "step", lambda z: z * 2),
        lambda net: net.table.mul_(2),
        lambda net: net.register_forward_hook(lambda *_: None),
        lambda net: net.forward.__globals__.update(GAIN=2.0),
        lambda net: setattr(sys.modules["beside"], "more", lambda: 1.0),
    ],
)
def test_so_does_a_change_that_no_file_shows(load, change):
    before = identity_of(model := load())
    assert identity_of(model) == before
    change(model.module)
    assert identity_of(model) != before


def test_recalled_answers_are_checked_and_a_wrong_one_drops_them_all(load, monkeypatch):
    def results():
        model, run = load(), helpers.quiet_run(cache=True)
        with run.meter() as cost:
            answers = run.predict(model, DATA)["prediction"]
        noted = run.remember(model, "search", lambda: {"seen": np.array(os.getenv("EXTRA", ""))})
        return set(answers.tolist()), str(noted["seen"]), cost.forward_images, run.costs.own_images

    assert [results(), results()] == [({0}, "", 30, 30), ({0}, "", 30, 0)]
    monkeypatch.setenv("EXTRA", "-5")
    assert [results(), results()] == [({1}, "-5", 30, 30), ({1}, "-5", 30, 0)]


@pytest.mark.parametrize(("extra", "error"), [("nan", NotFiniteError), ("word", ValueError)])
def test_a_model_that_now_fails_on_edited_images_gets_no_old_result(
    load, monkeypatch, extra, error
):
    def flatten(batch, seeds):
        return batch.with_images(torch.full_like(batch.images, 0.25))

    flatten.cue = "flat"
    monkeypatch.setattr("cuecheck.engine.run.identity", lambda edit: edit.cue)
    data = helpers.striped_images(3, (28, 28))
    assert not helpers.quiet_run(cache=True).predict(load(), data, flatten)["prediction"].any()
    monkeypatch.setenv("EXTRA", extra)
    with pytest.raises(error):
        helpers.quiet_run(cache=True).predict(load(), data, flatten)


def cached_pictures():
    entries = [files.read_arrays(file) for file in Path("cache").rglob("*.npz")]
    assert entries
    return [
        name for entry in entries for name, one in entry.items() if one.shape[-3:-1] == (32, 32)
    ]


def test_an_audit_caches_no_picture_and_only_its_owner_can_read_the_rest(striped_folder):
    Path("cache/v1").mkdir(0o755, parents=True)
    done = helpers.command("audit", helpers.MODEL, striped_folder, "--probe", "texture")
    assert (done.exit_code, Path("cuecheck-audit/texture/examples.npz").exists()) == (0, True)
    assert cached_pictures() == []
    if os.name == "posix":
        assert {stat.S_IMODE(path.stat().st_mode) for path in Path("cache").rglob("*")} == {
            0o700,
            0o600,
        }


def test_pictures_reach_the_cache_only_from_a_mitigation_that_may_keep_them():
    def work(run):
        run.cache.put("ab", {"count": np.array(1)})
        run.cache.put("cd", {"levels": np.zeros((2, 32, 32, 3), np.uint8)})

    for no_images, expected in ((True, []), (False, ["levels"])):
        MitigateOptions(no_images=no_images, device="cpu").launch(work)
        assert cached_pictures() == expected


def test_the_features_of_a_linear_model_are_pictures_too():
    linear = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 28 * 28, 3))
    body = features.body_of(cuecheck.Classifier(linear, size=28))
    run = helpers.quiet_run(cache=True, keep_pixels=False)
    assert (features.outputs(body, DATA, run) == 0.25).all()
    assert not list(Path("cache").rglob("*.npz"))


def test_a_batch_size_is_used_as_given():
    sizes = []

    def scores(images):
        sizes.append(len(images))
        return images[:, :, 0, 0]

    images = torch.zeros(1, 3, 448, 448).expand(45, -1, -1, -1)  # of which a block holds 32
    model, run = cuecheck.Classifier(scores, size=448), helpers.quiet_run(batch_size=40)
    run.predict(model, TensorImages(images, torch.arange(45) % 3, helpers.CLASSES))
    assert sizes[-2:] == [40, 5]
