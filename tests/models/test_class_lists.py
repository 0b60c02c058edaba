import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecheck import InputError
from cuecheck.models.labels import match_classes, read_class_list

NAMES = ("sea lion", "cat", "R&D")


def read(text, name="c.txt", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return read_class_list(Path(name))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsea lion\r\n\r\n cat\xa0\r\nR&D\u200b\r\n\r\n",
        "sea lion\rcat\rR&D",
        "sea lion, cat, R&D\n",
        "sea lion;cat;R&D;",
        "sea lion\tcat\tR&D",
        '"sea lion",,\n,,\n"cat",,\n"R&D",,\n',
        "Class Name\nsea lion\ncat\nR&D",
        "My model, spring 2024\n\nclasses\nsea lion\ncat\nR&D",
        "# outputs of the model\nsea lion\ncat\nR&D",
        "names:\n  - sea lion\n  - cat\n  - 'R&D'",
        "path: data\nnames:\n  1: cat\n  0: sea lion\n  2: R&D",
        "nc: 3\nnames: ['sea lion', 'cat', 'R&D']",
        "cat: 1\nsea lion: 0\nR&D: 2",
        "cat 1\nsea lion 0\nR&D 2",
        "Classes:\nsea lion\ncat\nR&D",
        "0 sea lion\n1 cat\n2 R&D",
        "1. sea lion\n2. cat\n3. R&D",
        "1\tcat\n0\tsea lion\n2\tR&D",
        "```csv\n0,sea lion\n1,cat\n2,R&D\n```",
        "cat,1\nsea lion,0\nR&D,2",
        ",0\n0,sea lion\n1,cat\n2,R&D",
        "sep=;\nOutputs;;\n;;\n Label ;ID;Count\ncat;1.0;7\nR&D;2.0;9\nsea lion;0.0;8",
        ",label,name\n0,1,cat\n1,0,sea lion\n2,2,R&D",
        "name|description\nsea lion|Barks, swims\ncat|\nR&D|",
        "n00000001 sea lion\nn00000002\tcat\nn00000003,R&D",
        "['sea lion', 'cat', 'R&D']",
        "{0: 'sea lion',\n 2: 'R&D',\n 1: 'cat',}",
        '{"cat": "1", "sea lion": "0", "R&D": "2"}',
        '{"size": 3, "id2label": {"2": "R&D", "0": "sea lion", "1": "cat"}}',
        '{"Class Names": ["sea lion", "cat", "R&D"]}',
        '{"n00000001": "sea lion", "n00000002": "cat", "n00000003": "R&D"}',
        '[{"id": 2, "name": "cat"}, {"id": 1, "name": "sea lion"}, {"id": 3, "name": "R&D"}]',
    ],
)
def test_a_list_as_people_save_it(text):
    assert read(text).names == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("2 euros", "1 euro", "none"),
        ("1 star", "0 stars"),
        ("1 star", "2 star", "3 star"),
        ("grade 1", "grade 0"),
        ("label", "no label"),
        ("cat", "class", "dog"),
        ("cat", "name", "dog", "ant"),
        ("cat", "label, tag", "dog", "ant"),
        ("Note:", "cat", "dog"),
        ("logo", "label", "name", "price", "other"),
        ("#1", "#", "[unknown]"),
        ("[unknown]", "cat"),
        ("16:9", "4:3"),
        ("2", "0", "1"),
        ("tench, Tinca tinca", "crane", "crane", "jack-o'-lantern, lamp"),
    ],
)
def test_names_that_look_like_layout_are_kept(names):
    assert read("\n".join(names)).names == names


def test_a_class_answers_to_its_wnid_its_synonyms_and_its_whole_line():
    listed = read("n01443537 goldfish, Carassius auratus\nn01440764 tench, Tinca tinca\n")
    assert match_classes(["Tench", "n01443537"], listed, 2, "photos").outputs == (1, 0)
    assert match_classes(["1_cat", "dog"], read("0 dog\n1 cat"), 2, "photos").outputs == (1, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "two names or more"),
        ("cat\nclass\ndog\nant", "'class' below 'cat', so it could be a class or a heading"),
        ("cat\n1,dog\n2,ant", "has the row 'cat'"),
        ("n/a,cat\n1,dog\n2,ant", "has the row 'n/a', 'cat'"),
        ("dog cat", "two names or more"),
        ("index,name\n", "two names or more"),
        ("index,name\n0,dog\n1,", "a name is empty"),
        ("0,dog\n1,cat\n2,ant\nTotal,3", "has the row 'Total', '3'"),
        ("0,dog\n2,cat", "none has the number 1"),
        ("index,name\n0,dog\n0,cat", "none has the number 1"),
        ("index,name\n0,dog\n,cat\n1,ant", "has '' under 'index'"),
        ("id,index,name\n1,1,dog\n2,0,cat", "in two ways, by 'id', 'index'"),
        ('{"crane": 0, "crane": 1, "cat": 2}', "no name has the number 0"),
        ('{"n00000002": "cat", "n00000001": "dog"}', "wnids are not sorted"),
        ('["dog", null]', "None is not a name"),
        ('["dog", "cat"', "not valid JSON"),
        ("[\n" * 9999, "not valid JSON"),
        ('[{"title": "dog"}, {"title": "cat"}]', "has no 'name' among 'title'"),
        ("\n".join(f"c{n}" for n in range(25_001)), "25,001 classes, and the limit is 25,000"),
        ("\n".join(f"d{n}" for n in range(30_000)), "too large .* 25,000 classes"),
        (json.dumps(["e"] * 600_000), "too large"),
        (str(["f"] * 101_000), "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_a_doubtful_list_names_its_fault(text, message):
    with pytest.raises(InputError, match=rf"c\.txt.*{message}"):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_is_read(encoding):
    assert read("dog\r\ncafé\r\n猫\r\n", encoding=encoding).names == ("dog", "café", "猫")


def test_another_encoding_is_named():
    with pytest.raises(InputError, match=r"c\.txt is not UTF-8"):
        read("dog\ncafé\n", encoding="cp1252")


def test_the_longest_list_is_read_and_matched():
    names = [f"class {number}" for number in range(25_000)]
    listed = read("\n".join(names))
    assert match_classes(["CLASS_24999", "class 7"], listed, 25_000, "x").outputs == (24_999, 7)


words = st.text("abcé日 ,;'\"&-", min_size=1, max_size=6).map(lambda text: f"x{text}y")


@given(st.lists(words, min_size=2, max_size=6), st.sampled_from(",;\t|"), st.randoms())
def test_a_table_or_json_in_any_row_order_gives_the_names(names, separator, random):
    rows = random.sample(list(enumerate(names)), len(names))
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("index", "name"), *rows])
    assert read(table.getvalue(), "c.csv").names == tuple(names)
    assert read(json.dumps(dict(rows)), "c.json").names == tuple(names)


@given(st.text('01a,;:\t\n"[{}]# .-', max_size=30))
def test_any_text_is_a_list_or_one_message(text):
    try:
        names = read(text).names
    except InputError as error:
        assert str(error).startswith("c.txt")  # noqa: PT017
    else:
        assert len(names) >= 2
        assert all(names)
