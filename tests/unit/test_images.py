import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecheck import InputError, load_images
from cuecheck.core.table import Table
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
        ("file,y\na,b\n", "no column 'path'; it has 'file', 'y'.*--column path=NAME"),
        ("path,label\na,x\nb,y\n./a,y\n", "lists a on lines 2 and 4"),
        ("path,label\na,x\nb,\n", "line 3: the label is empty"),
        ("path,label\na,x,y\n", "line 2: 3 values under 2 headings"),
        ('path,label\na,"x\nb,y\nc,z\n', "quote that is never closed"),
        ("path,label,split\na,x,train\nb,x,test\n", "splits 'test', 'train'.*--split"),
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
