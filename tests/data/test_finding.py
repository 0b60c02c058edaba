"""Data as it is downloaded: ids for paths, tables beside images, masks in class folders, arrays."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cuecheck
from cuecheck import InputError, load_images, transforms
from cuecheck.core.python_terms import in_python
from cuecheck.core.spec import InputSpec
from cuecheck.data import files as finding
from cuecheck.data.loading import load_like, training_images
from cuecheck.workflows.mitigation.splits import Splits, checked, find_splits

import helpers

SPEC = InputSpec((32, 32))
RANDOM = np.random.default_rng(0)


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def photos(*names):
    for name in names:
        Image.fromarray(RANDOM.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(write(name))


def masks(*names):
    for name in names:
        Image.fromarray(np.tri(32, dtype=np.uint8) * 255).save(write(name))


def rows(data):
    labels = [data.class_names[label] for label in data.table["label"]]
    return dict(zip(data.table["path"], labels, strict=True))


@pytest.mark.parametrize(
    ("heading", "cell", "file"),
    [
        ("image_id", "007", "train_images/007.png"),
        ("id_code", "7", "train_images/7.jpg"),
        ("Image Index", "007.png", "train_images/007.png"),
        ("FileName", "007.dcm", "train_images/007.png"),
        ("id", "1.2.3", "more/1.2.3.png"),
        ("path", "b/twin.png", "more/b/twin.png"),
        ("file_name", "/kaggle/input/leaves/a/twin.png", "more/a/twin.png"),
        ("image", "C:\\leaves\\007.png", "train_images/007.png"),
        ("path", "more/007.png", "more/007.png"),  # the folder is here, so the file is missing
        ("path", "test/007.png", "test/007.png"),  # another split's file is another image
    ],
)
def test_a_cell_that_is_no_path_stands_for_the_one_file_of_that_name(heading, cell, file):
    for name in ("007.png", "7.jpg", "007.txt", "../masks/007.png", "../more/1.2.3.png"):
        write(f"train_images/{name}")
    write("more/a/twin.png"), write("more/b/twin.png")
    assert rows(load_images(write("t.csv", f"{heading},label\n{cell},x\n"))) == {file: "x"}


def test_two_matches_are_an_error_that_a_root_mends():
    write("a/007.png"), write("b/007.jpg"), write("t.csv", "image_id,label\n007,x\n")
    with pytest.raises(InputError, match=r"line 2: 007 could be any of 'a/007.png', 'b/007.jpg'"):
        load_images("t.csv")
    assert rows(load_images("t.csv", root="b")) == {"007.jpg": "x"}


def test_masks_are_found_by_name_and_are_never_the_image():
    write("images/1.jpg"), write("images/2.jpg"), write("masks/1.png")
    data = load_images(write("t.csv", "id,label,mask\n1,x,1.png\n2,x,2.png\n"))
    assert data.table["mask:object"].tolist() == ["masks/1.png", "2.png"]


def test_each_folder_is_listed_once_however_many_rows(monkeypatch):
    for number in range(50):
        write(f"images/{number}.png")
    listed, names = [], finding._names
    monkeypatch.setattr(finding, "_names", lambda folder: listed.append(folder) or names(folder))
    data = load_images(write("t.csv", "id,label\n" + "".join(f"{n},x\n" for n in range(50))))
    assert (data.table["path"][49], listed) == ("images/49.png", [Path(), Path("images")])


@pytest.mark.parametrize(("on", "off"), [("1", "0"), ("1.0", ""), ("True", "False")])
def test_one_hot_labels_keep_the_order_of_their_columns(on, off):
    text = f"image_id,Scab,healthy,rust,site\na,{off},{on},0,n\nb,{on},{off},0,s\n"
    data = load_images(write("t.csv", text))
    assert (rows(data), list(data.attribute_values)) == ({"a": "healthy", "b": "Scab"}, ["site"])
    assert data.class_order == ("Scab", "healthy", "rust")


def test_other_columns_of_0_and_1_are_never_guessed_to_be_classes():
    write("t.csv", "image,rust,scab,blurred\na,1,0,0\nb,0,1,1\n")
    with pytest.raises(InputError, match=r"line 3: 'scab', 'blurred' are marked 1.*multi-label"):
        load_images("t.csv")
    assert rows(load_images("t.csv", columns={"label": "rust,scab"})) == {"a": "rust", "b": "scab"}
    with pytest.raises(InputError, match="line 4: scab is 'n/a'"):
        load_images(write("t.csv", "image,rust,scab\na,1,0\nb,0,1\nc,0,n/a\n"))
    with pytest.raises(InputError, match="no column 'label'"):
        load_images(write("t.csv", "image,target,male,female\na,1,0,1\nb,0,1,0\n"))


@pytest.mark.parametrize("gap", [" ", "\t", ",", "; "])
def test_a_list_of_paths_and_numbers(gap):
    write("real_test.txt", f"real/ant/real_001.jpg{gap}7\r\n\r\nreal/sea lion/a b.JPG{gap}10\r\n")
    found = {"real/ant/real_001.jpg": "7", "real/sea lion/a b.JPG": "10"}
    assert rows(load_images("real_test.txt")) == found


@pytest.mark.parametrize(
    ("headings", "first", "second", "unit"),
    [
        ("patient_id", "7", "8", "patient_id"),
        ("Patient ID", "p", "q", "patient id"),
        ("subject", "ann", "bob", "subject"),
        ("CaseID", "0", "1", "caseid"),
        ("lesion_id,patient", "{},p", "{},q", "patient"),
        ("case", "0", "1", None),
        ("lesion", "mole", "wart", None),
        ("patient_age", "30", "40", None),
    ],
)
def test_a_column_named_for_a_patient_is_the_unit(headings, first, second, unit):
    lines = [f"{n},x,{cell.format(n)}" for n, cell in enumerate([first, second] * 2)]
    data = load_images(write("t.csv", "\n".join([f"path,label,{headings}", *lines])))
    assert len(set(data.table["unit"])) == (2 if unit else 4)
    assert data.notes == ((f"Each {unit} is a unit.",) if unit else ())
    assert len(set(load_images("t.csv", columns={"unit": "path"}).table["unit"])) == 4


@pytest.mark.parametrize("folders", [("", ""), ("one/", "two/"), ("images/", "images/")])
def test_hugging_faces_metadata_is_the_manifest(folders):
    found = {f"{folders[0]}a.png": "cat", f"{folders[1]}b.png": "dog"}
    for split in ("train", "test"):
        photos(*(f"d/{split}/{file}" for file in found))
        lines = ["file_name,label", *map(",".join, found.items())]
        write(f"d/{split}/metadata.csv", "\n".join(lines))
    data = load_images("d", split="test")
    assert rows(data) == rows(load_images("d/test")) == found
    assert (data.root, training_images(data).root) == (Path("d/test"), Path("d/train"))
    scanned = cuecheck.scan("d", scans=["duplicates"], quiet=True).subject
    assert (scanned.classes, scanned.splits) == ({"cat": 2, "dog": 2}, {"train": 2, "test": 2})


def test_a_competitions_folder_is_read_by_its_table():
    write("d/train_images/a.png"), write("d/train_images/b.png"), write("d/test_images/c.png")
    write("d/train.csv", "id_code,diagnosis\na,0\nb,2\n"), write("d/test.csv", "id_code\nc\n")
    write("d/sample_submission.csv", "id_code,diagnosis\nc,0\n")
    assert rows(load_images("d")) == {"train_images/a.png": "0", "train_images/b.png": "2"}


def test_a_table_beside_class_folders_adds_patients_and_may_not_contradict_them():
    found = {"cat/a.png": "cat", "cat/b.png": "cat", "dog/c.png": "dog"}
    for file in found:
        write(f"d/{file}")
    write("d/info.csv", "file,patient\na.png,p\nb.png,p\nc.png,q\n")
    data = load_images("d")
    assert (rows(data), len(set(data.table["unit"]))) == (found, 2)
    write("d/info.csv", "file,label\na.png,cat\nc.png,dog\n")
    assert rows(load_images("d")) == found
    for second in ("out", "in"):  # as when each folder is a patient's, and not a class
        write("d/info.csv", f"file,label\na.png,in\nb.png,{second}\nc.png,in\n")
        with pytest.raises(InputError, match=r"info\.csv labels their images in another way"):
            load_images("d")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/images/1.png", "{}/masks/1.png"),
        ("{}/1.jpg", "{}/lung masks/1.png"),
        ("{}/scan (1).png", "{}/scan (1)_mask.png"),
        ("images/{}/1.jpg", "masks/{}/1.png"),
    ],
)
def test_masks_beside_images_are_their_masks(image, mask):
    classes = "COVID", "Normal"
    photos(*(f"d/{image.format(name)}" for name in classes))
    masks(*(f"d/{mask.format(name)}" for name in classes))
    data = load_images("d")
    assert rows(data) == {image.format(name): name for name in classes}
    assert data.table["mask:object"].tolist() == [mask.format(name) for name in classes]
    assert np.array_equal(data.masks([0], SPEC, "object")[0, 0], np.tri(32))


@pytest.mark.parametrize(
    ("draw", "file"), [(masks, "a/roi/1.png"), (masks, "a/masks/9.png"), (photos, "a/masks/1.png")]
)
def test_files_that_may_be_masks_stop_the_run(draw, file):
    photos("d/a/images/1.png", "d/b/images/1.png")
    draw(f"d/{file}")
    with pytest.raises(InputError, match=f"{file} and the files like it may be masks"):
        load_images("d")


def test_a_class_may_be_called_mask():
    photos("d/mask/1.png", "d/mask/ann_mask.png", "d/no_mask/1.png", "d/bare/1.png")
    assert list(rows(load_images("d")).values()) == ["bare", "mask", "mask", "no_mask"]


def test_a_scan_finds_one_class_in_two_spellings():
    photos("d/train/red/1.png", "d/train/red/2.png", "d/train/blue/3.png", "d/test/Red/4.png")
    scanned = cuecheck.scan("d", scans=["duplicates"], quiet=True)
    assert scanned.subject.classes == {"blue": 1, "red": 3}


@pytest.mark.parametrize(
    ("images", "labels", "shape"), [("{}_images", "{}_labels", ()), ("x_{}", "y_{}", (3,))]
)
def test_arrays_are_data_with_their_splits(images, labels, shape):
    arrays = {}
    for split, count in (("train", 6), ("val", 2), ("test", 4)):
        arrays[images.format(split)] = RANDOM.integers(
            256, size=(count, 32, 32, *shape), dtype="u1"
        )
        arrays[labels.format(split)] = np.arange(count, dtype=np.uint8)[:, None] % 2
    np.savez_compressed("m.npz", **arrays)
    splits = checked(find_splits("m.npz", None, None), helpers.quiet_run())
    assert (len(splits.train), len(splits.val), splits.warnings) == (6, 2, ())
    assert list(rows(splits.test).values()) == ["0", "1", "0", "1"]
    red = splits.test.load([3], SPEC).images[0, 0] * 255
    assert np.allclose(red, arrays[images.format("test")][3].reshape(32, 32, -1)[..., 0])
    scanned = cuecheck.scan("m.npz", scans=["duplicates"], quiet=True)
    assert scanned.subject.splits == {"train": 6, "val": 2, "test": 4}
    with pytest.raises(InputError, match="holds the splits 'test', 'train', 'val'"):
        cuecheck.audit(helpers.stripe_model(), "m.npz")


def test_arrays_of_several_labels_are_refused():
    np.savez("m.npz", images=np.zeros((2, 28, 28), np.uint8), labels=np.array([[1, 1], [0, 1]]))
    with pytest.raises(InputError, match="multi-label"):
        load_images("m.npz")


def test_training_on_the_test_sets_patients_alone_is_refused():
    photos(*(f"{n}.png" for n in range(4)))
    write("train.csv", "path,label,patient\n0.png,x,p\n1.png,y,q\n")
    write("test.csv", "path,label,patient\n2.png,x,p\n3.png,y,r\n")
    with pytest.raises(InputError, match="every training image of 'x' is also in the test set"):
        checked(
            Splits(load_images("train.csv"), None, load_images("test.csv")), helpers.quiet_run()
        )


def test_a_loader_imports_its_neighbour(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("code/grey_level.py", "LEVEL = 51\n"), write("d/x/a.raw", "a"), write("d/y/b.raw", "b")
    write(
        "code/read.py",
        "import numpy\ndef load(path):\n    import grey_level\n"
        "    return numpy.full((32, 32), grey_level.LEVEL, 'uint8')\n",
    )
    data = load_images("d", loader="code/read.py:load")
    assert data.load([0], SPEC).images.mean().item() == pytest.approx(0.2)


def test_a_python_call_gets_advice_that_works_in_python():
    photos("a.png", "b.png")
    write("all.csv", "path,label,split\na.png,plain,train\nb.png,plain,test\n")
    with pytest.raises(InputError) as audited:
        cuecheck.audit(helpers.stripe_model(), "all.csv")
    assert "Choose one with cuecheck.load_images(..., split=NAME)" in str(audited.value)
    assert "--" not in str(audited.value)
    assert "--split NAME" in helpers.command("audit", helpers.MODEL, "all.csv").stderr
    with pytest.raises(InputError, match=r"no object masks\. Give donors from cuecheck\.load_im"):
        transforms.RandomScene(load_images("all.csv", split="test"), 32)
    assert pickle.loads(pickle.dumps(cuecheck.audit)) is cuecheck.audit


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("Use --split all.", 'Use split="all".'),
        ("Leave --split out.", "Leave split= out."),
        ("Add --set a.b=3, or --overwrite too.", 'Add settings={"a.b": 3}, or overwrite=True too.'),
        ("Add --probe default --probe edges.", 'Add probes=["default", "edges"].'),
        ("Give one with --size.", "Give one with cuecheck.load_model(..., size=...)."),
        ("Add --value-range 0,4095.", 'Add cuecheck.load_images(..., value_range="0,4095").'),
        ("Run: cuecheck audit M D --split a", "Run: cuecheck audit M D --split a"),
        ("a--split.csv (docker run --shm-size=8g)", "a--split.csv (docker run --shm-size=8g)"),
    ],
)
def test_options_are_reworded_as_keywords(message, reworded):
    assert in_python(message, ["split", "settings", "overwrite", "probes"]) == reworded


def test_paths_from_above_the_root_are_found_in_linear_time_with_their_patients(monkeypatch):
    files = [f"valid/patient{n // 2:03}/study{n % 2}/view1.jpg" for n in range(40)]
    for file in files:
        write(f"CheXpert/{file}")
    write("CheXpert/valid.csv", "Path,label\n" + "".join(f"CheXpert/{f},x\n" for f in files))
    compared, compare = [], finding._in_other_split
    monkeypatch.setattr(finding, "_in_other_split", lambda *a: compared.append(a) or compare(*a))
    data = load_images("CheXpert/valid.csv")
    assert (list(rows(data)), len(set(data.table["unit"])), len(compared)) == (files, 20, 40)


def test_a_missing_file_is_never_taken_from_another_class():
    write("cat/2.png"), write("dog/1.png")
    data = load_images(write("t.csv", "path,label\n/old/cat/1.png,cat\n/old/cat/2.png,cat\n"))
    assert list(rows(data)) == ["/old/cat/1.png", "cat/2.png"]


def test_a_patients_folder_is_a_unit_unless_it_is_the_class():
    for file in ("ill/sub-01/a.png", "ill/sub-01/b.png", "well/sub-02/a.png", "ill/sub-03/a.png"):
        write(f"d/{file}")
    assert len(set(load_images("d").table["unit"])) == 3
    assert len(set(load_images("d/ill").table["unit"])) == 3


@pytest.mark.parametrize(
    ("heading", "train", "test"),
    [("data set", "train", "test"), ("Usage", "Training", "valid"), ("is_valid", "False", "True")],
)
def test_a_split_under_another_heading_keeps_training_images_out(heading, train, test):
    write("t.csv", f"class id,filepaths,labels,{heading}\n0,a,x,{train}\n1,b,y,{test}\n")
    with pytest.raises(InputError, match="holds the splits"):
        load_images("t.csv")
    assert rows(load_images("t.csv", split="test" if test == "test" else "val")) == {"b": "y"}


@pytest.mark.parametrize("heading", ["breed", "ClassId", "species", "category_id"])
def test_other_usual_headings_of_labels(heading):
    assert rows(load_images(write("t.csv", f"id,{heading},site\na,x,n\n"))) == {"a": "x"}


@pytest.mark.parametrize(
    "folders",
    [("training_set", "test_set"), ("seg_train", "seg_test", "seg_pred"), ("train", "test", "x")],
)
def test_splits_under_other_names_are_not_classes(folders):
    for folder in folders:
        write(f"d/{folder}/cat/{folder}.png"), write(f"d/{folder}/dog/1.png")
    with pytest.raises(InputError, match="holds the splits"):
        load_images("d")
    assert f"cat/{folders[1]}.png" in rows(load_images("d", split="test"))


def test_a_class_may_be_called_train():
    write("d/train/1.png"), write("d/blood test/1.png"), write("d/cat/1.png")
    data = load_images("d")
    assert load_like("d", data, "train").class_names == ("blood test", "cat", "train")


@pytest.mark.parametrize(("images", "labels"), [("data", "targets"), ("X", "labels")])
def test_arrays_under_other_names(images, labels):
    np.savez("m.npz", **{images: np.zeros((2, 28, 28), np.uint8), labels: [b"cat", b"dog"]})
    assert load_images("m.npz").class_names == ("cat", "dog")


def test_beside_class_folders_a_species_is_an_attribute():
    write("d/healthy/a.png"), write("d/healthy/b.png"), write("d/ill/c.png")
    write(
        "d/metadata.csv", "file_name,species\nhealthy/a.png,oak\nhealthy/b.png,ash\nill/c.png,ash"
    )
    data = load_images("d")
    assert (data.class_names, list(data.attribute_values)) == (("healthy", "ill"), ["species"])


@pytest.mark.parametrize(
    ("files", "table"),
    [
        ("train_images/10/1.png train_images/11/2.png", "patient_id,image_id,ill\n10,1,0\n11,2,1"),
        (
            "v/patient1/study1/1.png v/patient1/study2/2.png v/patient2/study1/3.png",
            "image,a,b\n1,1,1\n2,0,1",
        ),
        ("train/1.png train/2.png", "image,level\n1,0\n2,3"),
    ],
)
def test_folders_that_only_store_a_tables_images_are_no_classes(files, table):
    for file in files.split():
        write(f"d/{file}")
    write("d/train.csv", table)
    with pytest.raises(InputError, match=r"train\.csv.*label"):
        load_images("d")


@pytest.mark.parametrize("folders", [("train", "test1"), ("Meta", "Test", "Train")])
def test_splits_without_class_folders_are_not_classes(folders):
    for folder in folders:
        write(f"d/{folder}/1.png")
    with pytest.raises(InputError, match="holds the splits"):
        load_images("d")


def test_a_list_named_for_a_split_picks_it_out_of_class_folders():
    write("d/real/ant/a.jpg"), write("d/real/ant/b.jpg"), write("d/real/bee/c.jpg")
    write("d/real_test.txt", "real/ant/a.jpg 0\nreal/bee/c.jpg 1\n")
    write("d/real_train.txt", "real/ant/b.jpg 0\n")
    assert rows(load_images("d", split="test")) == {"real/ant/a.jpg": "0", "real/bee/c.jpg": "1"}


def test_images_without_a_patient_still_share_their_lesion():
    write("t.csv", "path,label,patient_id,lesion_id\na,x,,1\nb,x,,1\nc,y,1,2\nd,y,,\n")
    a, b, c, d = load_images("t.csv").table["unit"]
    assert a == b
    assert len({a, c, d}) == 3


@pytest.mark.parametrize("stores", [["images"], ["JPEGImages"], ["images_001", "images_002"]])
def test_a_folder_that_only_stores_images_is_no_class(stores):
    photos(*(f"d/val/{store}/val_{n}.JPEG" for store in stores for n in (0, 1)), "d/train/a/0.png")
    write(
        "d/val/val_annotations.txt", "val_0.JPEG\tn034\t0\t3\t4\t6\nval_1.JPEG\tn040\t5\t5\t7\t9\n"
    )
    for source, split in (("d/val", None), ("d", "val")):
        with pytest.raises(InputError, match=r"names no class.*val_annotations\.txt"):
            load_images(source, split=split)


def test_a_table_of_boxes_does_not_speak_for_a_folder_with_several_tables():
    photos("nih/images_001/images/01_000.png", "nih/images_002/images/02_000.png")
    write(
        "nih/BBox_List_2017.csv",
        "Image Index,Finding Label,Bbox [x,y,w,h],,,\n01_000.png,Mass,1,1,2,2\n",
    )
    labels = write(
        "nih/Data_Entry_2017.csv",
        "Image Index,Finding Labels,Patient ID\n01_000.png,Mass,1\n02_000.png,No Finding,2\n",
    )
    with pytest.raises(InputError, match=r"BBox_List_2017.*Data_Entry_2017.*Name the one"):
        load_images("nih")
    assert load_images(labels).class_names == ("Mass", "No Finding")
    write("nih/BBox_List_2017.csv", "Image Index,Bbox [x,y,w,h],,,\n01_000.png,22.5,54,86,79\n")
    assert load_images("nih").class_names == ("Mass", "No Finding")
