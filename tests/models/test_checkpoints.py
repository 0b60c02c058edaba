"""Checkpoints as training scripts save them, and files that are none."""

import datetime
import json
import os
import pickle
import shutil
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from lightning_fabric.utilities.data import AttributeDict
from torch import nn

from cuecheck import Classifier, InputError, load_model
from cuecheck.models.builtin import SmallCnn

import helpers

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def loaded(content, **options):
    torch.save(content, "w.pt")
    return load_model("builtin:small-cnn", weights="w.pt", **options)


def with_parallel_body(state):
    return {key.replace("body.", "body.module."): value for key, value in state.items()}


def optimiser_state():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    (optimiser := torch.optim.Adam([weight])).step()
    return optimiser.state_dict()


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: {"network": state, "optimizer": optimiser_state(), "best": torch.ones(())},
        lambda state: {"state": {"model": {"state_dict": state}}},
        lambda state: [state, optimiser_state(), 7],
        with_parallel_body,
        lambda state: state | {"total_ops": torch.zeros(1), "head.total_params": torch.zeros(1)},
        lambda state: {"n_averaged": torch.ones(())} | {f"module.{k}": v for k, v in state.items()},
        lambda state: {key: value.double() for key, value in state.items()},
        lambda state: {
            "state_dict": state,
            "hyper_parameters": AttributeDict(data=Path("/data"), options=SimpleNamespace(lr=1)),
            "saved": datetime.datetime.now(datetime.UTC),
            "history": defaultdict(list, loss=[np.float32(1)]),
            "versions": [torch.__version__, np.array(["a"])],
            "random": np.random.get_state(),
        },
    ],
)
def test_weights_are_found_wherever_a_script_put_them(pack):
    module = SmallCnn(2).eval()
    torch.testing.assert_close(loaded(pack(module.state_dict()))(IMAGES), module(IMAGES))


def test_a_file_is_read_by_its_content():
    state = (module := SmallCnn(2).eval()).state_dict()
    safetensors.torch.save_file(state, "a.bin")
    torch.save(state, "b.safetensors")
    torch.save(state, "c.pth.tar", _use_new_zipfile_serialization=False)
    for file in ("a.bin", "b.safetensors", "c.pth.tar"):
        model = load_model("builtin:small-cnn", weights=file)
        torch.testing.assert_close(model(IMAGES), module(IMAGES))


def test_weights_saved_on_a_gpu_load_to_the_cpu_and_size_the_head(monkeypatch):
    module = SmallCnn(1).eval()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
    model = loaded(module.state_dict())
    assert b"cuda:7" in Path("w.pt").read_bytes()
    torch.testing.assert_close(model(IMAGES), nn.functional.pad(module(IMAGES), (1, 0)))


def test_ema_weights_are_found_under_any_name_and_recorded():
    plain, averaged = SmallCnn().eval(), SmallCnn().eval()
    content = {"net": plain.state_dict(), "EMA_net": {"module": averaged.state_dict(), "steps": 9}}
    for ema, module, words in ((False, plain, "--ema would use"), (True, averaged, "are the EMA")):
        torch.testing.assert_close((model := loaded(content, ema=ema))(IMAGES), module(IMAGES))
        assert words in model.notes[0]
    with pytest.raises(InputError, match="no EMA weights"):
        loaded({"net": plain.state_dict(), "ema": {"shadow_params": [torch.ones(1)]}}, ema=True)
    with pytest.raises(InputError, match="several networks, under 'student', 'teacher'"):
        loaded({"student": plain.state_dict(), "teacher": averaged.state_dict()})


def test_class_names_in_a_checkpoint_are_used_unless_others_are_given():
    content = {"model": SmallCnn(3).state_dict(), "class_to_idx": {"a": 2, "b": 0, "c": 1}}
    assert loaded(content).class_names == ("b", "c", "a")
    assert loaded(content, classes=list("xyz")).class_names == ("x", "y", "z")
    assert loaded(content | {"class_to_idx": {"a": 0, "b": 1}}).class_names == ()


def test_a_normalisation_outside_the_network_is_pointed_out():
    state = {f"net.{key}": value for key, value in SmallCnn().state_dict().items()}
    assert "Left out 'mean'" in loaded(state | {"mean": torch.ones(3)}).notes[1]


def test_googlenet_may_keep_its_auxiliary_heads_and_drop_transform_input():
    module = torchvision.models.googlenet(num_classes=5, init_weights=False).eval()
    module.fc = nn.Linear(1024, 2)
    torch.save(module.state_dict(), "w.pt")
    options = {"mean": 0, "std": 1, "arguments": {"transform_input": False}}
    model = load_model("torchvision:googlenet", weights="w.pt", **options)
    torch.testing.assert_close(model(IMAGES), module(IMAGES))
    assert "Built with transform_input=False." in model.notes


def test_a_timm_models_own_normalisation_is_applied_once():
    module = timm.create_model("test_vit", img_size=32).eval()
    torch.save(module.state_dict(), "w.pt")
    model = load_model("timm:test_vit", weights="w.pt", arguments={"img_size": 32})
    torch.testing.assert_close(model(IMAGES), module((IMAGES - 0.5) / 0.5))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: b"", "it is empty"),
        (lambda whole: whole[:-99], "it is cut short or damaged"),
        (lambda whole: safetensors.torch.save(SmallCnn().state_dict())[:-9], "download it again"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda whole: b"<!DOCTYPE html><title>Sign in</title>", "it is a web page"),
        (lambda whole: b"\x89HDF\r\n\x1a\n", "it is a Keras"),
        (lambda whole: b"\x1f\x8b\x08", "it is an archive"),
        (lambda whole: b"\xff\xd8\xff\xe0", "it is not a model file"),
        (lambda whole: (helpers.TESTS / "fixtures/export-v1/model.onnx").read_bytes(), "an ONNX"),
    ],
)
def test_a_damaged_or_other_file_is_named_for_what_it_is(content, message):
    torch.save(SmallCnn().state_dict(), "w.pt")
    Path("w.pt").write_bytes(content(Path("w.pt").read_bytes()))
    with pytest.raises(InputError, match=rf"^w\.pt cannot be read as weights.*{message}"):
        load_model("builtin:small-cnn", weights="w.pt")


def test_a_checkpoint_given_as_the_model_is_sent_to_weights():
    torch.save(SmallCnn().state_dict(), "w.pt")
    for name in ("w.pt", shutil.copy("w.pt", "w.onnx"), shutil.copy("w.pt", "w.pt2")):
        with pytest.raises(InputError, match=r"it is a checkpoint\..*pass it with weights="):
            load_model(name, trust=True)


class Marker:
    """Unpickling it makes a folder, which is all that a test needs to see."""

    def __reduce__(self):
        return os.mkdir, ("marker",)


def saved_folder(**changes):
    folder = Path(shutil.copytree(helpers.TESTS / "fixtures/model-v1/name", "saved"))
    description = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(description | changes))
    return folder


def as_saved(name):
    shutil.copy("marking.pt", (folder := saved_folder()) / name)
    return folder, {}


def as_transformers(**config):
    pytest.importorskip("transformers")
    Path("hf").mkdir()
    Path("hf/config.json").write_text(json.dumps(config))
    shutil.copy("marking.pt", "hf/pytorch_model.bin")
    shutil.copy("marking.py", "hf")
    return f"{'clip' if config['model_type'] == 'clip' else 'hf'}:hf"


def as_pickle():
    Path("w.pkl").write_bytes(pickle.dumps(Marker()))
    return "builtin:small-cnn", {"weights": "w.pkl"}


def as_old_checkpoint():
    torch.save(Marker(), "w.pt", _use_new_zipfile_serialization=False)
    return "builtin:small-cnn", {"weights": "w.pt"}


OWN_CODE = {"AutoConfig": "marking.build", "AutoModelForImageClassification": "marking.build"}
FROM_TIMM = {"model": "timm:test_resnet", "arguments": {"checkpoint_path": "marking.pt"}}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ("builtin:small-cnn", {"weights": "marking.pt"}), "pickled objects.*trust=True"),
        (as_old_checkpoint, "pickled objects"),
        (as_pickle, "pickled objects"),
        (lambda: ("marking.pt", {}), "it is a checkpoint"),
        (lambda: (shutil.copy("marking.pt", "m.onnx"), {}), "it is a checkpoint"),
        (lambda: (shutil.copy("marking.pt", "m.pt2"), {}), "it is a checkpoint"),
        (lambda: as_saved("model.safetensors"), "pickled objects"),
        (lambda: as_saved("constants.safetensors"), "pickled objects"),
        (lambda: (saved_folder(model="marking.py:build"), {}), "damaged at 'model'"),
        (lambda: (saved_folder(model="marking.py:build", built_from="code"), {}), "Add trust=True"),
        (lambda: (saved_folder(**FROM_TIMM), {}), "saved"),
        (lambda: (as_transformers(model_type="vit"), {}), "pickled objects"),
        (lambda: (as_transformers(model_type="clip"), {}), "pickled objects"),
        (lambda: (as_transformers(model_type="own", auto_map=OWN_CODE), {}), "custom code"),
        (lambda: ("builtin:small-cnn", {"classes": "classes.txt"}), "classes.txt is not"),
    ],
)
def test_no_file_runs_code_unless_it_is_trusted(make, message, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"state_dict": SmallCnn().state_dict(), "extra": Marker()}, "marking.pt")
    Path("marking.py").write_text("import os\nos.mkdir('marker')\n")
    Path("classes.txt").write_text("['a', __import__('os').mkdir('marker')]")
    model, options = make()
    with pytest.raises(InputError, match=message):
        load_model(model, **options)
    assert not Path("marker").exists()
    load_model("builtin:small-cnn", weights="marking.pt", trust=True)
    assert Path("marker").exists()


def test_the_limits_on_classes_and_size_are_stated():
    data = helpers.striped_images(2)
    wide = Classifier(lambda images: images.mean((1, 2, 3))[:, None].repeat(1, 25_001), size=32)
    with pytest.raises(InputError, match="25,001 classes, and the limit is 25,000"):
        helpers.quick_audit(wide, data)
    many = data.with_table(data.table, [f"class {number}" for number in range(25_001)])
    with pytest.raises(InputError, match="25,001 classes, and the limit is 25,000"):
        helpers.quick_audit(data=many)
    with pytest.raises(InputError, match="27x32 is too small.*at least 28"):  # noqa: RUF043
        helpers.quick_audit(Classifier(SmallCnn(3)), helpers.striped_images(2, (27, 32)))
