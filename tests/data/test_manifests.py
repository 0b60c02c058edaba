"""Manifests in every format, as people save them, and past their limits."""

import csv
import gzip
import io
import json
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from cuecheck import InputError, load_images
from cuecheck.data import tables as reading
from cuecheck.data.loading import load_like
from cuecheck.data.pooling import values_of

ROWS = [
    {"path": "birds/a.jpg", "label": "NA", "site": "Zürich", "unit": 17},
    {"path": "b.jpg", "label": "None", "site": None, "unit": 17},
    {"path": "c.jpg", "label": "NA", "site": "R&D, <5mm", "unit": None},
]
READ = [("birds/a.jpg", "NA", "Zürich"), ("b.jpg", "None", ""), ("c.jpg", "NA", "R&D, <5mm")]


def read(name, **options):
    data = load_images(name, **options)
    labels = [data.class_names[label] for label in data.table["label"]]
    return list(zip(data.table["path"], labels, values_of(data, "site"), strict=True))


def separated(rows, separator=",", **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=separator, **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def save(name, rows):
    if name.endswith(".parquet"):
        parquet.write_table(pa.Table.from_pylist(rows), name)
        return name
    if ".jsonl" in name:
        text = "".join(json.dumps(row) + "\n" for row in rows)
    else:
        text = separated(rows, "\t" if ".tsv" in name.lower() else ",")
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return name


FORMATS = ["m.csv", "M.TSV", "m.csv.gz", "m.jsonl", "m.jsonl.gz", "m.parquet"]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_table(name):
    assert read(save(name, ROWS)) == READ
    first, second, third = load_images(name).table["unit"]
    assert first == second != third


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("above", ["", "sep=;\r\n", "Lesions, spring;;;\r\n;;;\r\n"])
def test_what_excel_saves(encoding, above):
    Path("m.txt").write_bytes((above + separated(ROWS, ";") + ";;;\r\n").encode(encoding))
    assert read("m.txt") == READ


def test_what_pandas_and_cat_add_is_passed_over():
    header = "Unnamed: 0,path,label,unit\n"
    Path("m.csv").write_text(f'{header}0,a,="007",17.0\n{header}1,b,="008",17\n')
    data = load_images("m.csv")
    assert (data.class_names, data.attribute_values) == (("007", "008"), {})
    assert len(set(data.table["unit"])) == 1


@pytest.mark.parametrize("name", ["m.jsonl", "m.parquet"])
def test_typed_values_read_as_their_text(name):
    rows = [
        {"path": "a", "label": 1.0, "site": True, "box": [1, 2, 30, 40], "vector": [0.5] * 9},
        {"path": "b", "label": 0.0, "site": False, "box": None, "vector": [0.1] * 9},
    ]
    assert read(save(name, rows)) == [("a", "1", "True"), ("b", "0", "False")]
    data = load_images(name)
    assert (data.table["box"][0].tolist(), list(data.attribute_values)) == (
        [1, 2, 30, 40],
        ["site"],
    )


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("m.csv", ["cat", "dog", "cat|dog"]),
        ("m.csv", ["['cat']", "['cat', 'dog']"]),
        ("m.jsonl", [["cat"], ["cat", "dog"]]),
        ("m.jsonl", [[0, 1, 1, 0], [1, 0, 0, 0]]),
        ("m.parquet", [["cat"], ["cat", "dog"]]),
    ],
)
def test_several_labels_for_an_image_are_refused(name, labels):
    save(name, [{"path": f"{n}.png", "label": label} for n, label in enumerate(labels)])
    with pytest.raises(InputError, match=r"(?i)m\.\w+, (line|row) \d: .*multi-label"):
        load_images(name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", "path,label\ncafé,x\n".encode("cp1252"), "not UTF-8"),
        ("m.csv", b"path,label,unit\na,x,1.23457E+11\n", "line 2: the unit .* a spreadsheet"),
        ("m.csv", b"path,label\na,#N/A\n", "line 2: the label .* a spreadsheet"),
        ("m.csv", b'path,label,note\na.png,x,"3\nb.png,y,4"\n', "never closed"),
        ("m.csv", b"path,label,split\na,x,train\na,x,test\n", "lists a on lines 2 and 3"),
        ("m.csv", b"path,label\n" + b"a" * 2_000_001, "a line of over 1,000,000"),
        ("m.csv.gz", b"path,label\n", "not gzipped"),
        ("m.jsonl", b'{"path": "a", "label": "x"}\n{"path"\n', "line 2: not a JSON object"),
        ("m.jsonl", b'[{"path": "a", "label": "x"}]', "line 1: .*it is a list"),
        ("m.jsonl", b'{"f": "a", "label": "x"}', "no column 'path'; it has 'f', 'label'"),
        ("m.csv", b"a.png,x,1\npath,label,n\nb.png,y,2\n", "line 1: an image is listed above"),
        ("m.txt", b"a.png 1\nb.png 1 2\n", "line 2: not an image's path and one label"),
        ("m.csv", b"path,label\na,x\nb,x\nc,NaN\n", "line 4: the label is 'NaN'"),
        ("m.parquet", b"path,label\n", "cannot be read as Parquet"),
        ("m.xlsx", b"PK", "save a spreadsheet as CSV"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_fault(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_images(name, split="test" if b"split" in content else None)


def test_parquet_without_pyarrow_names_the_extra(monkeypatch):
    save("m.parquet", ROWS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"cuecheck\[parquet\]"):
        load_images("m.parquet")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("what", "most"), [("rows", 99), ("bytes", 5000), ("cells", 150)])
def test_a_manifest_past_a_limit_is_refused(name, what, most, monkeypatch):
    save(name, [{"path": f"{number}.png", "label": "x" * 99} for number in range(100)])
    monkeypatch.setattr(reading, "MOST_ROWS", 100)
    assert len(load_images(name)) == 100
    monkeypatch.setattr(reading, f"MOST_{what.upper()}", most)
    with pytest.raises(InputError, match=f"{name} holds more than the limit of {most:,} {what}"):
        load_images(name)


def test_empty_lines_and_a_title_count_towards_no_limit(monkeypatch):
    monkeypatch.setattr(reading, "MOST_ROWS", 100)
    Path("m.csv").write_text("Title\npath,label\n" + "".join(f"{n},x\n\n" for n in range(100)))
    assert len(load_images("m.csv")) == 100


def test_paths_start_at_the_root():
    Path("images").mkdir()
    Path("images/a.png").touch()
    Path("m.csv").write_text("path,label\n.\\a.png,x\n")
    Path("other.csv").write_text("path,label\nb.png,x\n")
    data = load_images("m.csv", root="images")
    assert (data.place("a.png"), data.notes) == ("images/a.png", ("Paths are taken from images.",))
    assert [load_like(name, data).root.name for name in ("m.csv", "other.csv")] == ["images", ""]
    with pytest.raises(InputError, match='root="gone" is not a folder'):
        load_images("m.csv", root="gone")


cells = st.text("ab1 ,;\t\"'<&é猫=-", min_size=1, max_size=6).map(lambda text: f"x{text}y")
tables = st.lists(st.tuples(cells, cells | st.just("")), max_size=6).map(
    lambda pairs: [(f"{n}.png", *pair) for n, pair in enumerate([("p", "n"), ("q", "s"), *pairs])]
)


@given(tables, st.sampled_from(FORMATS))
def test_any_table_reads_back_from_any_format(table, name):
    rows = [dict(zip(("path", "label", "site"), row, strict=True)) for row in table]
    assert read(save(name, rows)) == table


@given(
    tables,
    st.permutations(range(3)),
    st.sampled_from([str, str.upper, " {} ".format]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["", "\n\n", "Export of 3 May; by site, label\n"]),
)
def test_how_a_table_is_saved_changes_nothing(
    table, order, spell, separator, ending, quoting, encoding, title
):
    rows = [{spell(("path", "label", "site")[at]): row[at] for at in order} for row in table]
    text = separated(rows, separator, lineterminator=ending, quoting=quoting)
    Path("m.csv").write_bytes((title + text + separator * 2 + ending).encode(encoding))
    assert read("m.csv") == table


@given(
    st.sampled_from(["m.csv", "m.jsonl", "m.csv.gz"]),
    st.sampled_from([b"", b"path,label\n", b"path,label,box,split\n", b'{"path": "a", "label":']),
    st.binary(max_size=20) | st.text('a1,;"\n{}[] .', max_size=30).map(str.encode),
)
def test_any_bytes_are_a_table_or_one_message(name, start, rest):
    Path(name).write_bytes(start + rest)
    try:
        data = load_images(name)
    except InputError as error:
        assert str(error).startswith(name)  # noqa: PT017
    else:
        assert len(set(data.table["id"])) == len(data) > 0
        assert all(data.class_names)
