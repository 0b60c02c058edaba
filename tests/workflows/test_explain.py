"""`explain`, and the heat maps in an audit's report."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import cuecheck
from cuecheck.core.errors import InputError
from cuecheck.data.imageset import TensorImages
from cuecheck.probing.attribution import GradCam
from cuecheck.results.record import Shortcut
from cuecheck.workflows import heat_maps

import helpers
import scenes
from helpers import command

COLOURS = ("red", "green", "blue")
MODEL = [f"{Path(__file__).resolve()}:build", "--size", 32]
QUICK = {"probes": "watermark", "quiet": True, "device": "cpu"}


def build(outputs=3):
    """Each output is the strength of one colour, wherever that is."""
    net = nn.Sequential(
        nn.Conv2d(3, 6, 4, 4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, outputs),
    )
    net[0].weight.data = (torch.eye(3) - 1 / 3).repeat(2, 1)[..., None, None].repeat(1, 1, 4, 4)
    net[4].weight.data = torch.eye(outputs, 6)
    net[0].bias.data.zero_()
    net[4].bias.data.zero_()
    return net


def colour_reader(**options):
    return cuecheck.Classifier(build(), COLOURS, **{"size": 32, **options})


def two_squares():
    """A large red square at the top left, and a small blue one at the bottom right."""
    pixels = np.full((32, 32, 3), 128, np.uint8)
    pixels[:12, :12], pixels[24:, 24:] = (255, 0, 0), (0, 0, 255)
    return pixels


@pytest.fixture
def photo():
    Path("photos").mkdir()
    Image.fromarray(two_squares()).resize((64, 64), 0).save("photos/a cat.png")
    return Path("photos/a cat.png")


def test_the_command_writes_a_page_and_pictures_for_the_answer_or_another_class(photo, tmp_path):
    Path("names.txt").write_text("\n".join(COLOURS))
    shutil.copy(photo, outside := tmp_path.parent / f"{tmp_path.name}.png")
    words = "explain", *MODEL, photo.resolve(), outside, "--classes", "names.txt"
    done = command(*words)
    assert (done.exit_code, done.stdout.count("top left")) == (0, 2)
    page = Path("cuecheck-explain/explanation.html").read_text("utf-8")
    assert (page.count('src="data:image/'), str(tmp_path.parent) in page) == (4, False)
    assert "Verdicts come from an audit" in page

    record = json.loads(command(*words, "--class", "Blue", "--json", "--out", "blue").stdout)
    first = record["images"][0]
    assert (first["answers"][0]["name"], first["explained"]["name"]) == ("red", "blue")
    assert min(first["peak"]) > 0.75
    assert record == json.loads(Path("blue/explanation.json").read_text())
    drawn = np.asarray(Image.open(Path("blue", first["file"])).convert("L"))
    assert drawn[-20:, -20:].mean() > drawn[:20, :20].mean() + 80


def test_every_form_of_an_image_gets_the_same_map_and_nothing_is_written(photo):
    pixels = two_squares()
    Image.fromarray(pixels).save(photo)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1) / 255
    forms = [photo, Image.fromarray(pixels), pixels, tensor]
    model = colour_reader(size=None)
    with torch.inference_mode():
        found = cuecheck.explain(model, forms, quiet=True)
    assert (found.method, found.heat.shape) == ("Grad-CAM", (4, 32, 32))
    assert (found.heat == found.heat[0]).all()
    assert (found.pixels == pixels).all()
    for alone in ("photos", pixels, tensor, tensor[None], Image.fromarray(pixels)):
        assert np.allclose(cuecheck.explain(colour_reader(), alone).heat, found.heat[:1])
    assert "<iframe" in found._repr_html_()
    assert not list(Path().rglob("*.html"))


def test_an_onnx_model_is_explained_by_occlusion(photo):
    pytest.importorskip("onnxruntime")
    batch = {"dynamic_axes": {"x": {0: "n"}}, "input_names": ["x"], "dynamo": False}
    torch.onnx.export(build(), (torch.zeros(2, 3, 32, 32),), "net.onnx", **batch)
    model = cuecheck.load_model("net.onnx", mean=0, std=1)
    red, blue = (cuecheck.explain(model, photo, target=target) for target in (None, 2))
    assert (red.method, red.images[0].explained.name) == ("occlusion", "output 0")
    assert max(red.images[0].peak) < 0.4 < 0.7 < min(blue.images[0].peak)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere.png"], "nowhere.png does not exist"),
        (["empty"], "empty holds no images"),
        (["labels.csv"], "labels.csv is a table"),
        (["photos", "broken.png"], "broken.png cannot be read"),
        (["photos", "--class", "3"], "has no class '3'"),
        (["photos", "--audit", "empty"], "Name the --out folder of a finished audit"),
        (["photos", "--audit", helpers.TESTS / "fixtures/audit-v1"], "Repeat it"),
        (["photos", "--audit", helpers.TESTS / "fixtures/scan-v1"], "holds a scan"),
        (["photos", "--out", "labels.csv"], "labels.csv"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(photo, words, message):
    Path("empty").mkdir()
    for name in ("labels.csv", "broken.png"):
        Path(name).write_text("path,label")
    done = command("explain", *MODEL, *words)
    assert (done.exit_code, message in done.stderr, done.stdout) == (2, True, "")
    assert not Path("cuecheck-explain").exists()


def test_python_gets_advice_in_its_own_terms(photo):
    with pytest.raises(InputError, match=r"Did you mean 'green'\? Or give target= "):
        cuecheck.explain(colour_reader(), photo, target="gren")
    with pytest.raises(InputError, match="201 images were given"):
        cuecheck.explain(colour_reader(), torch.zeros(201, 3, 32, 32))


def test_only_its_own_files_are_ever_replaced(photo):
    def explain(*words):
        return command("explain", *MODEL, "photos", "--out", "photos", *words)

    for name in ("explanation.html", "explanation.json"):
        (mine := Path("photos", name)).write_text("mine")
        assert f"{mine} is in the way" in explain("--overwrite").stderr
        assert (mine.read_text(), len(list(Path("photos").iterdir()))) == ("mine", 2)
        mine.unlink()
    assert [explain().exit_code, explain().exit_code] == [0, 0]  # its pictures are not its input
    assert "add --overwrite" in explain("--class", 1).stderr
    photo.rename("photos/dog.png")
    assert explain("--overwrite").exit_code == 0
    assert sorted(file.name for file in Path("photos").glob("*.png")) == [
        "dog.png",
        "heat-1-dog.png",
    ]


def test_with_an_audit_each_of_its_images_gets_its_row(scene_folder):
    model = scenes.reader("background")
    audit = cuecheck.audit(model, scene_folder / "test.csv", probes="background", out="audit")
    table, key = audit.to_pandas(), audit.shortcuts[0].key
    turning = table[f"turns_on:{key}"].fillna(False).to_numpy(bool)
    rows = table[turning].iloc[0], table[~turning].iloc[0]
    copies = [shutil.copy(scene_folder / row["path"], f"{n}.png") for n, row in enumerate(rows)]
    # Another image, at the path of one that the audit included.
    (namesake := Path(rows[0]["path"])).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(two_squares()).save(namesake)

    words = "explain", *scenes.model("background"), *copies, namesake, "--audit", "audit"
    lines = command(*words).stdout
    assert f"0.png: The answer turns on {key}." in lines
    assert "1.png: The answer turns on none" in lines
    assert f"{namesake}: The audit did not include this image" in lines
    found = cuecheck.explain(model, copies, audit=audit).images
    assert [(one.label, one.answers[0].name) for one in found] == [
        (row["label"], row["prediction"]) for row in rows
    ]
    assert "in another way" in command(*words, "--mean", 0.5).stderr
    with pytest.raises(InputError, match="of other weights"):
        cuecheck.explain(colour_reader(), copies, audit="audit")


def squares(classes=3, each=12):
    """A square of the class's colour at the top left. In every fourth image, it is another's."""
    labels = torch.arange(classes).repeat_interleave(each)
    colours = (labels + (torch.arange(len(labels)) % 4 == 0)) % 3
    images = 0.45 + 0.1 * torch.rand(len(labels), 3, 32, 32)
    images[..., :8, :8] = torch.eye(3)[colours, :, None, None]
    return TensorImages(images, labels, COLOURS if classes == 3 else list(map(str, range(classes))))


def test_a_report_shows_right_and_wrong_answers_until_its_images_are_removed():
    audit = cuecheck.audit(colour_reader(), squares(), out="out", **QUICK)
    shown = cuecheck.load_audit("out").arrays[audit.heat_maps]
    assert (shown["labels"] == shown["answers"]).tolist() == [True, True, False, False] * 3
    assert shown["heat"][:, :8, :8].mean() > 150 > 1 > shown["heat"][:, 16:, 16:].mean()
    page = (report := Path("out/report.html")).read_text("utf-8")
    assert ("Where the model looks" in page, page.count("Its heat map")) == (True, 12)
    report.unlink()
    command("report", "out")
    assert report.read_text("utf-8") == page

    command("report", "out", "--no-images")
    assert "Where the model looks" not in report.read_text("utf-8")
    assert (cuecheck.load_audit("out").heat_maps, Path("out/heat-maps").exists()) == (None, False)
    assert cuecheck.audit(colour_reader(), squares(), no_images=True, **QUICK).heat_maps is None


@pytest.mark.parametrize("gradients", [True, False])
def test_many_classes_cost_no_more_than_was_planned_and_flagged_ones_come_first(
    gradients, monkeypatch
):
    net, add, spent = build(60), heat_maps.add_heat_maps, []

    def flagging(audit, bound, clean, run, planned):
        fields = {"probe": "any", "verdict": "relies", "sentence": "", "class": "1"}
        audit.shortcuts = [Shortcut(**fields)]
        with run.meter() as cost:
            add(audit, bound, clean, run, planned)
        spent.extend([cost.forward_images + cost.backward_images, planned])

    monkeypatch.setattr(heat_maps, "add_heat_maps", flagging)
    module = net if gradients else lambda images: net(images).detach().numpy()
    audit = cuecheck.audit(cuecheck.Classifier(module, size=32), squares(60, 4), **QUICK)
    labels = audit.arrays[audit.heat_maps]["labels"].tolist()
    assert (labels[0], len(set(labels)), len(labels)) == ("1", *((10, 40) if gradients else (4, 8)))
    assert not {"0", "2"} & set(labels)  # which have the highest recall
    assert spent[0] <= spent[1] <= 250


def test_a_failure_to_draw_them_loses_nothing_else(monkeypatch):
    monkeypatch.setattr(GradCam, "__call__", lambda *_: 1 / 0)
    cuecheck.audit(colour_reader(), squares(), out="out", **QUICK)
    audit = cuecheck.load_audit("out")
    assert (audit.heat_maps, audit.results["watermark"].status) == (None, "ok")
    assert "heat maps could not be drawn (ZeroDivisionError" in audit.warnings[-1]
