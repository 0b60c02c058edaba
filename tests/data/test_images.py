import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecheck import InputError, load_images
from cuecheck.core.table import Table
from cuecheck.data.loading import load_like, training_images
from cuecheck.data.splitting import balanced_sample, split_by_unit


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def rows(data):
    labels = [data.class_names[label] for label in data.table["label"]]
    return list(zip(data.table["path"], labels, strict=True))


def manifest(text, **options):
    Path("m.csv").write_bytes(text.encode())
    return load_images("m.csv", **options)


def test_litter_is_neither_class_nor_image():
    touch("d/cat/a.JPG", "d/cat/._a.jpg", "d/cat/notes.txt", "d/dog/x/b.png", "d/.DS_Store")
    touch("d/__MACOSX/cat/a.jpg", "d/.ipynb_checkpoints/a.png", "d/cat/.ipynb_checkpoints/a.png")
    assert rows(load_images("d")) == [("cat/a.JPG", "cat"), ("dog/x/b.png", "dog")]


def test_splits_are_not_taken_for_classes():
    touch("d/train/cat/a.png", "d/test/cat/b.png", "d/test/dog/c.png")
    with pytest.raises(InputError, match="splits 'test', 'train', not classes"):
        load_images("d")
    assert rows(load_images("d", split="test")) == [("cat/b.png", "cat"), ("dog/c.png", "dog")]


def test_a_wrapping_folder_is_entered():
    touch("d/images/cat/a.png", "d/images/dog/b.png", "d/labels.csv")
    assert load_images("d").class_names == ("cat", "dog")


def test_images_without_a_class_are_refused():
    touch("d/cat/a.png", "d/b.png")
    with pytest.raises(InputError, match=r"outside any class folder, such as b\.png"):
        load_images("d")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nbirds/a.jpg,NA\nb.jpg,None\n",
        "\ufeffpath;label\r\nbirds\\a.jpg;NA\r\nb.jpg;None\r\n;\r\n",
        "My export\n\n Path \t LABEL\n./birds/a.jpg\t NA \n\nb.jpg\tNone",
        '"label", "path",\n"NA", "birds/a.jpg",\nNone,b.jpg,\n',
    ],
)
def test_manifests_as_people_save_them(text):
    assert rows(manifest(text)) == [("birds/a.jpg", "NA"), ("b.jpg", "None")]


@given(
    st.lists(st.text("ab ,;\"'<é|", min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_any_label_survives_a_manifest(labels, separator):
    expected = [(f"{number}.png", label) for number, label in enumerate(labels)]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("path", "label"), *expected])
    assert rows(manifest(text.getvalue())) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f,y\na,b\n", """no column 'path'; it has 'f', 'y'.*columns={"path": NAME}"""),
        ("path,label\na,x\nb,y\n./a,y\n", "lists a on lines 2 and 4"),
        ("path,label\na,x\nb,\n", "line 3: the label is empty"),
        ("path,label\na,x,y\n", "line 2: 3 values under 2 headings"),
        ('path,label\na,"x\nb,y\nc,z\n', "quote that is never closed"),
        ("path,label,split\na,x,train\nb,x,test\n", "splits 'test', 'train'.*split="),
        ("path,label,Label\na,x,y\n", "two columns named 'label'"),
        ("path,label\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_a_bad_manifest_names_the_cause(text, message):
    with pytest.raises(InputError, match=f"m.csv.*{message}"):
        manifest(text)


def test_columns_splits_units_and_attributes():
    text = "f,y,split,who,site\na,1,test,p,north\nb,0,test,p,\nc,0,Test,,south\nd,0,train,q,south\n"
    data = manifest(text, split="test", columns={"path": "f", "label": "y", "unit": "who"})
    assert rows(data) == [("a", "1"), ("b", "0"), ("c", "0")]
    assert data.table["unit"][0] == data.table["unit"][1] != data.table["unit"][2]
    assert data.notes == ("Split 'test'. Rows left out: 1 in 'train'.",)
    assert data.attribute_values == {"site": ("north", "south")}
    assert data.table["attribute:site"].tolist() == [0, -1, 1]


tables = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=80).map(
    lambda pairs: Table(
        {"id": np.arange(len(pairs)), "label": [p[0] for p in pairs], "unit": [p[1] for p in pairs]}
    )
)


@given(tables, st.integers(0, 2**62))
def test_a_split_parts_the_units_whatever_the_row_order(table, seed):
    quotas = dict.fromkeys(range(4), 3)
    search, rest = split_by_unit(table, quotas, seed)
    assert sorted([*search, *rest]) == list(range(table.row_count))
    assert not set(table["unit"][search]) & set(table["unit"][rest])
    backwards = table.select(np.arange(table.row_count)[::-1])
    again, _ = split_by_unit(backwards, quotas, seed)
    assert backwards["id"][again].tolist() == table["id"][search].tolist()


def test_a_balanced_sample_takes_classes_in_turn():
    table = Table({"id": np.arange(103), "label": [0] * 90 + [1] * 10 + [2] * 3})
    chosen = balanced_sample(table, np.arange(103), 19, seed=1)
    assert np.bincount(table["label"][chosen]).tolist() == [8, 8, 3]
    assert len(set(chosen)) == 19


def values(data, name):
    known = data.attribute_values[name]
    return [known[code] if code >= 0 else "" for code in data.table[f"attribute:{name}"]]


def test_mask_columns_are_masks_and_not_attributes():
    data = manifest("path,label,Mask,mask_ruler,mask_ink\na,x,m\\a.png,,\nb,y,m/b.png,r.png,\n")
    assert data.mask_names == ("object", "ruler")
    assert data.table["mask:object"].tolist() == ["m/a.png", "m/b.png"]
    assert data.table["mask:ruler"].tolist() == ["", "r.png"]
    assert data.attribute_values == {}


def test_a_role_that_is_given_outranks_the_heading():
    text = "path,label,mask,mask_fg\na,x,worn,a.png\nb,y,none,b.png\n"
    data = manifest(text, columns={"mask": "mask_fg", "attribute": "mask"})
    assert data.mask_names == ("object",)
    assert data.table["mask:object"].tolist() == ["a.png", "b.png"]
    assert values(data, "mask") == ["worn", "none"]


@pytest.mark.parametrize(
    ("headings", "first", "second", "columns"),
    [
        ("x_min,y_min,x_max,y_max", "1,2,30,40.5", ",,,", None),
        ("xmin,xmax,ymin,ymax", "1,30,2,40.5", "", None),
        ("X Min,Y Min,X Max,Y Max", '1,2,3E1,"40,5"', "", None),
        ("box", "1 2  30 40.5", "", None),
        ("bbox", '"[1, 2, 30, 40.5]"', "", {"box": "bbox"}),
        ("l,t,r,b", "1,2,30,40.5", "", {"box": "l,t,r,b"}),
    ],
)
def test_boxes(headings, first, second, columns):
    data = manifest(f"path,label,{headings}\na,x,{first}\nb,y,{second}\n", columns=columns)
    np.testing.assert_array_equal(data.table["box"], [[1, 2, 30, 40.5], [np.nan] * 4])
    assert data.mask_names == ("object",)


def test_boxes_follow_the_split_and_are_no_attributes():
    data = manifest("path,label,split,box\na,x,val,0 0 5 5\nb,y,test,1 1 9 9\n", split="test")
    assert data.table["box"].tolist() == [[1, 1, 9, 9]]
    assert data.attribute_values == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("box\na,x,1 1 5 5\nb,y,1 2 3", "line 3: the box '1 2 3' is not four numbers"),
        ("box\na,x,1 2 inf 4", "line 2: .* not four numbers"),
        ("xmin,ymin,xmax,ymax\na,x,1,2,,4", "line 2: .* not four numbers"),
        ("box\na,x,50 10 20 30", "line 2: .* inverted"),
        ("box\na,x,0.1 0.2 0.9 1\nb,y,", "not pixels"),
        ("xmin,ymin,xmax\na,x,1,2,3", "without 'ymax'"),
        ("mask,mask_object\na,x,m,n", "both 'mask' and 'mask_object'"),
    ],
)
def test_a_bad_region_names_the_cause(text, message):
    with pytest.raises(InputError, match=f"m.csv.*{message}"):
        manifest(f"path,label,{text}\n")


@pytest.mark.parametrize("given", ["1,3", "3, 1", [1, 3], np.array([3, 1, 1])])
def test_mask_values(given):
    assert manifest("path,label,mask\na,x,m\n", mask_values=given).mask_values == (1, 3)


@pytest.mark.parametrize("given", ["", "3-1", "a", [1.5], [-1], [70000], [True], []])
def test_bad_mask_values(given):
    with pytest.raises(InputError, match="mask_values= cannot be"):
        manifest("path,label,mask\na,x,m\n", mask_values=given)


def ages(*more):
    cells = [*more, *range(70, 95)]
    return "path;label;Age\n" + "".join(f"{row};x;{age}\n" for row, age in enumerate(cells))


def test_a_continuous_attribute_is_put_in_bins():
    data = manifest(ages(39.9, 40, 59, 60, "n/a", "NaN"), columns={"attribute": "Age:40:60"})
    assert values(data, "age")[:7] == ["<40", "40-60", "40-60", ">=60", "", "", ">=60"]
    assert manifest(ages()).attribute_values == {}


@pytest.mark.parametrize(
    ("first", "asked", "message"),
    [
        ("NA", "age", "25 different numbers.*age:40:60"),
        (1, "age:60:40", "rising numbers"),
        (1, "age:old", "rising numbers"),
        ("1,234", "age:40", "line 2: age is '1,234'"),
        ("85+", "age:40", r"line 2: age is '85\+'"),
        (1, "aged:40", "Did you mean 'age'"),
    ],
)
def test_bad_bins(first, asked, message):
    with pytest.raises(InputError, match=message):
        manifest(ages(first), columns={"attribute": asked})


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("red Red red blue", "red red red blue"),
        ("sea_lion SEA_LION. sea_lion ox", "sea_lion sea_lion sea_lion ox"),
        ("1 1.0 -1 01", "1 1 -1 01"),
        ("M m M F", "M M M F"),
        ("A a A a", "A a A a"),
        ("NA EU None A+ A-", "NA EU None A+ A-"),
    ],
)
def test_a_stray_spelling_makes_no_class_or_group(written, read):
    cells = enumerate(written.split())
    data = manifest("path,label,site\n" + "".join(f"{n},{cell},{cell}\n" for n, cell in cells))
    assert [label for _, label in rows(data)] == values(data, "site") == read.split()
    assert len(data.notes) == 2 * (written != read)


def test_among_many_classes_two_may_differ_only_in_case():
    names = [*map("class {}".format, range(30)), "Cardigan", "cardigan"] * 3 + ["Class 7"]
    data = manifest("path,label\n" + "".join(f"{n},{name}\n" for n, name in enumerate(names)))
    assert set(data.class_names) == set(names[:-1])


def test_words_for_no_value_are_missing():
    data = manifest("path,label,site,grade,unit\na,x,n,1,NA\nb,x,N/A,NA,NA\nc,x,s,2,null\n")
    assert (values(data, "site"), values(data, "grade")) == (["n", "", "s"], ["1", "", "2"])
    assert len(set(data.table["unit"])) == 3


def test_another_source_takes_the_roles_that_apply():
    columns = {"path": "f", "label": "y", "unit": "who", "attribute": "age:40,site"}
    like = manifest("f,y,who,age,site\na,x,p,30,n\n", columns=columns, mask_values="1,3")
    Path("same.csv").write_text("f,y,label,age,split\nb,x,z,50,training\nc,x,z,20,validation\n")
    Path("plain.csv").write_text("path,label,split\nd,x,extra\n")
    touch("d/x/e.png", "d/y/f.png", "s/train/x/g.png", "s/valid/x/h.png")

    same = load_like(Path("same.csv"), like, "val")
    assert (rows(same), values(same, "age"), same.mask_values) == ([("c", "x")], ["<40"], (1, 3))
    assert rows(load_like(Path("plain.csv"), like, "train")) == [("d", "x")]
    assert len(load_like(Path("d"), like, "train")) == 2
    assert rows(load_like(Path("s"), like, "val")) == [("x/h.png", "x")]
    for source in ("same.csv", "s"):
        with pytest.raises(InputError, match="test"):
            load_like(Path(source), like, "test")


def test_training_images_of_the_same_source():
    text = "f,label,split\na,x,train\nb,x,test\n"
    found = training_images(manifest(text, split="test", columns={"path": "f"}))
    assert rows(found) == [("a", "x")]
    for split in ("train", "all"):
        assert training_images(manifest(text, split=split, columns={"path": "f"})) is None
    assert training_images(manifest("path,label,split\na,x,val\nb,x,test\n", split="val")) is None

    touch("d/train/cat/a.png", "d/test/cat/b.png")
    for data in (load_images("d", split="test"), load_images("d/test")):
        assert rows(training_images(data)) == [("cat/a.png", "cat")]
    assert training_images(load_images("d/train")) is None


def test_training_images_in_the_table_beside():
    for name in ("train", "test", "val", "latest"):
        Path(f"{name}.csv").write_text(f"path,label,split\n{name}.png,x,{name}\n")
    for data in (load_images("test.csv"), load_images("val.csv", split="val")):
        assert rows(training_images(data)) == [("train.png", "x")]
    assert training_images(load_images("train.csv")) is None
    assert training_images(load_images("latest.csv")) is None
    Path("train.csv").write_bytes(b"\xff\xfe")
    assert training_images(load_images("test.csv")) is None
