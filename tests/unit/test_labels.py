from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuecheck import InputError
from cuecheck.models.labels import Vocabulary, imagenet_vocabulary, match_classes, read_class_list


def outputs(labels, vocabulary, count):
    return match_classes(labels, vocabulary, count, "photos").outputs


def test_numbered_folders_are_indices_not_sorted_text():
    labels = sorted(map(str, range(12)))
    assert outputs(labels, None, 12) == tuple(map(int, labels))
    assert outputs(["10", "2"], imagenet_vocabulary(), 1000) == (10, 2)


def test_wnids_find_their_outputs():
    wnids = ["n01440764", "n02102040", "n03888257"]
    assert outputs(wnids, None, 1000) == (0, 217, 701)
    assert outputs(wnids, None, 1001) == (1, 218, 702)


def test_names_match_loosely_and_by_synonym():
    labels = ["Tinca tinca", "english_springer", "Golf-Ball"]
    assert outputs(labels, imagenet_vocabulary(), 1000) == (0, 217, 574)


def test_an_unnamed_model_takes_sorted_order():
    assert outputs(["a", "B", "10"], None, 3) == (2, 1, 0)
    assert outputs(["1", "2"], None, 2) == (0, 1)


@given(st.permutations(["ant", "Bee", "bee", "3", "1", "R&D"]), st.integers(1, 6))
def test_a_name_always_finds_its_own_output(names, present):
    labels = sorted(names[:present])
    assert [names[output] for output in outputs(labels, Vocabulary(tuple(names)), 6)] == labels


@pytest.mark.parametrize(
    ("labels", "vocabulary", "count", "message"),
    [
        (["crane"], imagenet_vocabulary(), 1000, "'crane' fits the outputs '134', '517'"),
        (["cat", "dgo"], Vocabulary(("cat", "dog")), 2, "does not know: 'dgo'"),
        (["0", "1"], Vocabulary(("1", "2")), 2, "does not know: '0'"),
        (["Cat", "cat"], Vocabulary(("cat", "dog")), 2, "both mean the model's output 0"),
        (["cat", "dog"], None, 10, "10 unnamed outputs.*--classes"),
    ],
)
def test_a_doubtful_match_is_refused(labels, vocabulary, count, message):
    with pytest.raises(InputError, match=f"photos.*{message}"):
        outputs(labels, vocabulary, count)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "\ufeffdog\r\n cat \r\n\r\n"),
        ("c.txt", "n00000001 dog\nn00000002 cat\n"),
        ("c.json", '["dog", "cat"]'),
        ("c.json", '{"cat": 1, "dog": 0}'),
        ("c.json", '{"1": "cat", "0": "dog"}'),
        ("c.json", '{"0": ["n00000001", "dog"], "1": ["n00000002", "cat"]}'),
    ],
)
def test_class_lists(name, text):
    Path(name).write_bytes(text.encode())
    assert read_class_list(Path(name)).names == ("dog", "cat")


def test_a_class_list_with_a_gap_is_refused():
    Path("c.json").write_text('{"dog": 0, "cat": 2}')
    with pytest.raises(InputError, match=r"c\.json is not a class list"):
        read_class_list(Path("c.json"))
