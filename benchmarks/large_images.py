"""Masks against low-pass filters at 224 px: ResNet-18 on Imagenette.

The search's settings were tuned on the first 25 files of each class. So it searches on 20 of
those, as many as an audit would use, and is scored on the other 25 alone.
"""

import argparse
import time

import numpy as np

import cuecheck
from cuecheck.cues.frequency.searching import FrequencySettings, mask_searches

import common


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search", default="gradient")
    parser.add_argument("--coverage", type=float, nargs="+", default=[0.6**6, 0.6**4])
    options = parser.parse_args()
    model = cuecheck.load_model("timm:resnet18.a1_in1k", crop=1)
    model, data = common.bound(model, common.unpacked("imagenette_val") / "images")
    place = np.arange(len(data)) % 50
    rows = []
    for coverage in options.coverage:
        task = common.new_task(model, data.select(place < 20), seed=0)
        settings = FrequencySettings(search=options.search, coverage=coverage).settled(model)
        began = time.perf_counter()
        masks = mask_searches(settings, task)[0].find().masks
        seconds = time.perf_counter() - began
        rates = common.held_out_rates(task, data.select(place >= 25), masks)
        rows.append({"coverage": coverage, "seconds": seconds, **rates})
        print(f"{coverage:.1%} kept, {seconds:.0f} s", flush=True)
        for name, e in rates.items():
            print(f"  {name:16}{e['value']:.3f} ({e['low']:.3f} to {e['high']:.3f})", flush=True)
    common.save(f"large-images-{options.search}", {"rows": rows})


if __name__ == "__main__":
    main()
