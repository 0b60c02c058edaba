"""Cuecheck's corruptions against imagecorruptions-imaug: speed and agreement on Imagenette.

The two take turns on every batch, with the same number of threads. Each starts from pixels
in memory in its own format. One untimed round comes first, which compiles the library's numba
code and builds Cuecheck's tables.
"""

import argparse
import time
from collections import defaultdict

import cv2
import imagecorruptions
import numpy as np
import torch

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.cues.robustness.corruptions import BENCHMARK, VALIDATION, Corrupt
from cuecheck.data.splitting import balanced_sample

import common

SIDE, BATCH = 224, 8
NAMES = BENCHMARK + VALIDATION
SEVERITIES = range(1, 6)
DETERMINISTIC = {"defocus_blur", "zoom_blur", "gaussian_blur", "brightness", "contrast"}


DETERMINISTIC |= {"saturate", "pixelate", "jpeg_compression"}
# These two ignore NumPy's global seed.
OWN_SEED = {"impulse_noise", "glass_blur"}
# Octaves, in cycles across the image: under 7, then up to 14, 28, 56 and beyond.
CYCLES = torch.hypot(torch.fft.fftfreq(SIDE)[:, None], torch.fft.fftfreq(SIDE)) * SIDE
BANDS = torch.bucketize(CYCLES, torch.tensor([7, 14, 28, 56]), right=True).flatten()


def both(batch, name, severity, clock):
    """Our images and the library's, in levels, and the seconds that each took."""
    pixels = (batch.images * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
    seeds = batch.ids.long() % 2**24 * 5 + severity
    began = clock()
    ours = Corrupt(name, severity)(batch, seeds).images
    between = clock()
    theirs = []
    for image, seed in zip(pixels, seeds.tolist(), strict=True):
        np.random.seed(seed)
        extra = {"seed": seed} if name in OWN_SEED else {}
        theirs.append(imagecorruptions.corrupt(image, severity, name, **extra))
    seconds = between - began, clock() - between
    theirs = torch.from_numpy(np.stack(theirs)).permute(0, 3, 1, 2).float()
    return torch.stack([(ours * 255).round(), theirs]), seconds


def describe(pair, clean):
    """For each image and side [N, 2, 7]: the change's mean, its power, and that by octave."""
    change = pair - clean * 255
    mean = change.mean((2, 3, 4))[..., None]
    varying = change - change.mean((3, 4), keepdim=True)
    power = torch.view_as_real(torch.fft.fft2(varying, norm="forward")).square().sum((2, 5))
    bands = torch.zeros(*power.shape[:2], 5).index_add_(2, BANDS, power.flatten(2))
    return torch.cat([mean, change.square().mean((2, 3, 4))[..., None], bands], 2).transpose(0, 1)


def summarise(name, found, count):
    ours, theirs = 1000 * np.sum(found["seconds"], 0) / (count * len(SEVERITIES))
    mine, library = torch.cat(found["change"]).mean(0)
    ratios = (mine[1:] / library[1:]).sqrt()
    row = {
        "ms": ours,
        "library_ms": theirs,
        "ratio": theirs / ours,
        "mean_shift_gap": (mine[0] - library[0]).item(),
        "rms_ratio": ratios[0].item(),
        "octave_ratios": ratios[1:].tolist(),
    }
    if name in DETERMINISTIC:
        gaps = torch.stack(found["gaps"]).sum(0)
        row["largest_gap"] = gaps.nonzero().max().item()
        row["share_equal"] = (gaps[0] / gaps.sum()).item()
    if found["wrong"]:
        row.update(paired_errors(found["wrong"], count))
    return row


def paired_errors(wrong, count):
    """Means over severities, with a 95% margin on their gap that takes images as the units."""
    by_image = torch.cat(wrong, 1).view(2, -1, count).float().mean(1)
    gap = by_image[0] - by_image[1]
    return {
        "error": by_image[0].mean().item(),
        "library_error": by_image[1].mean().item(),
        "error_margin": (1.96 * gap.std() / count**0.5).item(),
    }


def errors_in_words(row):
    gap = row["error"] - row["library_error"]
    return (
        f"error {row['error']:.3f} against {row['library_error']:.3f} "
        f"({gap:+.3f} ± {row['error_margin']:.3f})"
    )


def show(name, row):
    octaves = row["octave_ratios"]
    line = (
        f"{name:18}{row['ms']:7.2f}{row['library_ms']:9.2f}{row['ratio']:7.1f}x"
        f"{row['rms_ratio']:8.3f}{row['mean_shift_gap']:+8.2f}"
        f"{min(octaves):7.2f} to {max(octaves):.2f}"
    )
    if "largest_gap" in row:
        line += f"  {row['share_equal']:.1%} equal, largest gap {row['largest_gap']}"
    print(line + (f"  {errors_in_words(row)}" if "error" in row else ""), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--model", action="store_true", help="compare ResNet-18's error too")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    cv2.setNumThreads(torch.get_num_threads())

    folder = common.unpacked("imagenette_val") / "images"
    run = common.fresh_run()
    if options.model:
        model, data = common.bound(cuecheck.load_model("timm:resnet18.a1_in1k", crop=1), folder)
    else:
        model, data = None, cuecheck.load_images(folder)
    rows = balanced_sample(data.table, np.arange(len(data)), options.images, 0)
    spec, count = InputSpec((SIDE, SIDE)), len(rows)
    batches = [data.load(rows[start : start + BATCH], spec) for start in range(0, count, BATCH)]

    print(f"{count} images at {SIDE} px, {torch.get_num_threads()} thread(s), 5 severities")
    print("RMS and octaves: our change over the library's. Shift: ours less its, in levels.")
    print(f"{'':18}{'ms':>7}{'library':>9}{'ratio':>8}{'RMS':>8}{'shift':>8}{'octaves':>15}")
    results, wrong = {}, []
    for name in options.only:
        found = defaultdict(list)
        for severity in SEVERITIES:
            both(data.load(rows[:1], spec), name, severity, clock)
            Corrupt(name, severity)(batches[0], batches[0].ids)
            for batch in batches:
                pair, seconds = both(batch, name, severity, clock)
                found["seconds"].append(seconds)
                found["change"].append(describe(pair, batch.images))
                if name in DETERMINISTIC:
                    gaps = (pair[0] - pair[1]).abs().byte().flatten()
                    found["gaps"].append(gaps.bincount(minlength=256))
                if model:
                    guesses = [run.logits(model, side / 255).argmax(1) for side in pair]
                    found["wrong"].append(torch.stack(guesses) != batch.labels)
        wrong += found["wrong"]
        results[name] = summarise(name, found, count)
        show(name, results[name])

    ours, theirs = (np.mean([row[key] for row in results.values()]) for key in ("ms", "library_ms"))
    overall = {"ms": ours, "library_ms": theirs, "ratio": theirs / ours}
    print(f"{'overall':18}{ours:7.2f}{theirs:9.2f}{theirs / ours:7.1f}x")
    if wrong:
        overall.update(paired_errors(wrong, count))
        print(f"{'overall':18}{errors_in_words(overall)}")
    common.save("corruptions", {"images": count, "overall": overall, "corruptions": results})


if __name__ == "__main__":
    main()
