from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

import cuecheck
from cuecheck.cues.marks import overlay

from helpers import edited


def test_a_stamp_and_its_patch_cover_as_much_in_the_same_place():
    stamp = Image.new("RGBA", (40, 20))
    ImageDraw.Draw(stamp).ellipse((4, 2, 35, 17), "white")
    rgba = overlay.fitted(stamp, (80, 100), 0.5)
    assert rgba.shape == (4, 20, 40)
    stamped, patched = (
        edited(kind(rgba), torch.full((6, 3, 80, 100), 0.5))[:, 0].numpy() - 0.5
        for kind in (overlay.Stamp, overlay.NeutralPatch)
    )
    np.testing.assert_allclose(stamped.sum((1, 2)), -patched.sum((1, 2)), rtol=1e-4)
    centres = [[ndimage.center_of_mass(image) for image in some] for some in (stamped, patched)]
    np.testing.assert_allclose(*centres, atol=0.1)
    assert len(set(centres[0])) == 6


def test_the_patch_for_a_coloured_stamp_is_black_or_white():
    red = overlay.fitted(Image.new("RGBA", (4, 4), "red"), (32, 32), 1)
    patched = edited(overlay.NeutralPatch(red), torch.rand(20, 3, 32, 32))
    assert {tuple(image.unique().tolist()) for image in patched} == {(0,), (1,)}


def test_a_stamp_that_is_no_picture_is_refused():
    Image.new("RGBA", (8, 8)).save("clear.png")
    for name, cause in (("clear.png", "wholly transparent"), ("gone.png", "no such file")):
        with pytest.raises(cuecheck.InputError, match=f"{name} .*{cause}"):
            overlay.read_stamp(Path(name))
