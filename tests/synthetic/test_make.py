import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from PIL import Image
from typer.testing import CliRunner

from cuecheck.cli.tools import make
from cuecheck.core.errors import InputError
from cuecheck.cues.marks.overlay import fitted, read_stamp
from cuecheck.data.loading import load_images
from cuecheck.data.pooling import values_of
from cuecheck.synthetic import writing
from cuecheck.synthetic.bands import Bands
from cuecheck.synthetic.benchmark import read, read_record
from cuecheck.synthetic.drawing import draw_shapes
from cuecheck.synthetic.planted import Planted
from cuecheck.synthetic.two_cues import TwoCues, group_counts
from cuecheck.workflows.make import run_make, save_benchmark

FIXTURE = Path(__file__).parents[1] / "fixtures" / "benchmark-v1" / "benchmark.json"
TINY = {"train": 24, "val": 8, "test": 8}
CUES = ["watermark", "overlay", "colour", "frequency", "background", "region"]


def command(*words):
    app = typer.Typer()
    app.command()(make)
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def tiny(name, folder="out", seed=0, overwrite=False, **settings):
    settings = settings if "data" in settings else {**TINY, **settings}
    return run_make(name, folder, {name: settings}, seed=seed, overwrite=overwrite, quiet=True)


def everything(data, shape=(32, 32)):
    return read(data, np.arange(len(data)), shape)


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def snapshot(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def photo(path, size=(40, 30), cut=False):
    pixels = torch.randint(256, (size[1], size[0], 4), dtype=torch.uint8).numpy()
    pixels[..., 3] = 0
    pixels[5:15, 10:30, 3] = 255
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels if cut else pixels[..., :3]).save(path)
    return Image.fromarray(pixels[..., 3])


def photos(folder, classes=("a", "b"), count=6, **how):
    for name in classes:
        for index in range(count):
            photo(f"{folder}/{name}/{index}.png", **how)
    return folder


def test_two_cues_has_the_published_counts_and_each_agreement_is_its_own():
    assert group_counts(4000, 0.95, 0.95) == [3610, 190, 190, 10]
    assert sum(group_counts(7, 0.9, 0.6)) == 7
    made = TwoCues(background_agreement=0.9, co_object_agreement=0.6).make()
    for split, expected in (("train", [1080, 120, 720, 80]), ("test", [125] * 4)):
        data = made.splits[split]
        labels = [data.class_names[label] for label in data.table["label"]]
        cues = zip(labels, values_of(data, "background"), values_of(data, "co_object"), strict=True)
        groups = Counter((label, (back != label) + 2 * (co != label)) for label, back, co in cues)
        assert groups == {(c, g): n for c in data.class_names for g, n in enumerate(expected)}


@pytest.mark.parametrize("recipe", [TwoCues(**TINY), Planted("region", **TINY), Bands(**TINY)])
def test_what_is_saved_reads_back_as_what_is_in_memory(recipe):
    made = recipe.make(3)
    save_benchmark(made, "out")
    held = made.in_memory()
    for folder, splits in (("out", held.splits), ("out/clean", held.clean)):
        for split, data in splits.items():
            saved = load_images(f"{folder}/{split}.csv")
            torch.testing.assert_close(everything(saved), everything(data), rtol=0, atol=0)
            assert saved.class_names == data.class_names
            assert saved.table["label"].tolist() == data.table["label"].tolist()
            assert all(values_of(saved, n) == values_of(data, n) for n in saved.attribute_values)
    alone = read(made.splits["train"], np.array([5]), (32, 32))[0]
    torch.testing.assert_close(alone[0], everything(held.splits["train"])[0][5], rtol=0, atol=0.004)
    digests = [digest for data in held.splits.values() for digest in data.table["digest"]]
    assert len(set(digests)) == len(digests)


def test_two_cues_composes_own_folders_and_shares_no_item_between_splits():
    photos("cars", ("saloon", "truck"), cut=True)
    photos("places", ("field", "saloon"))
    shutil.copy("cars/truck/0.png", "cars/truck/copy.png")
    for index in range(8):
        name = f"things/{'xy'[index % 2]}/{index}"
        photo(f"{name}.jpg").save(f"{name}_mask.png")
    record = tiny("two-cues", objects="cars", backgrounds="places", co_objects="things", size=64)
    assert record.planted[0].details["kinds"] == {"saloon": "saloon", "truck": "field"}
    assert any("1 duplicate" in note for note in record.notes)
    sources = rows_of("out/sources.csv")
    for layer in ("object", "background", "co_object"):
        uses = {(row[layer], row["path"].split("/")[1]) for row in sources}
        assert len(uses) == len({file for file, _ in uses})
    first = rows_of("out/test.csv")[0]
    assert Image.open(f"out/{first['mask']}").getbbox() == (16, 24, 48, 40)
    assert Image.open(f"out/{first['mask_co_object']}").getbbox() == (48, 28, 64, 36)
    assert tiny("two-cues", "alone", backgrounds="places").classes == ["country", "urban"]


@pytest.mark.parametrize("cue", CUES)
def test_a_cue_marks_just_the_images_that_the_manifest_names(cue):
    made = Planted(cue, ("ring", "disc"), share=0.5, **TINY).make()
    data, twin = made.splits["train"], made.clean["train"]
    (images, masks), (clean, _) = everything(data), everything(twin)
    carries = np.array(values_of(data, "planted")) == "yes"
    assert data.table["label"][carries].tolist() == [1, 1, 3, 3]
    assert set(values_of(twin, "planted")) == {"no"}
    changed = (images != clean).any(1, keepdim=True)
    if cue == "region":
        kinds = np.array(values_of(data, "co_object"))
        assert kinds[carries].tolist() == ["kind-0", "kind-0", "kind-1", "kind-1"]
        assert not {"kind-0", "kind-1"} & set(kinds[~carries])
        assert masks["co_object"].flatten(1).any(1).all()
        assert not (masks["co_object"] & masks["object"]).any()
    else:
        assert changed.flatten(1).any(1).tolist() == carries.tolist()
    if cue == "background":
        assert not (changed & masks["object"]).any()


def test_the_saved_stamp_is_the_planted_one():
    photo("logo.png", cut=True)
    record = tiny("planted", cue="overlay", stamp="logo.png", place="top-left", strength=0.5)
    stamp = torch.from_numpy(fitted(read_stamp(Path("out/stamp.png")), (32, 32), 0.25))
    marked, clean = (everything(load_images(f"{f}/test.csv"))[0][0] for f in ("out", "out/clean"))
    expected = clean[:, :6, :8].lerp(stamp[:3], stamp[3:])
    torch.testing.assert_close(marked[:, :6, :8], expected, rtol=0, atol=0.002)
    assert record.planted[0].details["place"] == "top-left"
    assert np.asarray(read_stamp(Path("out/stamp.png")))[..., 3].max() == 128


def test_own_data_is_split_by_unit_and_keeps_its_labels_masks_and_attributes():
    labels = ["-1", "=A1", "AC/DC", 'say "a,b"', "../é"]
    with Path("data.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "kind", "unit", "mask", "planted"])
        for row in range(40):
            photo(f"{row}.png").save(f"m{row}.png")
            mask = f"m{row}.png" if row else ""
            table.writerow([f"{row}.png", labels[row // 8], row // 2, mask, "uv"[row % 2]])
    record = tiny("planted", data="data.csv", columns="label=kind", cue="background", classes="-1")
    assert (record.size, record.planted[0].attribute) == ((30, 40), "planted_2")
    origin = {row["path"]: int(Path(row["image"]).stem) for row in rows_of("out/sources.csv")}
    units = set()
    for split in record.splits:
        assert load_images(f"out/{split}.csv").class_names == tuple(sorted(labels))
        for row in rows_of(f"out/{split}.csv"):
            source = origin[row["path"]]
            label = labels[source // 8].replace("=", "\t=")  # so that no spreadsheet runs it
            assert (row["label"], row["planted"]) == (label, "uv"[source % 2])
            assert bool(row["mask"]) == bool(source)
            units.add((source // 2, row["unit"], split))
    assert (len(origin), len(units)) == (40, 20)
    assert not any(label in str(path) for path in snapshot("out") for label in labels)


def test_own_splits_are_kept_and_a_missing_one_comes_from_train():
    photos("set/train"), photos("set/valid", count=2, size=(50, 50))
    record = tiny("planted", data="set", size=32)
    assert [split.images for split in record.splits.values()] == [10, 4, 2]
    lines = [f"set/train/{c}/{i}.png,{c},{i // 2}" for c in "ab" for i in range(6)]
    Path("all.csv").write_text("\n".join(["path,label,split", *lines]))
    tiny("planted", "coded", data="all.csv")
    tested = [row["image"] for row in rows_of("coded/sources.csv") if "test/" in row["path"]]
    assert [Path(file).stem for file in tested] == ["4", "5", "4", "5"]


def test_copies_of_a_picture_stay_in_one_split():
    photos("set", count=4)
    for name in "ab":
        shutil.copytree(f"set/{name}", f"set/{name}/again")
    made = Planted().make_from(load_images("set")).in_memory()
    train, val, test = (set(data.table["digest"]) for data in made.clean.values())
    assert len(train) + len(val) + len(test) == len(train | val | test) == 8


@pytest.mark.parametrize("band", [1, 2, 3, 4])
def test_each_class_has_its_bands_and_only_one_the_pattern(band):
    data = Bands(band, train=40).make().splits["train"]
    spectra = np.abs(np.fft.fft2(everything(data)[0].numpy())).max(1) / 32**2
    down, across = np.meshgrid(*[np.fft.fftfreq(32, 1 / 32)] * 2, indexing="ij")
    bands = np.ceil(np.hypot(down, across) / 4).clip(max=4)
    pattern = (down == across) & (down % 2 == 1)
    others = {1, 2, 3, 4} - {band}
    for present, label in zip(spectra > 1e-3, data.table["label"], strict=True):
        assert set(bands[present & ~pattern]) - {0} == [others, others, {1, 2, 3, 4}, {band}][label]
        assert present[pattern].tolist() == [label == 0] * 16


def test_drawn_shapes_carry_masks_and_keep_their_pixels():
    images, masks = everything(draw_shapes(2, 0))
    assert images.double().sum().item() == pytest.approx(20496.621, abs=0.01)
    assert 0.03 < masks["object"].float().mean() < 0.3


def test_repeating_is_fine_and_overwriting_removes_only_our_files():
    tiny("planted", cue="overlay")
    Path("out/images/train/mine.png").write_text("mine")
    before = snapshot("out")
    Path("out/images/val/000003.png").unlink()
    tiny("planted", cue="overlay")
    with pytest.raises(InputError, match=r"its seed is 0, not 1.*--overwrite"):
        tiny("planted", cue="overlay", seed=1)
    with pytest.raises(InputError, match="is an input"):
        tiny("planted", cue="overlay", stamp="out/stamp.png", overwrite=True)
    assert snapshot("out") == before
    tiny("bands", overwrite=True), tiny("bands", "fresh")
    assert snapshot("out") == {**snapshot("fresh"), Path("images/train/mine.png"): b"mine"}
    assert not Path("out/clean").exists()


def test_a_folder_of_other_files_is_safe():
    Path("out").mkdir()
    Path("out/train.csv").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        tiny("bands")
    with pytest.raises(InputError, match=r"train\.csv is in the way"):
        tiny("bands", overwrite=True)
    Path("out/train.csv").rename("out/notes.csv")
    tiny("bands", overwrite=True)
    assert Path("out/notes.csv").read_text() == "mine"
    with pytest.raises(InputError, match="lies in set"):
        tiny("planted", "set/out", data=photos("set"))


def test_an_interrupted_make_does_not_look_finished_and_resumes(monkeypatch):
    tiny("two-cues", "whole"), tiny("two-cues", seed=1)
    write = writing._write_png

    def stop_at_test(path, image):
        if path.parent.name == "test":
            raise KeyboardInterrupt
        write(path, image)

    with monkeypatch.context() as patch:
        patch.setattr(writing, "_write_png", stop_at_test)
        with pytest.raises(KeyboardInterrupt):
            tiny("two-cues", overwrite=True)
    assert [path.name for path in Path("out").glob("*.*")] == ["unfinished.json"]
    tiny("two-cues")
    assert snapshot("out") == snapshot("whole")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("band", {}, "Did you mean 'bands'"),
        ("bands", {"band": 5}, "bands.band cannot be '5'"),
        ("two-cues", {"val": 12}, "multiple of 8"),
        ("two-cues", {"objects": "nowhere"}, "nowhere is not a folder"),
        ("two-cues", {"objects": "set"}, r"0\.png has neither transparency nor a mask"),
        ("two-cues", {"backgrounds": "set"}, "a has 2 different pictures"),
        ("planted", {"classes": "rign"}, "Did you mean 'ring'"),
        ("planted", {"stamp": "logo.png"}, "planted.cue=overlay"),
        ("planted", {"cue": "overlay", "stamp": "logo.png"}, "logo.png cannot be read"),
        ("planted", {"data": "set", "train": 60}, "counts drawn images"),
        ("planted", {"data": "set", "classes": "a,b"}, "every class"),
        ("planted", {"data": "set"}, "too few separate images"),
        ("planted", {"data": "set.csv"}, "--set planted.columns=label=NAME"),
        ("planted", {"data": "set.csv", "columns": "label=y"}, r"gone\.png cannot be read"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(name, settings, message):
    photos("set", count=2)
    Path("set.csv").write_text("path,y\nset/a/0.png,a\ngone.png,b\n")
    with pytest.raises(InputError, match=message):
        tiny(name, **settings)
    assert not Path("out").exists()


def test_the_command_reads_a_plan_and_prints_the_record_alone():
    Path("plan.toml").write_text("seed = 4\n[two-cues]\ntrain = 16\nval = 8\ntest = 16\n")
    words = ["two-cues", "out", "--config", "plan.toml", "--set", "two-cues.test=8"]
    record = json.loads(command(*words, "--json").stdout)
    assert record == json.loads(Path("out/benchmark.json").read_text())
    assert (record["seed"], [s["images"] for s in record["splits"].values()]) == (4, [16, 8, 8])
    assert ",".join(rows_of("out/val.csv")[0]) == (
        "path,label,mask,mask_co_object,background,co_object"
    )
    assert "train.csv (16)" in command(*words, "--quiet").stdout
    wrong = command(*words, "--set", "bands.band=2")
    assert (wrong.exit_code, "not a setting of two-cues" in wrong.stderr) == (2, True)


def test_a_version_1_record_is_still_read_and_made():
    old = read_record(FIXTURE)
    assert run_make(old.benchmark, "out", {old.benchmark: old.settings}, quiet=True) == old
    Path("out/benchmark.json").write_text('{"schema_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        tiny("bands", overwrite=True)
