"""Held-out quality against cost for all four searches: ResNet-20 on CIFAR-10, 30 images a class.

Cost is counted in evaluations: one for an image forward, three with a backward pass.
"""

import matplotlib.pyplot as plt

import cuecheck
from cuecheck.cues.frequency.searching import FrequencySettings, mask_searches

import common

SERIES = {
    "gradient": [{"steps": steps} for steps in (10, 20, 40, 160)],
    "gradient, paper's objective": [{"steps": s, "objective": "tpr"} for s in (10, 25, 40, 160)],
    "surrogate": [{"search": "surrogate", "steps": steps} for steps in (20, 40, 160)],
    "single": [{"search": "single"}],
    "hfss": [{"search": "hfss", "budget": f"CF-2.{level}"} for level in (10, 9, 8, 7, 3)],
}


def measure(model, data, settings):
    search, held_out = common.paper_split(data)
    task = common.new_task(model, search, seed=0)
    with task.run.meter() as cost:
        masks = mask_searches(FrequencySettings(**settings).settled(model), task)[0].find().masks
    rates = common.held_out_rates(task, held_out, masks)
    return {
        **settings,
        "evaluations": cost.forward_images + 2 * cost.backward_images,
        "seconds": cost.seconds,
        "coverage": masks.float().mean().item(),
        **{name: estimate["value"] for name, estimate in rates.items()},
    }


def plot(series):
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for panel, key, title in zip(panels, ("j", "tpr"), ("TPR − FPR", "TPR"), strict=True):
        for (name, rows), marker in zip(series.items(), "osD^v", strict=True):
            points = [row["evaluations"] for row in rows], [row[key] for row in rows]
            panel.plot(*points, marker=marker, label=name)
        for row in series["hfss"]:
            place = row["evaluations"], row[key]
            style = {"textcoords": "offset points", "ha": "center", "fontsize": 7}
            panel.annotate(row["budget"], place, (0, -13), **style)
        panel.set(xscale="log", xlabel="evaluations", ylabel=f"held-out {title}", ylim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].axhline(series["gradient"][0]["low_pass_j"], color="grey", ls=":", label="low-pass")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False
    )
    figure.savefig(common.ROOT / "docs" / "quality-against-cost.png", dpi=110)


def main():
    model = cuecheck.load_model("builtin:resnet20", **common.RESNET20)
    model, data = common.bound(model, common.unpacked("cifar10") / "test")
    series = {name: [] for name in SERIES}
    for name, points in SERIES.items():
        for settings in points:
            series[name].append(row := measure(model, data, settings))
            shown = {k: round(v, 3) if isinstance(v, float) else v for k, v in row.items()}
            print(name, shown, flush=True)
    common.save("quality", {"series": series})
    plot(series)


if __name__ == "__main__":
    main()
