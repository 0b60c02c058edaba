"""The input pipeline's ceiling: images a second into a model that costs nothing.

The baseline only decodes, resizes and crops the same files with Pillow, on as many threads. On a
CPU, the pipeline also makes floats, normalises them and keeps each image's outcome. Towards a GPU
it stops at the floats, since the GPU does the rest. The three take turns. It goes by the clock, so
it needs cores that nothing else is using.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import nn

import cuecheck
from cuecheck.data.imageset import PixelCache
from cuecheck.data.splitting import chunks
from cuecheck.engine import loading
from cuecheck.engine.threads import usable_cores, without_spinning

import common

ROUNDS = 3


class Free(nn.Module):
    def forward(self, images):
        return images[:, 0, :5].flatten(1)[:, :1000]


def main():
    free = cuecheck.Classifier(Free(), size=224, crop=0.95, interpolation="bicubic", mean=0.5)
    free.keep_order = True
    model, data = common.bound(free, common.unpacked("imagenet_sample") / "images")
    data.pixel_cache = PixelCache(0)  # as for all but the first images of a large set
    files = [data.root / path for path in data.table["path"]]

    def decode(file):
        with Image.open(file) as image:
            scaled = image.convert("RGB").resize((235, 235), Image.Resampling.BICUBIC)
        return np.asarray(scaled.crop((6, 6, 230, 230))).shape

    def alone(workers):
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(decode, files))

    def on_a_cpu(_):
        common.fresh_run().evaluate(model, data, {"clean": None})

    def towards_a_gpu(_):
        """A `meta` device takes the path of a GPU's batches, and drops their pixels."""
        parts = chunks(np.arange(len(data)), 128)
        for _ in loading.batches(data, model.spec, parts, torch.device("meta")):
            pass

    rates = {}
    for workers in [n for n in (1, 2, 4, 8, 16) if n <= usable_cores()]:
        torch.set_num_threads(workers)
        seconds = {way: [] for way in (alone, on_a_cpu, towards_a_gpu)}
        for way in [*seconds] * ROUNDS:
            with without_spinning():
                began = time.perf_counter()
                way(workers)
                seconds[way].append(time.perf_counter() - began)
        rates[workers] = {way.__name__: len(data) / min(own) for way, own in seconds.items()}
        print(workers, rates[workers], flush=True)
    common.save("pipeline", {"images": len(data), "rates": rates})


if __name__ == "__main__":
    main()
