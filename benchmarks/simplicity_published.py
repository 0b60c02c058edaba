"""The simplicity-bias results of Shah et al. (2020), through `make`, `mitigate` and `audit`."""

import argparse
import time

import torch
from torch import nn
from torch.nn import functional

import cuecheck
from cuecheck.data.npz import read_vectors
from cuecheck.workflows.make import run_make

import common
import digits

FOLDER = common.OUTPUT / "simplicity-published"
PLAIN = {"lr": 0.1, "weight_decay": 5e-5}
HEAVY = {"lr": 0.1, "weight_decay": 5e-4, "momentum": 0.9}
# The data's settings, the network's width, SGD's settings, and the steps.
SLABS = {
    "lms-5": ({"kind": "lms"}, 100, PLAIN, 5000),
    "ms-5-7": ({"kind": "ms-5-7"}, 100, PLAIN, 30_000),
    "noisy-lms-7": ({"kind": "noisy-lms", "k": 7, "train": 40_000}, 300, HEAVY, 15_000),
    "ms-7": ({"kind": "ms", "k": 7, "train": 40_000}, 300, {**HEAVY, "lr": 0.3}, 15_000),
}
SHOWN = [f"{c}_{m}" for m in ("auroc", "accuracy") for c in ("clean", "region", "rest")]


def report(name, audit, **more):
    result = audit.results["randomise"]
    figures = {key: round(result.estimates[key].value, 4) for key in SHOWN}
    figures |= {"verdict": result.verdict, **more}
    print(f"{name}: {figures}", flush=True)
    common.save(f"simplicity-{name}", figures)


def slabs(name, seed):
    settings, width, sgd, steps = SLABS[name]
    folder = FOLDER / f"{name}-{seed}"
    run_make("slabs", folder, {"slabs": settings}, seed=seed, quiet=True)
    train = read_vectors(folder / "train.npz")
    rows, labels = torch.from_numpy(train.rows), torch.from_numpy(train.labels)
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(50, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
    )
    for layer in network[::2]:
        nn.init.kaiming_uniform_(layer.weight)
    optimiser = torch.optim.SGD(network.parameters(), **sgd)
    for _ in range(steps):
        batch = torch.randint(len(rows), (256,))
        optimiser.zero_grad()
        functional.cross_entropy(network(rows[batch]), labels[batch]).backward()
        optimiser.step()
    with torch.no_grad():
        fitted = (network(rows).argmax(1) == labels).float().mean().item()
    model, first = cuecheck.Classifier(network), {"randomise.region": "0"}
    audit = cuecheck.audit(model, folder / "test.npz", settings=first, seed=seed, quiet=True)
    report(f"{name}-{seed}", audit, train_accuracy=round(fitted, 4))


def dominoes(name, seed, steps):
    """A twin trains on images whose simple half tells nothing, and is tested as the others are."""
    settings = {"independent": "train,val" if name.endswith("twin") else ""}
    if not name.startswith("drawn"):
        for part in digits.PARTS:
            digits.mnist(FOLDER / "mnist", part)
        settings |= {
            "simple": FOLDER / "mnist",
            "simple_classes": "0,1",
            "complex": common.unpacked("cifar10"),
            "complex_classes": "automobile,truck",
        }
    folder = FOLDER / f"{name}-{seed}"
    run_make(
        "dominoes", folder / "data", {"dominoes": settings}, seed=seed, overwrite=True, quiet=True
    )
    model, more = "builtin:small-cnn", {"train.steps": steps}
    remedy = {"mnist-cifar": "ensemble", "adversarial": "adversarial"}.get(name, "erm")
    if remedy == "adversarial":
        model = unnormalised(seed)
        more |= {"train.layers": "all", "train.learning_rate": 1e-3}
        # Attacked at 0.3 from the start, a network collapses to one answer.
        for epsilon in (0.1, 0.2, 0.3):
            more["adversarial.epsilon"] = epsilon
            out = trained(model, folder, f"fixes-{epsilon}", remedy, seed, more)
            model = out / "models" / remedy
    else:
        out = trained(model, folder, "fixes", remedy, seed, more)
    for row in ("erm", remedy) if remedy == "ensemble" else (remedy,):
        audit, robust = cuecheck.load_audit(out / "audits" / row), {}
        if remedy == "adversarial":
            attacked = cuecheck.audit(
                out / "models" / row,
                folder / "data" / "test.csv",
                probes=["attacks"],
                settings={"attacks.epsilon": 0.3, "attacks.images": 100},
                quiet=True,
            )
            robust["robust"] = attacked.results["attacks"].estimates["robust_accuracy"].value
        report(f"{name}-{row}-{seed}", audit, **robust)


def unnormalised(seed):
    """Without batch norm, whose statistics would differ between attacked and clean images."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 4, 2, 1), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 16 * 8, 2))
    return cuecheck.Classifier(network, size=(64, 32))


def trained(model, folder, out, remedy, seed, settings):
    comparison = cuecheck.mitigate(
        model,
        folder / "data",
        remedies=[remedy],
        probes=["randomise"],
        settings={"randomise.region": "simple", "randomise.permutations": 20, **settings},
        seed=seed,
        out=folder / out,
        overwrite=True,
        quiet=True,
    )
    if failure := comparison.rows[remedy].failure:
        raise SystemExit(f"{remedy} failed: {failure}")
    return folder / out


def main():
    names = [*SLABS, "mnist-cifar", "adversarial", "mnist-cifar-twin", "drawn", "drawn-twin"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--steps", type=int, default=200, help="for dominoes")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # a fitted network's gradients would otherwise slow it down
    for name in arguments.names:
        for seed in arguments.seeds:
            began = time.process_time()
            if name in SLABS:
                slabs(name, seed)
            else:
                dominoes(name, seed, arguments.steps)
            print(f"  {time.process_time() - began:.0f} CPU-seconds", flush=True)


if __name__ == "__main__":
    main()
