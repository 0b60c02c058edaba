"""Starting from a saved model on an imbalanced task, and judging that by AUROC and recall."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import cuecheck
from cuecheck.core.table import Table
from cuecheck.data.imageset import TensorImages
from cuecheck.report.comparison.recommending import recommend
from cuecheck.results.record import TrainingRecord
from cuecheck.stats.changes import over_images, read_auroc
from cuecheck.training.feeds import Sampling, by_class

import helpers
import scenes

QUICK = "--probe", "colour", "--no-images", "--set", "train.batch_size=16"


def write_lesions(folder):
    """As ISIC 2020. One in eight is malignant, and those tend to be darker."""
    draws = np.random.default_rng(0)
    for split in ("Training", "Test"):
        (folder / split).mkdir(parents=True)
        lines = ["image_name,patient_id,target"]
        for number in range(96):
            name, malignant = f"ISIC_{split}{number}", int(number % 8 == 0)
            pixels = draws.normal(draws.normal(150 - 70 * malignant, 20), 5, (32, 32, 3))
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(
                folder / split / f"{name}.png"
            )
            lines.append(f"{name},{split}{number // 2},{malignant}")
        (folder / f"ISIC_2020_{split}_GroundTruth.csv").write_text("\n".join(lines))


def test_an_ensemble_starts_a_new_task_and_two_runs_are_compared(scene_folder):
    write_lesions(Path("isic"))
    source = "builtin:small-cnn", "--model-arg", "width=4", scene_folder, "--remedy", "lle"
    first = "--set", "lle.shifts=colour", "--set", "train.steps=10", "--out", "shape"
    assert helpers.command("mitigate", *source, *QUICK, *first).exit_code == 0

    def transfer(out, *settings):
        words = [word for setting in settings for word in ("--set", f"train.{setting}")]
        start = "mitigate", "shape/models/lle", "isic", "--remedy", "erm"
        return helpers.command(*start, *QUICK, *words, "--out", out)

    head = transfer("head", "layers=head", "steps=30", "balance=images")
    assert "A new head is fitted for 'benign', 'malignant'" in head.stderr
    by_default = transfer("all", "steps=60")
    assert ["drawn equally" in done.stderr for done in (head, by_default)] == [False, True]
    start, *ends = (
        cuecheck.load_model(f"{folder}/models/{name}")
        for folder, name in (("shape", "lle"), ("head", "erm"), ("all", "erm"))
    )
    frozen = [torch.equal(end.module.body[0].weight, start.module.body[0].weight) for end in ends]
    assert (frozen, ends[1].remedied.earlier) == ([True, False], ["lle"])

    compared = "compare", "head/audits/erm", "all/audits/erm", "--out", "both"
    done = helpers.command(*compared)
    plain, balanced = cuecheck.load_comparison("both").rows.values()
    clean = cuecheck.load_audit("all/audits/erm").arrays["tables/clean.npz"]
    malignant = clean["label"] == 1
    wins = stats.mannwhitneyu(clean["margin"][malignant], clean["margin"][~malignant]).statistic
    assert balanced.auroc.value == pytest.approx(wins / (12 * 84))
    assert balanced.auroc_change.value == pytest.approx(balanced.auroc.value - plain.auroc.value)
    assert balanced.recall["malignant"].value == pytest.approx(
        clean["prediction"][malignant].mean()
    )
    assert balanced.recall_change["malignant"].low > 0.1
    for text in (done.stdout, Path("both/report.html").read_text("utf-8")):
        for shown in ("recall of malignant", f"{balanced.auroc.value:.3f}", "a higher accuracy"):
            assert shown in text
    assert "other train" in transfer("head", "layers=head", "steps=30", "balance=classes").stderr


def test_balancing_draws_classes_equally_from_a_remedys_own_rows():
    labels = np.repeat([0, 1, 2], [80, 15, 5])
    data = TensorImages(torch.zeros(100, 3, 4, 4), torch.from_numpy(labels), ("a", "b", "c"))
    for sampling, expected in ((None, [1 / 3] * 3), (Sampling(np.arange(95)), [0.5, 0.5, 0])):
        batches = by_class(data, sampling).batches(100, 50, 0)
        drawn = labels[np.concatenate([next(batches) for _ in range(60)])]
        assert np.bincount(drawn, minlength=3) / 3000 == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("photos", [1, 4])
def test_the_interval_of_a_change_in_auroc_covers_it_and_gains_from_pairing(photos):
    draws, labels = np.random.default_rng(0), np.repeat([0, 1], [170, 30])
    truth = stats.norm.cdf(1.5 / 2**0.5) - stats.norm.cdf(1 / 2**0.5)
    covered, values, widths = [], [], []
    for _ in range(120):
        noise = 0.8**0.5 * draws.normal(size=200) + 0.2**0.5 * draws.normal(size=(2, 200))
        columns = {"label": labels, "unit": np.arange(200)}
        columns |= {"after": 1.5 * labels + noise[0], "before": labels + noise[1]}
        table = Table({name: column.repeat(photos) for name, column in columns.items()})
        change = over_images(*([read_auroc(table, side)] for side in ("after", "before")), 0.95)
        covered.append(change.low <= truth <= change.high)
        values.append(change.value)
        widths.append(change.high - change.low)
    assert np.mean(covered) > 0.9
    assert np.mean(widths) < 1.35 * 2 * 1.96 * np.std(values)


def test_a_row_that_gives_up_the_rare_class_is_not_recommended(scene_folder):
    images = cuecheck.load_images(scene_folder / "test.csv")
    labels = images.table["label"]
    rows = np.sort(np.r_[np.flatnonzero(labels == 0), np.flatnonzero(labels == 1)[::3]])
    plain, fix = (
        cuecheck.audit(scenes.reader(part), images.select(rows), probes=["background"], quiet=True)
        for part in ("background", "object")
    )

    def with_recalls(audit, *recalls):
        audit = copy.deepcopy(audit)
        clean = audit.arrays[audit.table]
        for label, recall in enumerate(recalls):
            own = np.flatnonzero(clean["label"] == label)
            right = np.arange(len(own)) < recall * len(own)
            clean["prediction"][own] = np.where(right, label, 1 - label)
        return [audit]

    baseline = with_recalls(plain, 0.6, 0.9)
    assert recommend({"erm": baseline, "fix": with_recalls(fix, 1, 0.85)}, "erm")[0] == "fix"
    (unproven,) = with_recalls(fix, 1, 0.85)
    unproven.subject.model.training = TrainingRecord(remedy="adversarial-head", unproven=True)
    chosen, reason = recommend({"erm": baseline, "fix": [unproven]}, "erm")
    assert (chosen, "Cuecheck's own trials" in reason) == (None, True)
    # Both accuracy and balanced accuracy rise.
    chosen, reason = recommend({"erm": baseline, "fix": with_recalls(fix, 1, 0.6)}, "erm")
    assert (chosen, "loses 30.0 points of recall of the rare class" in reason) == (None, True)
