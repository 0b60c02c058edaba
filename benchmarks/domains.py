"""Leave-one-domain-out accuracy on four domains drawn from disjoint CIFAR-10 images.

In the manner of PACS: photo, cartoon, painting and sketch. Prints a Markdown table.
"""

import argparse
import shutil

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

import cuecheck
from cuecheck.cues.texture.styles import texture
from cuecheck.report.domains import figures, in_points

import common

CLASSES = ("airplane", "automobile", "bird", "frog", "horse")
REMEDIES = ("erm", "swad", "distil", "daft", "frr", "frr-daft")
LUMA = np.array([0.299, 0.587, 0.114])


def hue_turned(pixels, degrees):
    """About the axis of greys, so that no other domain has the photographs' palette."""
    return pixels @ Rotation.from_rotvec(np.full(3, degrees / 3**0.5), degrees=True).as_matrix()


def photo(pixels, seed):
    return pixels


def cartoon(pixels, seed):
    """Flat, vivid patches with dark outlines."""
    smooth = ndimage.median_filter(hue_turned(pixels, 70), (3, 3, 1))
    grey = smooth @ LUMA
    vivid = np.clip(grey[..., None] + 1.8 * (smooth - grey[..., None]), 0, 1)
    edges = ndimage.gaussian_gradient_magnitude(grey, 0.7)
    return np.round(vivid * 4) / 4 * np.where(edges > np.quantile(edges, 0.88), 0.35, 1)[..., None]


def painting(pixels, seed):
    """In false colours, and brushed over with a tinted texture of its own."""
    canvas = texture(seed, pixels.shape[:2]).permute(1, 2, 0).numpy()
    return ndimage.gaussian_filter(hue_turned(pixels, 140), (0.5, 0.5, 0)) + 0.4 * (
        canvas - canvas.mean()
    )


def sketch(pixels, seed):
    """Pencil on paper: the grey image dodged by its own blur, and lightly shaded."""
    grey = pixels @ LUMA
    lines = np.minimum((grey + 0.05) / (ndimage.gaussian_filter(grey, 2) + 0.05), 1) ** 2
    return np.repeat((lines * (0.6 + 0.4 * grey))[..., None], 3, 2)


DOMAINS = (photo, cartoon, painting, sketch)


def write_domains(home):
    """As DOMAIN/CLASS/image. Each photograph goes to one domain."""
    source = common.unpacked("cifar10")
    shutil.rmtree(home, ignore_errors=True)
    for label, name in enumerate(CLASSES):
        files = sorted(source.glob(f"*/{name}/*"))
        for number, row in enumerate(np.random.default_rng(label).permutation(len(files))):
            draw = DOMAINS[number % len(DOMAINS)]
            pixels = np.asarray(Image.open(files[row]).convert("RGB")) / 255
            drawn = np.clip(draw(pixels, label * len(files) + number), 0, 1)
            (folder := home / draw.__name__ / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.rint(255 * drawn).astype(np.uint8)).save(folder / f"{number}.png")
    return home


def markdown(record):
    headings = ["Remedy", *record.held_out, "Mean", "Change from `erm`", "Training domains"]
    lines = [headings, ["---"] * len(headings)]
    for name, row in record.rows.items():
        if row.failure is not None:
            lines.append([f"`{name}`", f"Failed. {row.failure}"])
            continue
        change = "" if name == record.baseline else in_points(row.difference, signed=True)
        accuracies = map(in_points, figures(record, row, change=False))
        lines.append([f"`{name}`", *accuracies, change, in_points(row.training_domains_accuracy)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--remedies", nargs="+", default=REMEDIES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--hold-out", nargs="+", default=[], choices=[d.__name__ for d in DOMAINS])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--set", action="append", default=[], metavar="OWNER.NAME=VALUE")
    parser.add_argument("--name", default="domains", help="of its folder in benchmarks/output")
    arguments = parser.parse_args()
    home = common.OUTPUT / arguments.name
    record = cuecheck.mitigate(
        "builtin:small-cnn",
        write_domains(home / "images"),
        leave_one_domain_out=True,
        remedies=arguments.remedies,
        settings={
            "train.steps": arguments.steps,
            "train.seeds": arguments.seeds,
            "domains.hold_out": arguments.hold_out,
            **dict(setting.split("=", 1) for setting in arguments.set),
        },
        out=home / "results",
        overwrite=True,
        device="cpu",
    )
    print(markdown(record))


if __name__ == "__main__":
    main()
