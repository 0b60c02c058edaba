"""The helper backbone against transformers, and the masks that are made from it."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.engine.loading import check_images
from cuecheck.engine.run import Run
from cuecheck.probing import backbone
from cuecheck.probing.object_masks import with_automatic_masks
from cuecheck.transforms import RandomScene

import places


@pytest.mark.parametrize(
    ("kind", "more"),
    [("Dinov2", {}), ("Dinov2", {"use_swiglu_ffn": True}), ("Dinov2WithRegisters", {})],
)
def test_a_checkpoint_gives_the_tokens_and_attention_that_transformers_does(kind, more):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
    config = getattr(transformers, f"{kind}Config")(
        **sizes, **more, image_size=56, initializer_range=0.3, attn_implementation="eager"
    )
    theirs, images = getattr(transformers, f"{kind}Model")(config).eval(), torch.rand(2, 3, 56, 56)
    theirs.save_pretrained("dino")
    mean, std = (torch.tensor(values)[:, None, None] for values in (backbone._MEAN, backbone._STD))
    wanted = theirs((images - mean) / std, output_attentions=True)
    tokens, attention = backbone.load_network("dino")(images)
    close = {"atol": 1e-4, "rtol": 1e-3}
    torch.testing.assert_close(tokens, wanted.last_hidden_state[:, -196:], **close)
    torch.testing.assert_close(attention, wanted.attentions[-1][:, :, 0, -196:].mean(1), **close)


def discs(images):
    return (images[:, None] - places.PALETTE[:3, :, None, None]).norm(dim=2).amin(1)[:, None] < 0.15


@pytest.mark.parametrize("spec", [InputSpec((64, 64)), InputSpec((48, 64), 0.8, squash=False)])
def test_masks_lie_on_the_object_however_the_model_frames_an_image(colour_helper, spec):
    file = places.write(Path("wide"), 8, share=0)
    for path in Path("wide").glob("*.png"):
        image = Image.open(path)
        wide = Image.new("RGB", (126, 84), image.getpixel((0, 0)))
        wide.paste(image, (8, 0))
        wide.save(path)
    run = Run(device="cpu", quiet=True)
    data, _ = check_images(cuecheck.load_images(file), False, run.cache, run.progress)
    masked, _ = with_automatic_masks(backbone.load_backbone("any", "", run), data)
    batch = masked.load(np.arange(24), spec)
    ours, truth = batch.masks["object"], discs(batch.images)
    assert (ours & truth).sum() / (ours | truth).sum() > 0.8


def test_random_scene_makes_its_own_masks(colour_helper, places_file):
    donors = cuecheck.load_images(places_file).select(np.arange(100, 130))
    scene = pickle.loads(pickle.dumps(RandomScene(donors, places.SIDE, masks="automatic")))
    images = (
        torch.tensor(np.array(Image.open(places_file.parent / "c0.png"))).permute(2, 0, 1) / 255
    )
    images = images.expand(12, -1, -1, -1)
    edited = scene(images)
    kept = (edited == images).all(1, keepdim=True)
    assert kept[discs(images)].float().mean() > 0.9
    assert len((edited[:, :, 0, 0] * 4).round().unique(dim=0)) == 3  # the donors' three grounds
    assert scene(images[0]).shape == images[0].shape
