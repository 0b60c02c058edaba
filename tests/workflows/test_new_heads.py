"""Models that come without a head for the user's classes: backbones and CLIP."""

import string
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

import cuecheck
from cuecheck import InputError, load_model
from cuecheck.data.imageset import TensorImages
from cuecheck.models.builtin import SmallCnn
from cuecheck.probing.binding import bind
from cuecheck.training.schedule import TrainSettings
from cuecheck.workflows.mitigation.splits import Splits, checked, find_splits
from cuecheck.workflows.mitigation.start import start_from

import helpers

IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def started(model, folder, **settings):
    run = helpers.quiet_run()
    test, val = (helpers.striped_images(4, seed=seed) for seed in (7, 8))
    splits = checked(find_splits(folder, test, val), run)
    return start_from(model, splits, TrainSettings(**settings), run)


def timm_backbone(**options):
    torch.save(timm.create_model("test_resnet", num_classes=0).state_dict(), "w.pt")
    return load_model("timm:test_resnet", weights="w.pt", size=32, **options)


def transformers_backbone():
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(image_size=32, patch_size=8, **SMALL)
    transformers.Dinov2Model(config).save_pretrained("dino")
    return load_model("hf:dino", size=32)


@pytest.mark.parametrize(
    "load",
    [timm_backbone, lambda: timm_backbone(arguments={"num_classes": 0}), transformers_backbone],
)
def test_a_backbone_predicts_nothing_until_mitigate_gives_it_a_head(load, striped_folder):
    model = load()
    for use in (lambda: model(IMAGES), lambda: helpers.quick_audit(model)):
        with pytest.raises(InputError, match=r"is a backbone with no trained head.*mitigate"):
            use()
    start = started(model, striped_folder)
    assert (start.model.class_names, start.model(IMAGES).shape) == (helpers.CLASSES, (3, 3))
    assert (start.knows_task, model.headless) == (False, True)


def test_a_backbone_is_trained_and_saved_with_the_classes_in_the_users_order(striped_folder):
    names = helpers.CLASSES[::-1]
    model = timm_backbone(arguments={"num_classes": 0}, classes=names)
    settings = {"train": {"layers": "head", "steps": 100, "learning_rate": 0.3}}
    options = {"remedies": "erm", "probes": "colour", "settings": settings, "quiet": True}
    train = helpers.striped_images(40, seed=1)
    done = cuecheck.mitigate(model, train, test=striped_folder, out="out", **options)
    assert done.rows["erm"].accuracy.low > 0.4  # chance is a third
    saved = load_model("out/models/erm")
    assert (saved.class_names, saved.recipe[0]) == (names, "timm:test_resnet")
    audit = cuecheck.audit(saved, striped_folder, probes="colour", quiet=True)
    assert audit.accuracy.value == done.rows["erm"].accuracy.value


def test_a_backbones_fine_tuned_checkpoint_brings_its_own_head():
    torch.save((module := timm.create_model("test_resnet", num_classes=5)).state_dict(), "w.pt")
    options = {"arguments": {"num_classes": 0}, "mean": 0, "std": 1}
    model = load_model("timm:test_resnet", weights="w.pt", **options)
    torch.testing.assert_close(model(IMAGES), module.eval()(IMAGES))


def test_a_module_that_returns_features_gets_a_head_on_top(striped_folder):
    model = cuecheck.Classifier(nn.Sequential(nn.Conv2d(3, 5, 8, 8), nn.Flatten()), size=32)
    with pytest.raises(InputError, match=r"80 unnamed outputs.*backbone, cuecheck mitigate"):
        helpers.quick_audit(model)
    start = started(model, striped_folder, layers="head")
    assert "on top of the model's 80 outputs" in start.notes[0]
    expected = start.model.module.head(model.module(IMAGES))
    torch.testing.assert_close(start.model(IMAGES), expected)


def test_training_follows_a_class_list_or_a_checkpoints_own_names(striped_folder):
    names = ("plain", "striped", "coarse")
    torch.save({"model": SmallCnn(3).state_dict(), "classes": list(names)}, "w.pt")
    for options in ({"classes": names}, {"weights": "w.pt"}):
        start = started(load_model("builtin:small-cnn", **options), striped_folder)
        folders = [Path(path).parent.name for path in start.train.table["path"]]
        assert folders == [names[label] for label in start.train.table["label"]]
        assert start.model.class_names == names


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    letters = [f"{letter}{end}" for letter in string.ascii_lowercase + "." for end in ("", "</w>")]
    tokens = [*letters, "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: n for n, token in enumerate(tokens)}, [])
    ends = {"bos_token_id": len(letters), "eos_token_id": len(letters) + 1}
    config = transformers.CLIPConfig(
        text_config={"vocab_size": len(tokens), "intermediate_size": 16, **ends, **SMALL},
        vision_config={"image_size": 32, "patch_size": 8, "intermediate_size": 16, **SMALL},
        projection_dim=8,
    )
    torch.manual_seed(0)
    module, folder = transformers.CLIPModel(config).eval(), tmp_path_factory.mktemp("clip")
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    for part in (module, tokenizer, processor):
        part.save_pretrained(folder)

    def reference(texts):
        mean, std = torch.tensor([processor.image_mean, processor.image_std])[..., None, None]
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        return module(pixel_values=(IMAGES - mean) / std, **tokens).logits_per_image

    return f"clip:{folder}", reference


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_clip_gives_the_librarys_logits_for_named_classes(clip):
    name, reference = clip
    model = load_model(name, classes=["sea_lion", "n01440764"], arguments={"prompt": "a {} toy"})
    assert_near(model(IMAGES), expected := reference(["a sea lion toy", "a tench toy"]))
    assert (expected[:, 0] - expected[:, 1]).abs().min() > 1e-2
    with pytest.raises(InputError, match="needs words for its classes, not '0', '1'"):
        load_model(name, classes=["0", "1"])
    with pytest.raises(InputError, match=r"lacks \{\} for the class's name"):
        load_model(name, arguments={"prompt": "a toy"})


def test_clip_takes_the_datas_classes_in_audits_and_in_training(clip, striped_folder):
    name, reference = clip
    model, expected = load_model(name), reference([f"a photo of a {c}." for c in helpers.CLASSES])
    assert_near(bind(model, helpers.striped_images(2), False).model(IMAGES), expected)
    start = started(model, striped_folder, layers="head")
    assert_near(start.model(IMAGES), expected)
    assert (start.notes, start.offers) == ([], {"gradients", "features"})
    with pytest.raises(InputError, match="needs class names"):
        model(IMAGES)


@pytest.mark.parametrize(
    ("right", "source", "scratch"),
    [(8, "net.py:build", False), (0, "net.py:build", True), (0, "timm:vit", False)],
)
def test_a_weak_model_with_many_outputs_is_not_trained_as_from_scratch(right, source, scratch):
    labels = torch.arange(40) % 20
    answers = torch.where(torch.arange(40) < right, labels, 50 + labels)
    pixels = torch.zeros(40, 3072).scatter(1, answers[:, None], 1).view(40, 3, 32, 32)
    module = nn.Sequential(nn.Flatten(), nn.Linear(3072, 100, bias=False))
    module[1].weight.data = torch.eye(100, 3072)
    names = [f"class {number}" for number in range(100)]
    model = cuecheck.Classifier(module, names, size=32)
    model.recipe, model.keep_order = (source, {}), True
    data = TensorImages(pixels, labels, names)
    start = start_from(model, Splits(data, None, data), TrainSettings(), helpers.quiet_run())
    assert (start.from_scratch, start.knows_task) == (scratch, not scratch)
