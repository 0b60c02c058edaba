import colorsys

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data as pictures
from torch import nn

import cuecheck
from cuecheck.cues.colour import probe as colour
from cuecheck.data.imageset import TensorImages

from helpers import edited


def test_half_a_turn_of_hue_is_the_complement():
    pixel = (0.6, 0.4, 0.3)
    images = torch.tensor(pixel).view(1, 3, 1, 1)
    turned = edited(colour.TurnHue(least=180), images).flatten().tolist()
    hues = [colorsys.rgb_to_hsv(*rgb)[0] for rgb in (pixel, turned)]
    assert (hues[1] - hues[0]) % 1 == pytest.approx(0.5, abs=1e-5)
    assert sum(turned) == pytest.approx(sum(pixel))


def test_greyscale_is_pillows():
    photo = pictures.astronaut()[:32, :32]
    ours = edited(colour.Greyscale(), torch.tensor(photo).permute(2, 0, 1)[None] / 255)[0, 1]
    assert np.abs(ours.numpy() * 255 - np.asarray(Image.fromarray(photo).convert("L"))).max() < 0.51


class Redness(nn.Module):
    def forward(self, images):
        red, _, blue = images.mean((2, 3)).unbind(1)
        return torch.stack([100 * (red - blue - 0.1), 0 * red], 1)


def test_colour_stops_for_settled_classes_and_describes_on_a_sample():
    labels = torch.tensor([0] * 120 + [1] * 360)
    images = 0.3 + 0.1 * torch.rand(480, 3, 32, 32)
    images[labels == 0, 0] += 0.2
    data = TensorImages(images, labels, ["red", "grey"])
    model = cuecheck.Classifier(Redness(), ["red", "grey"], size=32)
    few, every = (
        cuecheck.audit(model, data, probes="colour", settings={"colour.thorough": t}, quiet=True)
        for t in (False, True)
    )
    found = few.results["colour"]
    assert found.verdict == every.results["colour"].verdict == "relies"
    assert found.cost.forward_images < 0.6 * every.results["colour"].cost.forward_images
    assert found.estimates["greyscale_gap"].value == 0.5  # every red image, and no grey one
    assert found.classes["red"].images == 120
    assert "100 of the 480 images" in found.notes[0]
    flips = found.estimates["flip_rate"]  # of all images, though the sample has as many of each
    assert flips.low < every.results["colour"].estimates["flip_rate"].value < flips.high < 0.35


class Brightness(nn.Module):
    def forward(self, images):
        return 100 * (images.mean((1, 2, 3)) - 0.5)


def tinted_audit(count):
    """100 dark images, and `count` light ones with a red tint that the model ignores."""
    labels = torch.tensor([0] * 100 + [1] * count)
    images = 0.2 + 0.5 * labels.view(-1, 1, 1, 1) + 0.1 * torch.rand(len(labels), 3, 32, 32)
    images[labels == 1, 0] += 0.03
    model = cuecheck.Classifier(Brightness(), ["dark", "light"], size=32)
    data = TensorImages(images, labels, ["dark", "light"])
    return cuecheck.audit(model, data, probes="colour", quiet=True)


def test_a_class_too_small_for_the_cast_test_keeps_the_audit_from_being_clear():
    assert tinted_audit(100).verdict == "clear"
    audit = tinted_audit(4)
    dark = audit.results["colour"].classes["dark"]  # its cast goes on the four light images
    assert (dark.verdict, audit.verdict, audit.shortcuts) == ("inconclusive", "inconclusive", [])
    assert dark.images_needed > 0
