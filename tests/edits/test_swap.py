import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from cuecheck.edits import swap


@given(st.integers(0, 20), st.integers(0, 20), st.integers(1, 40), st.integers(1, 31))
def test_erasing_leaves_no_pixel_of_the_object(top, left, height, width):
    mask = torch.zeros(1, 1, 32, 32, dtype=torch.bool)
    mask[..., top : top + height, left : left + width] = True
    images = torch.where(mask, 2.0, torch.rand(1, 3, 32, 32))
    erased = swap.erased(images, [mask])
    assert erased.max() <= 1
    far = torch.from_numpy(~ndimage.binary_dilation(mask[0, 0].numpy(), np.ones((3, 3))))
    assert torch.equal(erased[..., far], images[..., far])


def test_erasing_leaves_no_outline():
    images, square = torch.rand(1, 3, 32, 32), torch.zeros(1, 1, 32, 32, dtype=torch.bool)
    square[..., 8:24, 8:24] = True
    assert torch.equal(swap.erased(images, [square]), swap.erased(images, [square.triu()]))
