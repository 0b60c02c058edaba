import argparse
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

from cuecheck import InputError, load_model
from cuecheck.data.image_files import frame
from cuecheck.models.builtin import SmallCnn

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
NORMALISE = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: state,
        lambda state: {"state_dict": prefixed("module.", state), "best": np.float64(0.9)},
        lambda state: {"model": prefixed("_orig_mod.", state), "args": argparse.Namespace(lr=1)},
        lambda state: {"state_dict": {**prefixed("model.", state), "loss.weight": torch.ones(2)}},
        lambda state: {key: value for key, value in state.items() if "num_batches" not in key},
    ],
)
def test_checkpoints_as_scripts_save_them(pack):
    module = SmallCnn(2).eval()
    torch.save(pack(module.state_dict()), "w.pt")
    torch.testing.assert_close(
        load_model("builtin:small-cnn", weights="w.pt")(IMAGES), module(IMAGES)
    )


def test_plain_or_ema_weights_are_chosen_and_recorded():
    plain, averaged = SmallCnn().eval(), SmallCnn().eval()
    torch.save({"state_dict": plain.state_dict(), "state_dict_ema": averaged.state_dict()}, "w.pt")
    for ema, module, key in ((False, plain, "'state_dict'"), (True, averaged, "'state_dict_ema'")):
        model = load_model("builtin:small-cnn", weights="w.pt", ema=ema)
        torch.testing.assert_close(model(IMAGES), module(IMAGES))
        assert key in model.notes[0]


def test_a_pickled_module_needs_trust():
    torch.save(module := SmallCnn().eval(), "w.pt")
    with pytest.raises(InputError, match=r"w\.pt holds pickled objects.*trust=True"):
        load_model("builtin:small-cnn", weights="w.pt")
    trusted = load_model("builtin:small-cnn", weights="w.pt", trust=True)
    torch.testing.assert_close(trusted(IMAGES), module(IMAGES))


def test_weights_must_fit_whole():
    state = SmallCnn().state_dict()
    del state["head.bias"]
    save_file(state, "w.safetensors")
    with pytest.raises(InputError, match=r"does not fit builtin:small-cnn: .*lacks 'head\.bias'"):
        load_model("builtin:small-cnn", weights="w.safetensors")


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("timm:resnet10t", lambda: timm.create_model("resnet10t", num_classes=2)),
        ("torchvision:squeezenet1_1", lambda: torchvision.models.squeezenet1_1(num_classes=2)),
        (
            "torchvision:googlenet",
            lambda: torchvision.models.googlenet(
                num_classes=2, transform_input=True, aux_logits=False, init_weights=False
            ),
        ),
    ],
)
def test_library_models_take_their_head_from_the_file(name, build):
    torch.save((module := build().eval()).state_dict(), "w.pt")
    model = load_model(name, weights="w.pt", size=64, classes=["no", "yes"])
    torch.testing.assert_close(model(IMAGES), module(NORMALISE(IMAGES)))
    assert model.spec.crop < 1
    assert any("transform_input" in note for note in model.notes) == ("googlenet" in name)


@pytest.mark.parametrize("kind", ["ViT", "ConvNext"])
def test_a_transformers_folder_gives_the_librarys_own_logits(kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(
        image_size=32, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=16, id2label={0: "dog", 1: "cat"},
    )  # fmt: skip
    module = transformers.ViTForImageClassification(config).eval()
    size = {"height": 32, "width": 32} if kind == "ViT" else {"shortest_edge": 32}
    processor = getattr(transformers, f"{kind}ImageProcessor")(
        size=size, image_mean=[0.4, 0.5, 0.6]
    )
    module.save_pretrained("vit")
    processor.save_pretrained("vit")
    model = load_model("hf:vit")
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (50, 70, 3), np.uint8))
    pixels = torch.from_numpy(frame(photo, model.spec)).permute(2, 0, 1)[None]
    expected = module(**processor(photo, return_tensors="pt")).logits
    torch.testing.assert_close(model(pixels), expected, atol=2e-3, rtol=0)
    assert model.class_names == ("dog", "cat")


def test_a_file_can_import_its_neighbours_and_take_arguments():
    Path("my_layers.py").write_text("from cuecheck.models.builtin import SmallCnn as Net\n")
    Path("net.py").write_text("from my_layers import Net\ndef build(n):\n    return Net(n)\n")
    model = load_model("net.py:build", arguments={"n": 7})
    assert model(IMAGES).shape == (2, 7)
    assert (model.spec.mean, model.spec.std, model.spec.crop) == ((0, 0, 0), (1, 1, 1), 1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet18", {}, "does not name a model"),
        ("timm:resnet1x8", {}, "Did you mean 'resnet18'"),
        ("torchvision:resnet1", {}, "has no classifier"),
        ("gone.py:build", {}, "gone.py does not exist"),
        ("net.py:biuld", {}, "Did you mean 'build'"),
        ("net.py:build", {}, "returned a int"),
        ("builtin:small-cnn", {"weights": "gone.pt"}, "gone.pt is not a file"),
        ("builtin:small-cnn", {"weights": "net.py"}, "net.py cannot be read as weights"),
    ],
)
def test_a_model_that_cannot_load_says_why(name, options, message):
    Path("net.py").write_text("def build():\n    return 3\n")
    with pytest.raises(InputError, match=message):
        load_model(name, **options)


def test_lightning_files_give_either_network_and_never_lose_a_head():
    plain, averaged = SmallCnn().eval(), SmallCnn().eval()
    state = prefixed("model.", plain.state_dict())
    torch.save({"state_dict": state | prefixed("model_ema.module.", averaged.state_dict())}, "w.pt")
    for ema, module in ((False, plain), (True, averaged)):
        model = load_model("builtin:small-cnn", weights="w.pt", ema=ema)
        torch.testing.assert_close(model(IMAGES), module(IMAGES))
    torch.save({"state_dict": state | {"head.weight": torch.ones(2, 10)}}, "w.pt")
    with pytest.raises(InputError, match=r"layers outside 'model\.'.*'head\.weight'"):
        load_model("builtin:small-cnn", weights="w.pt")
