import csv
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import cuecheck
from cuecheck import plugins
from cuecheck.core.errors import NothingToTreatError
from cuecheck.data.domains import Domains, load_domains
from cuecheck.data.imageset import TensorImages
from cuecheck.training.context import Unconditional
from cuecheck.training.feeds import Sampling, by_domain
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule
from cuecheck.workflows.mitigation import held_out_domains
from cuecheck.workflows.mitigation.plan import MitigationPlan

import helpers

FIXTURE = Path(__file__).parents[1] / "fixtures" / "domains-v1"
BRIEF = "train.steps=3", "train.batch_size=16"
SIZES = {"art": 10, "photo": 20, "sketch": 10}  # of each class


def write_domains(root):
    draw = np.random.default_rng(0)
    for domain, count in SIZES.items():
        for label, level in (("dark", 0), ("light", 40)):
            (root / domain / label).mkdir(parents=True)
            for number in range(count):
                pixels = draw.integers(0, 128, (28, 28, 3)) + level + draw.integers(60)
                Image.fromarray(pixels.astype(np.uint8)).save(
                    root / domain / label / f"{number}.png"
                )
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_domains(tmp_path_factory.mktemp("domains"))


def rows_of(root):
    files = sorted(root.glob("*/*/*.png"))
    return [{"path": str(f), "label": f.parts[-2], "domain": f.parts[-3]} for f in files]


def manifest(rows, name="all.csv"):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return name


def evaluate(data, *words, settings=()):
    sets = [word for setting in (*BRIEF, *settings) for word in ("--set", setting)]
    model = "builtin:small-cnn", "--model-arg", "width=2", "--size", "28"
    return helpers.command(
        "mitigate", *model, data, "--leave-one-domain-out", "--remedy", "erm", *sets, *words
    )


def in_python(data, remedies, settings):
    model = cuecheck.load_model("builtin:small-cnn", arguments={"width": 2}, size=28)
    settings = {"train.steps": 3, **settings}
    return cuecheck.mitigate(
        model, data, leave_one_domain_out=True, remedies=remedies, settings=settings, quiet=True
    )


def in_memory(domains, labels, units=None):
    images = torch.rand(len(labels), 3, 2, 2)
    data = TensorImages(images, torch.tensor(labels), "ab", attributes={"domain": domains})
    return data if units is None else data.with_table(data.table.with_columns(unit=units))


@pytest.fixture
def seen(monkeypatch):
    """The contexts given to `spy`, a remedy that returns the control or fails as it is told."""
    contexts = []

    @dataclass(frozen=True)
    class Spy(Unconditional):
        fail: bool = False

        def apply(self, model, context, run):
            contexts.append((context, context.once("first", lambda: context)))
            if self.fail:
                raise RuntimeError("told to fail")
            return context.control()

    monkeypatch.setitem(plugins.REGISTRY, "spy", plugins.Plugin("spy", 1, Spy))
    return contexts


def test_the_record_holds_what_the_saved_models_score_and_repeating_resumes(root, monkeypatch):
    words = "--remedy", "group-dro", "--out", "fixes"
    learning = "train.steps=25", "train.learning_rate=0.05"
    settings = *learning, "train.seeds=2", "domains.hold_out=sketch,art"
    done = evaluate(root, *words, "--json", settings=settings)
    assert json.loads(done.stdout) == json.loads(Path("fixes/domains.json").read_text())
    record = cuecheck.load_comparison("fixes")
    assert record.held_out == ["art", "sketch"]
    assert not Path("fixes/audits").exists()
    erm, row = record.rows.values()
    chosen = row.domains["art"].chosen[1]
    assert chosen.training.group_labels == ["domain"]

    domains, model = load_domains(root), cuecheck.load_model(f"fixes/{chosen.model}")
    small = held_out_domains.small_parts(domains, helpers.quiet_run().seed_for("domains", 1))
    batch = domains.images.load(range(80), model.spec)
    right = (model(batch.images).argmax(1) == batch.labels).numpy()
    assert (chosen.images, chosen.accuracy > 0.5) == (16, True)
    assert chosen.accuracy == pytest.approx(right[(domains.codes == 0) & ~small].mean())
    others = [right[(domains.codes == code) & small].mean() for code in (1, 2)]
    assert chosen.training_domains_accuracy == pytest.approx(np.mean(others))

    monkeypatch.setattr(Objective, "forward", None)
    again = evaluate(root, "--out", "fixes", settings=settings)
    assert "standard error over 2 seeds" in again.stdout
    assert cuecheck.load_comparison("fixes").rows["erm"].accuracy == erm.accuracy
    assert "other domain settings" in evaluate(root, *words, settings=settings[:-1]).stderr


def test_means_errors_and_differences_agree_with_scipy():
    from_file = cuecheck.load_comparison(FIXTURE)
    chosen = {
        name: {domain: held.chosen for domain, held in row.domains.items()}
        for name, row in from_file.rows.items()
    }
    row = type(from_file.rows["erm"]).of(chosen["mixup"], chosen["erm"])
    erm, mixup = (
        np.array([[c.accuracy for c in seeds] for seeds in chosen[name].values()])
        for name in ("erm", "mixup")
    )
    assert (mixup != erm).any()
    for found, values in (
        (row.accuracy, mixup.mean(0)),
        (row.difference, (mixup - erm).mean(0)),
        (row.domains["art"].difference, (mixup - erm)[0]),
    ):
        assert found.mean == pytest.approx(values.mean())
        assert found.standard_error == pytest.approx(stats.sem(values))


def test_version_1_is_drawn_again_and_a_damaged_record_is_refused():
    folder = Path(shutil.copytree(FIXTURE, "old"))
    assert "Chosen settings" in helpers.command("report", folder).stdout
    assert "Change from erm" in (folder / "report.html").read_text("utf-8")
    assert "no verdicts" in helpers.command("report", folder, "--fail-on", "amplified").stderr
    content = json.loads((folder / "domains.json").read_text())
    del content["rows"]["mixup"]["domains"]["art"]
    (folder / "domains.json").write_text(json.dumps(content))
    assert "is damaged" in helpers.command("report", folder).stderr


def test_a_remedy_sees_only_training_domains_and_shares_nothing_between_folds(root, seen):
    record = in_python(cuecheck.load_images(root), ["spy"], {"domains.trials": 2})
    assert len(seen) == 6
    for number, (context, first) in enumerate(seen):
        assert first is context
        for data in (context.train, context.val):
            found = {path.split("/")[0] for path in data.table["path"]}
            assert found == SIZES.keys() - {record.held_out[number // 2]}
        assert len(context.train) == 4 * len(context.val)
    assert record.rows["spy"].difference.seeds == [0]
    assert record.rows["spy"].accuracy.standard_error is record.standard_error_over is None
    for held in record.rows["erm"].domains.values():
        (chosen,) = held.chosen
        scores = [trial.score for trial in chosen.trials]
        assert (chosen.trial, chosen.training_domains_accuracy) == (np.argmax(scores), max(scores))
        assert chosen.trials[0].settings["train.learning_rate"] == 5e-3
        assert chosen.training.schedule["learning_rate"] == chosen.settings["train.learning_rate"]


def test_an_oracle_scores_on_the_held_out_domain_and_is_labelled_everywhere(root):
    settings = "domains.select=oracle", "domains.trials=2", "domains.hold_out=art", "train.steps=20"
    done = evaluate(root, settings=settings)
    record = cuecheck.load_comparison("cuecheck-fixes")
    for text in (done.stdout, Path("cuecheck-fixes/report.html").read_text("utf-8"), repr(record)):
        assert "(oracle)" in text
    assert record.selection == "oracle"
    assert "no standard error" in done.stdout
    (chosen,) = record.rows["erm"].domains["art"].chosen
    domains, model = load_domains(root), cuecheck.load_model(f"cuecheck-fixes/{chosen.model}")
    small = held_out_domains.small_parts(domains, helpers.quiet_run().seed_for("domains", 0))
    batch = domains.images.load(np.flatnonzero(small & (domains.codes == 0)), model.spec)
    right = (model(batch.images).argmax(1) == batch.labels).float().mean()
    assert chosen.trials[chosen.trial].score == right != chosen.training_domains_accuracy


def test_a_failed_remedy_costs_the_others_nothing_and_a_failed_trial_only_itself(root, seen):
    settings = "domains.hold_out=art", "spy.fail=true"
    done = evaluate(root, "--remedy", "spy", settings=settings)
    assert done.exit_code == 3
    assert "spy failed. Holding out art: RuntimeError: told to fail" in done.stdout
    assert cuecheck.load_comparison("cuecheck-fixes").rows["erm"].accuracy
    searched = *settings, "domains.trials=2", "domains.search.spy.fail=false"
    done = evaluate(root, "--remedy", "spy", "--overwrite", settings=searched)
    assert done.exit_code == 0
    assert "1 of 2 trials of spy without art failed" in done.stdout


def test_named_probes_audit_the_chosen_models_whatever_a_domain_is_called(root):
    rows = [{"site": row.pop("domain").replace("art", "../a"), **row} for row in rows_of(root)]
    words = "--column", "domain=site", "--probe", "colour"
    assert evaluate(manifest(rows), *words, settings=["domains.hold_out=../a"]).exit_code == 0
    audit = cuecheck.load_audit("cuecheck-fixes/audits/erm/___a")
    assert (audit.images.used, list(audit.results)) == (16, ["colour"])


def test_the_manifests_of_a_made_folder_are_pooled(root):
    rows = [{**row, "unit": Path(row["path"]).stem} for row in rows_of(root)]
    Path("made").mkdir()
    for split, part in (("train", rows[:50]), ("val", rows[50:70]), ("test", rows[65:])):
        manifest(part, f"made/{split}.csv")
    pooled, whole = load_domains("made").images, load_domains(manifest(rows)).images
    assert pooled.attribute_values == whole.attribute_values
    for column in whole.table:
        assert np.array_equal(pooled.table[column], whole.table[column])


@pytest.mark.parametrize("seed", range(5))
def test_no_unit_is_on_two_sides_of_a_fold(seed):
    draw = np.random.default_rng(seed)
    codes, units = draw.integers(3, size=600), draw.integers(400, size=600)
    domains = Domains(in_memory([*map(str, codes)], draw.integers(2, size=600), units), "domain")
    small = held_out_domains.small_parts(domains, seed)
    assert (small != held_out_domains.small_parts(domains, seed + 1)).any()
    for code in range(3):
        fold = held_out_domains.fold_without(domains, code, small)
        parts = fold.splits.train, fold.splits.val, fold.splits.test, fold.oracle
        each = [set(part.table["unit"]) for part in parts]
        assert len(set.union(*each)) == sum(map(len, each))
        assert len(fold.splits.test) + len(fold.oracle) == (codes == code).sum()
        assert len(fold.oracle) / (codes == code).sum() == pytest.approx(0.2, abs=0.07)


@pytest.mark.parametrize(
    "own", [None, Sampling(rows=np.arange(0, 100, 2)), Sampling(weights=1.0 - np.arange(100) % 2)]
)
def test_each_step_draws_equally_from_each_domain(own):
    data = in_memory(["a"] * 6 + ["b"] * 14 + ["c"] * 80, [0, 1] * 50)
    batches = by_domain(data, "domain", own).batches(100, 16, 0)
    rows = np.array([next(batches) for _ in range(15)])
    counts = np.array([np.bincount(step) for step in data.table["attribute:domain"][rows]])
    assert set(counts.ravel()) == {5, 6}
    assert counts.sum(0).tolist() == [80, 80, 80]
    assert not (rows % 2).any() if own else len(np.unique(rows)) == 100


def test_the_search_draws_from_domainbeds_ranges_and_from_the_users():
    ranges = {"mixup.alpha": "0.1..0.3", "train": {"copies": "2..4", "optimiser": ["sgd"]}}
    settings = {"domains": {"trials": 300, "search": ranges}}
    search = MitigationPlan(["mixup"], settings=settings, leave_one_domain_out=True).search
    theirs = Schedule(learning_rate=5e-5, batch_size=32, weight_decay=0)
    first, *draws = (search.draw(0, trial) for trial in range(300))
    assert (first.scaled(theirs), first.built["train"].optimiser) == (theirs, "adamw")
    schedules = [draw.scaled(theirs) for draw in draws]
    for values, low, high in (
        (np.log10([s.learning_rate for s in schedules]), -5, -3.5),
        (np.log10([s.weight_decay for s in schedules]), -6, -2),
        (np.array([draw.built["mixup"].alpha for draw in draws]), 0.1, 0.3),
    ):
        assert low <= values.min() < values.max() <= high
        assert stats.kstest(values, "uniform", (low, high - low)).pvalue > 0.001
    assert {s.batch_size for s in schedules} <= set(range(8, 46))
    assert {(d.built["train"].copies, d.built["train"].optimiser) for d in draws} == {
        (copies, "sgd") for copies in (2, 3, 4)
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row if row["domain"] == "art" else None, "a single domain, 'art'"),
        (
            lambda row: None if "photo/dark" in Path(row["path"]).as_posix() else row,
            "the domain 'photo' has no image of 'dark'",
        ),
        (lambda row: {**row, "domain": row["domain"].replace("art", "")}, "line 2: the domain is"),
        (lambda row: {**row, "unit": row["domain"]}, "'art' of all.csv is too small"),
        (lambda row: {**row, "unit": Path(row["path"]).stem}, "that it shares with 'art'"),
        (lambda row: {"path": row["path"], "label": row["label"]}, "--column domain=NAME"),
    ],
)
def test_bad_data_is_refused_before_training(root, change, message):
    done = evaluate(manifest([*filter(None, map(change, rows_of(root)))]))
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert not Path("cuecheck-fixes").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--test=x", "--test has no meaning"),
        ("--val=x", "--val has no meaning"),
        ("--set=domains.hold_out=phot", "Did you mean 'photo'"),
        ("--set=domains.search.mixup.alpha=1,2", "nor of a remedy that is run"),
        ("--set=domains.search.train.learning_rate=0..1", "greater than 0"),
        ("--set=domains.search.train.learning_rate=2..1", "not a rising range"),
        ("--set=domains.search.train.learning_rate=1..2", "domains.trials=20"),
        ("--set=domains.select=oracle", "no trials to choose among"),
    ],
)
def test_bad_options_are_refused_before_training(root, words, message):
    done = evaluate(root, words)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def test_other_layouts_and_settings_without_the_flag_are_refused(root):
    assert "DOMAIN/CLASS/image" in evaluate(root / "art").stderr
    with pytest.raises(cuecheck.InputError, match="needs --leave-one-domain-out"):
        MitigationPlan(settings={"domains.trials": 2})
    with pytest.raises(cuecheck.InputError, match="no domain for 1 image"):
        in_python(in_memory(["a", "b", ""], [0, 1, 0]), [], {})


def test_a_remedy_that_treats_nothing_scores_as_the_control_and_saves_no_model(root, monkeypatch):
    @dataclass(frozen=True)
    class Content(Unconditional):
        def apply(self, model, context, run):
            raise NothingToTreatError("No shortcut was found.")

    monkeypatch.setitem(plugins.REGISTRY, "content", plugins.Plugin("content", 1, Content))
    done = evaluate(root, "--remedy", "content", settings=["domains.hold_out=art"])
    record = cuecheck.load_comparison("cuecheck-fixes")
    assert (done.exit_code, record.rows["content"].difference.mean) == (0, 0)
    assert "treated nothing" in " ".join(record.warnings)
    assert not Path("cuecheck-fixes/models/content").exists()
