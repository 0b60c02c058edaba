"""Edges and their deformation in batches, against a loop over images in scikit-image and SciPy.

Both get the same grey photographs and moved corners, and take turns. The loop builds what its
images share only once. Times are CPU times.
"""

import statistics
import time

import numpy as np
import torch
from scipy import ndimage
from scipy.interpolate import RBFInterpolator
from skimage import feature

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.cues.texture import edge_generator, edge_maps
from cuecheck.edits.base import grey

import common

BATCH, TURNS, GRID, STRENGTH = 64, 5, 4, 0.1
DISC = [(y, x) for y in range(-3, 4) for x in range(-3, 4) if 0 < y * y + x * x <= 9]


def informative_pixels(image):
    height, width = image.shape
    padded = np.pad(image, 4, "edge")
    around = [padded[3 + y : 5 + y + height, 3 + x : 5 + x + width] for y, x in DISC]
    gaps = (np.stack(around) - padded[3:-3, 3:-3]) ** 2
    distances = ndimage.uniform_filter(gaps, (1, 3, 3))[:, 1:-1, 1:-1]
    information = -np.log(np.exp(distances * (-0.5 / distances[len(DISC) // 2 :].mean())).mean(0))
    return information > information.mean()


def looped(images, seeds, floor):
    side = images.shape[2]
    axis = np.linspace(-1, 1, side)
    pixels, corners = (
        np.stack(np.meshgrid(axis, axis), 2).reshape(-1, 2),
        edge_generator.corners(GRID),
    )
    results = []
    for image, moved in zip(
        images[:, 0], edge_generator.moved_corners(seeds, GRID, STRENGTH), strict=True
    ):
        image = image.numpy()
        lines = feature.canny(image, 1, max(floor, 0.2), 0.3).astype(np.float32)
        marked = (lines + informative_pixels(image)) / 2
        places = RBFInterpolator(moved.numpy(), corners.numpy())(pixels)
        places = (places.T[::-1].reshape(2, side, side) + 1) * (side - 1) / 2
        results.append(ndimage.map_coordinates(marked, places, order=1, mode="grid-constant"))
    return np.stack(results)


def batched(images, seeds, floor):
    return edge_generator.ThinPlateSpline(images, seeds, STRENGTH, GRID)(
        edge_maps.edge_map(images, floor)
    )[:, 0].numpy()


def timed(work, *inputs):
    began = time.process_time()
    result = work(*inputs)
    return result, time.process_time() - began


def main():
    data = cuecheck.load_images(common.unpacked("imagenette_val") / "images")
    rows, figures = np.linspace(0, len(data) - 1, BATCH).astype(int), {}
    for side in (32, 224):
        images = grey(data.load(rows, InputSpec((side, side))).images)
        for floor in (0.3, 0.2):  # the default, and one at which hysteresis has work to do
            inputs, seconds = (images, torch.arange(BATCH), floor), []
            for _ in range(TURNS * (3 if side == 32 else 1)):
                (ours, fast), (theirs, slow) = timed(batched, *inputs), timed(looped, *inputs)
                seconds.append((fast, slow))
            fast, slow = (1000 * statistics.median(s) / BATCH for s in zip(*seconds, strict=True))
            agreeing = float((np.abs(ours - theirs) < 0.01).mean())
            figures[f"{side} px, floor {floor}"] = {"ratio": slow / fast, "agreeing": agreeing}
            print(
                f"{side:3} px, floor {floor}: {fast:.3f} ms an image against {slow:.2f}, "
                f"{slow / fast:.1f}x; {agreeing:.4%} of pixels agree within 0.01"
            )
    common.save("edge_speed", figures)


if __name__ == "__main__":
    main()
