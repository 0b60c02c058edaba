"""Logits from image files, against each library's own pipeline on colour photographs."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import safetensors.torch
import skimage.data
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

import cuecheck
from cuecheck import InputError, load_model
from cuecheck.data.image_files import frame
from cuecheck.data.masks import box_mask
from cuecheck.models.builtin import SmallCnn

import helpers

PHOTOS = [
    Image.fromarray(skimage.data.chelsea()[::2, ::2]),
    Image.fromarray(skimage.data.coffee()[::3, 151:440:3]),
    Image.fromarray(skimage.data.astronaut()[:331:4, ::4]),
]
SQUARE, SHORT = {"height": 32, "width": 32}, {"shortest_edge": 32}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}
SQUASHED = {"size": {"height": 39, "width": 39}, "crop_size": SQUARE, "do_center_crop": True}
VIT = {
    "image_size": 32, "patch_size": 8, "hidden_size": 16, "num_hidden_layers": 1,
    "num_attention_heads": 2, "intermediate_size": 16,
}  # fmt: skip
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1]}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}
PYRAMID = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
ARCHITECTURES = {
    "ViT": (VIT, "ViT", {"size": SQUARE}),
    "DeiT": (VIT, "DeiT", SQUASHED),
    "Beit": (VIT, "Beit", {"size": SQUARE, "do_center_crop": False}),
    "Dinov2": (VIT, "Bit", CROPPED),
    "CLIP": ({"vision_config": VIT}, "CLIP", {"size": SHORT, "crop_size": SQUARE}),
    "Siglip": ({"vision_config": VIT}, "Siglip", {"size": SQUARE}),
    "Swin": (SWIN, "ViT", {"size": SQUARE, "resample": 3, "do_normalize": False}),
    "Swinv2": (SWIN, "ViT", {"size": SQUARE, "do_rescale": False, "do_normalize": False}),
    "ConvNext": ({**STAGES, "num_stages": 2}, "ConvNext", {"size": SHORT}),
    "ConvNextV2": ({**STAGES, "num_stages": 2}, "ConvNext", {"size": {"shortest_edge": 384}}),
    "ResNet": ({**STAGES, "embedding_size": 8}, "ConvNext", {"size": SHORT, "crop_pct": 0.95}),
    "RegNet": ({**STAGES, "groups_width": 4}, "ConvNext", {"size": SHORT, "crop_pct": 1.0}),
    "Bit": ({**STAGES, "embedding_size": 8, "num_groups": 2}, "Bit", CROPPED),
    "MobileNetV1": ({"depth_multiplier": 0.05}, "MobileNetV1", CROPPED),
    "MobileNetV2": ({"depth_multiplier": 0.05}, "MobileNetV2", CROPPED),
    "MobileViT": (
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7}, "MobileViT", CROPPED,
    ),
    "MobileViTV2": (
        {"width_multiplier": 0.125, "n_attn_blocks": [1, 1, 1]},
        "MobileViT",
        {"size": {"shortest_edge": 56}, "crop_size": {"height": 64, "width": 64}},  # padded
    ),
    "EfficientNet": (
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        "EfficientNet",
        {**SQUASHED, "rescale_offset": True, "rescale_factor": 1 / 127.5},
    ),
    "Levit": (
        {"image_size": 64, "hidden_sizes": [16] * 3, "depths": [1] * 3, "key_dim": [8] * 3},
        "Levit",
        {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}},
    ),
    "PoolFormer": (
        {"hidden_sizes": [8] * 4, "depths": [1] * 4},
        "PoolFormer",
        {"size": SHORT, "crop_size": SQUARE},
    ),
    "Segformer": (PYRAMID, "Segformer", {"size": {"height": 64, "width": 96}}),
    "Pvt": ({**PYRAMID, "image_size": 32}, "Pvt", {"size": SQUARE}),
}  # fmt: skip
# Published configurations, each for another way of framing, on one tiny network.
TIMM = [
    "resnet18.a1_in1k", "resnet50.tv_in1k", "vit_base_patch16_224.augreg_in21k_ft_in1k",
    "convnext_tiny.fb_in22k_ft_in1k_384", "tf_efficientnet_b0.in1k", "inception_v3.tv_in1k",
    "mobilevit_s.cvnets_in1k", "vit_base_patch32_clip_224.openai_ft_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k", "maxvit_tiny_tf_224.in1k", "xception41.tf_in1k",
    "mobilenetv3_small_100.lamb_in1k", "levit_128s.fb_dist_in1k", "dpn68.mx_in1k",
    {"crop_mode": "border", "crop_pct": 1.0},
    {"crop_mode": "border", "crop_pct": 0.9, "input_size": (3, 48, 64)},
    {"crop_pct": 1.15},
    {"crop_pct": 1.15, "crop_mode": "squash"},
    {"input_size": (3, 64, 48), "interpolation": "nearest"},
]  # fmt: skip


def pixels(model):
    return torch.stack([torch.from_numpy(frame(p, model.spec)).permute(2, 0, 1) for p in PHOTOS])


def lively(module, inputs):
    """Random weights under which logits depend on the picture, as a trained network's do."""
    for part in module.modules():
        if isinstance(part, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(part.weight)
        elif isinstance(part, nn.BatchNorm2d | nn.BatchNorm1d):
            nn.init.ones_(part.weight)
            part.momentum = 1.0
    with torch.no_grad():
        module.train()(torch.cat([inputs, inputs.flip(1, 2), inputs.flip(3)]))
    return module.eval()


def assert_same_logits(model, expected, share=1e-4):
    """To within a share of what tells the photographs apart."""
    spread = float((expected - expected.mean(0)).abs().max())
    assert spread > 1e-4
    with torch.no_grad():
        torch.testing.assert_close(model(pixels(model)), expected, atol=share * spread, rtol=0)


def saved_transformer(kind, folder="model"):
    transformers = pytest.importorskip("transformers")
    sizes, family, settings = ARCHITECTURES[kind]
    # With Pillow, since torchvision's rounding is a level apart, which random weights magnify.
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    inputs = torch.cat([processor(p, return_tensors="pt")["pixel_values"] for p in PHOTOS]).float()
    config = getattr(transformers, f"{kind}Config")(**sizes, num_labels=3)
    module = lively(getattr(transformers, f"{kind}ForImageClassification")(config), inputs)
    module.save_pretrained(folder)
    processor.save_pretrained(folder)
    return module, inputs


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_transformers_model_gives_the_logits_of_its_own_pipeline(kind):
    module, inputs = saved_transformer(kind)
    model = load_model("hf:model")
    with torch.no_grad():
        assert_same_logits(model, module(inputs).logits, share=5e-3)
    assert (model.spec.channels == "bgr") == ("MobileViT" in kind)


@pytest.mark.parametrize("config", TIMM, ids=str)
def test_a_timm_config_gives_the_logits_of_its_own_transform(config):
    if isinstance(config, str):
        published = timm.models.get_pretrained_cfg(config).to_dict()
        names = "input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std"
        config = {name: published[name] for name in names}
    module = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=config)
    own = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    inputs = torch.stack([own(photo) for photo in PHOTOS])
    torch.save(lively(module, inputs[..., ::4, ::4]).state_dict(), "w.pt")
    arguments = {"pretrained_cfg_overlay": config}
    model = load_model("timm:test_resnet", weights="w.pt", arguments=arguments)
    with torch.no_grad():
        assert_same_logits(model, module(inputs))


def test_a_processor_that_cannot_be_matched_stops_until_a_framing_is_stated():
    saved_transformer("MobileNetV1")
    settings = json.loads((file := Path("model/preprocessor_config.json")).read_text())
    cut = {"size": SQUARE, "crop_size": {"height": 45, "width": 61}}  # in proportion, then resized
    perceiver = {"image_processor_type": "PerceiverImageProcessor", **cut}
    for change, cause in (
        ({"do_center_crop": False}, "a size of its own"),
        (perceiver, "gives other pixels"),
    ):
        file.write_text(json.dumps(settings | change))
        with pytest.raises(InputError, match=f"hf:model .*{cause}.*resize="):
            load_model("hf:model")
        assert load_model("hf:model", size=32, resize=36).spec.mean == (0.5, 0.5, 0.5)
    file.unlink()
    with pytest.raises(InputError, match=r"no image processor.*mean= and std="):
        load_model("hf:model")


@pytest.mark.parametrize(
    ("size", "side"),
    [(None, 32), (32, 37), (224, 232), ((32, 48), 49), (224, (256, 256)), (None, (32, 48))],
)
def test_resize_is_torchvisions_resize_and_centre_crop(size, side):
    steps = transforms.Resize(side), transforms.CenterCrop(size or side), transforms.ToTensor()
    model = cuecheck.Classifier(SmallCnn(3), size=size, resize=side)
    assert torch.equal(pixels(model), torch.stack([transforms.Compose(steps)(p) for p in PHOTOS]))


def test_bgr_is_opencvs_order_from_a_plan_file_too(striped_folder):
    PHOTOS[0].crop((90, 40, 122, 72)).save("cat.png")
    torch.save((module := SmallCnn(3).eval()).state_dict(), "w.pt")
    model = load_model("builtin:small-cnn", weights="w.pt", mean="0.1,0.2,0.3", channels="BGR")
    read = torch.from_numpy(cv2.imread("cat.png") / 255 - (0.3, 0.2, 0.1)).float()
    given = transforms.ToTensor()(Image.open("cat.png"))[None]
    torch.testing.assert_close(model(given), module(read.permute(2, 0, 1)[None]))
    Path("plan.toml").write_text('channels = "bgr"\nresize = 30\nprobe = "colour"\n')
    helpers.command("audit", helpers.MODEL, striped_folder, "--config", "plan.toml", "--quiet")
    saved = json.loads(Path("cuecheck-audit/audit.json").read_text())
    spec = saved["subject"]["model"]["preprocessing"]
    assert [spec[key] for key in ("channels", "size", "squash")] == ["bgr", [30, 30], False]


def test_a_mask_is_padded_as_its_image_is():
    Image.new("RGB", (80, 40), "white").save("wide.png")
    spec = cuecheck.core.spec.InputSpec((32, 32), squash=False, pad=True, mean=(0.2, 0.4, 0.6))
    white = frame(Image.open("wide.png"), spec).min(2) == 1
    assert white.sum() == 16 * 32
    assert np.array_equal(box_mask((0, 0, 80, 40), Path("wide.png"), spec), white)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resize": 64, "crop": 0.9}, "Give one"),
        ({"resize": 32, "size": 64}, "Use 64 or a little more"),
        ({"resize": "large"}, "not a number of pixels"),
        ({"resize": "64x48", "size": 32}, "other proportions"),
        ({"channels": "cmyk"}, "Choose from 'rgb', 'bgr', 'grey'"),
    ],
)
def test_preprocessing_that_cannot_be_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        load_model("builtin:small-cnn", **options)


def test_a_lora_adapter_gives_pefts_logits_with_its_own_head():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    _, inputs = saved_transformer("ViT", "base")
    base = transformers.AutoModelForImageClassification.from_pretrained(
        "base", num_labels=4, ignore_mismatched_sizes=True
    )
    lora = peft.LoraConfig(
        r=2, target_modules="all-linear", modules_to_save=["classifier"], init_lora_weights=False
    )
    (adapted := peft.get_peft_model(base, lora).eval()).save_pretrained("lora")
    with torch.no_grad():
        assert_same_logits(model := load_model("hf:lora"), adapted(inputs).logits, share=5e-3)
    assert model.class_names == ()
    transformers.ViTConfig(id2label=dict(enumerate("abcd"))).save_pretrained("lora")
    assert load_model("hf:lora").class_names == tuple("abcd")

    weights = safetensors.torch.load_file(file := "lora/adapter_model.safetensors")
    del weights[next(key for key in weights if "lora_B" in key)]
    safetensors.torch.save_file({key: tensor.clone() for key, tensor in weights.items()}, file)
    with pytest.raises(InputError, match=r"adapter hf:lora does not fit .*base.*lora_B"):
        load_model("hf:lora")


def test_an_adapter_may_train_every_bias_or_adapt_a_bare_backbone():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    _, inputs = saved_transformer("ViT", "base")

    def adapted(kind, folder, **options):
        lora = peft.LoraConfig(r=2, target_modules="all-linear", **options)
        network = peft.get_peft_model(kind.from_pretrained("base"), lora).eval()
        for weight in network.parameters():
            weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
        network.save_pretrained(folder)
        return network

    classifier = transformers.AutoModelForImageClassification
    whole = adapted(classifier, "whole", bias="all", modules_to_save=["classifier"])
    bare = adapted(transformers.AutoModel, "bare")
    with torch.no_grad():
        assert_same_logits(load_model("hf:whole"), whole(inputs).logits, share=5e-3)
        backbone = load_model("hf:bare")
        assert backbone.headless
        features = backbone.module.base_model(inputs).last_hidden_state
        torch.testing.assert_close(features, bare(inputs).last_hidden_state, atol=1e-3, rtol=0)
