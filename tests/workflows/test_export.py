import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.models import heads
from cuecheck.models.heads import ensemble_of
from cuecheck.results.record import TrainingRecord

import helpers

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

FIXTURES = helpers.TESTS / "fixtures"
IMAGES = torch.rand(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def small(outputs=3, *last):
    layers = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, outputs)
    return cuecheck.Classifier(nn.Sequential(*layers, *last), size=32, mean=0.4, std=0.3, crop=0.9)


def test_an_lle_model_runs_anywhere_and_comes_back_with_the_same_audit(striped_folder):
    folder = FIXTURES / "model-v1" / "graph"
    done = helpers.command("export", folder, "new/lle.onnx")
    assert (done.exit_code, [path.name for path in Path("new").iterdir()]) == (0, ["lle.onnx"])
    model, again = cuecheck.load_model(folder), cuecheck.load_model("new/lle.onnx")
    assert isinstance(model.module.get_submodule(heads.find_head(model)), heads.RoutedHeads)
    (logits,) = runtime.InferenceSession("new/lle.onnx").run(["logits"], {"images": IMAGES.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(IMAGES))
    for name in ("spec", "vocabulary", "remedied"):
        assert getattr(again, name) == getattr(model, name)
    assert str(helpers.TESTS.parent).encode() not in Path("new/lle.onnx").read_bytes()

    for old, new in (("plain", "dark"), ("coarse", "light")):
        shutil.copytree(striped_folder / old, Path("photos", new))
    audits = [cuecheck.audit(m, "photos", probes="colour", quiet=True) for m in (model, again)]
    assert audits[0].results["colour"].estimates == audits[1].results["colour"].estimates

    before = Path("new/lle.onnx").read_bytes()
    done = helpers.command("export", folder, "new/lle.onnx")
    assert (done.exit_code, "add --overwrite" in done.stderr) == (2, True)
    assert Path("new/lle.onnx").read_bytes() == before


def test_the_file_holds_no_path_that_training_was_given():
    model, path = small(), "/home/ada/paintings"
    model.remedied = TrainingRecord(remedy="stylize", settings={"styles": path}, notes=[path])
    cuecheck.export(model, "m.onnx")
    assert b"/ada/" not in Path("m.onnx").read_bytes()
    assert cuecheck.load_model("m.onnx").remedied.settings == {"styles": ".../paintings"}


def test_an_ensemble_of_one_logit_networks_replaces_a_file_when_told_to():
    model = ensemble_of([small(1, nn.Sigmoid()) for _ in range(2)], same_features=False)
    Path("m.onnx").write_text("old")
    assert cuecheck.export(model, "m.onnx", overwrite=True) < 1e-5
    again = cuecheck.load_model("m.onnx")
    torch.testing.assert_close(again(IMAGES), model(IMAGES))
    assert (again.spec, again.outputs) == (model.spec, 2)
    plain = cuecheck.load_model("m.onnx", mean=0, std=1)  # replaces the graph's, never adds to it
    torch.testing.assert_close(plain((IMAGES - 0.4) / 0.3), model(IMAGES))


class Drifting(nn.Module):
    def forward(self, x):
        return x.mean((2, 3)) + (1 if torch.onnx.is_in_onnx_export() else 0)


def test_a_conversion_with_other_logits_leaves_the_old_file():
    Path("m.onnx").write_text("old")
    with pytest.raises(cuecheck.InputError, match="differ by 1, so nothing was written"):
        cuecheck.export(cuecheck.Classifier(Drifting(), size=32), "m.onnx", overwrite=True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"m.onnx": "old"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["builtin:small-cnn", "m.onnx"], "Give one with --size"),
        (["builtin:small-cnn", "m.pt", "--size", "32"], "such as model.onnx"),
        (["builtin:small-cnn", "taken/m.onnx", "--size", "32"], "cannot be written"),
        ([FIXTURES / "export-v1" / "model.onnx", "m.onnx"], "is an ONNX file already"),
        ([f"{helpers.TESTS}/helpers.py:Opaque", "m.onnx", "--size", "32"], "cannot be exported"),
    ],
)
def test_what_cannot_be_exported_gets_one_message(words, message):
    Path("taken").touch()
    done = helpers.command("export", *words)
    assert (done.exit_code, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr
    assert [path.name for path in Path().iterdir()] == ["taken"]


def test_version_1_gives_the_logits_that_it_gave_and_a_later_one_is_refused():
    model = cuecheck.load_model(file := FIXTURES / "export-v1" / "model.onnx")
    expected = json.loads((FIXTURES / "model-v1" / "logits.json").read_text())["graph"]
    images = torch.linspace(0, 1, 3072).view(1, 3, 32, 32)
    assert model(images)[0].tolist() == pytest.approx(expected, abs=1e-5)
    assert (model.remedied.remedy, model.class_names) == ("lle", ("dark", "light"))
    for text, message in (('{"format_version": 3}', "Upgrade"), ("{", "damaged record")):
        onnx.helper.set_model_props(changed := onnx.load(file), {"cuecheck": text})
        onnx.save(changed, "m.onnx")
        with pytest.raises(cuecheck.InputError, match=message):
            cuecheck.load_model("m.onnx")
