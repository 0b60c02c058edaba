import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import data as pictures
from skimage import feature

from cuecheck.cues.texture import edits as texture

from helpers import edited


@given(st.sampled_from([2, 4, 8]), st.integers(28, 45), st.integers(28, 45))
def test_shuffling_moves_whole_patches_and_never_none(grid, height, width):
    images = torch.arange(height * width).float().view(1, 1, height, width).repeat(30, 3, 1, 1)
    shuffled = edited(texture.ShufflePatches(grid), images)
    assert torch.equal(shuffled.flatten(2).sort().values, images.flatten(2))
    assert (shuffled != images).flatten(1).any(1).all()
    assert (shuffled[..., : height // grid, : width // grid].diff() == 1).all()


def test_edges_are_scikit_images_to_within_a_pixel():
    photo = pictures.camera()[::2, ::2] / 255
    theirs = feature.canny(photo, 2, 0.1, 0.2)[4:-4, 4:-4]
    ours = texture.canny(torch.tensor(photo).float()[None, None], 2)[0, 0, 4:-4, 4:-4].numpy()
    for one, other in ((ours, theirs), (theirs, ours)):
        assert ndimage.binary_dilation(other, np.ones((3, 3)))[one].mean() > 0.95
