import pytest
import torch

import cuecheck
from cuecheck import transforms
from cuecheck.core.spec import InputSpec

import scenes

SPEC = InputSpec((32, 32))


@pytest.fixture(scope="module")
def train(scene_folder):
    data = cuecheck.load_images(scene_folder / "train.csv")
    masks = {name: data.masks(range(200), SPEC, name) for name in data.mask_names}
    return data, data.load(range(200), SPEC), masks


def agreement(images, part, labels):
    return float(((images[(..., *part)].mean((1, 2, 3)) > 0.5) == labels).float().mean())


@pytest.mark.parametrize(("background", "regions"), [(True, None), (True, ()), (False, ["tag"])])
def test_a_scene_loses_just_the_cues_that_are_redrawn(train, background, regions):
    data, batch, masks = train
    edited = transforms.RandomScene(data, 32, background=background, regions=regions)(
        batch.images, masks
    )
    assert torch.equal(edited[(..., *scenes.OBJECT)], batch.images[(..., *scenes.OBJECT)])
    for part, redrawn in ((scenes.BACKGROUND, background), (scenes.TAG, regions != ())):
        assert agreement(edited, part, batch.labels) == pytest.approx(
            0.5 if redrawn else 0.9, abs=0.1
        )


def test_a_cast_no_longer_depends_on_the_image():
    images = torch.tensor([0.7, 0.4, 0.4]).view(1, 3, 1, 1).repeat(2000, 1, 4, 4)
    mean = transforms.RandomColour(p=1, hue=False)(images).mean((0, 2, 3))
    assert mean.tolist() == pytest.approx([0.5] * 3, abs=0.01)


def test_each_follows_the_global_seed_and_edits_its_share(train, scene_folder):
    images = train[1].images
    stamp = transforms.RandomOverlay(scene_folder / "stamp.png", p=0.5)
    for transform in (transforms.RandomWatermark(0.5), transforms.RandomColour(0.5), stamp):
        torch.manual_seed(1)
        first, second = transform(images), transform(images)
        torch.manual_seed(1)
        assert torch.equal(transform(images), first)
        assert not torch.equal(first, second)
        assert (first != images).flatten(1).any(1).float().mean() == pytest.approx(0.5, abs=0.12)
        assert transform(images[0]).shape == (3, 32, 32)
        with pytest.raises(cuecheck.InputError, match="before Normalize"):
            transform(images * 4 - 2)
