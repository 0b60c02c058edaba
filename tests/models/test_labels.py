import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets.folder import find_classes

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
    imagenette = "1440764 2102040 2979186 3000684 3028079 3394916 3417042 3425413 3445777 3888257"
    found = outputs([f"n0{number}" for number in imagenette.split()], None, 1000)
    assert found == (0, 217, 482, 491, 497, 566, 569, 571, 574, 701)


def test_both_cranes_are_kept_and_told_apart_by_wnid():
    imagenet = imagenet_vocabulary()
    assert imagenet.names[134] == imagenet.names[517] == "crane"
    assert outputs(["n02012849", "n03126707"], imagenet, 1000) == (134, 517)
    assert outputs(["tench", "background"], imagenet_vocabulary(1001), 1001) == (1, 0)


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


words = st.lists(st.text("abéñ", min_size=1, max_size=3), min_size=1, max_size=3).map(" ".join)
name_lists = st.lists(words, min_size=2, max_size=8, unique=True)


@given(name_lists, st.sampled_from([str.upper, str.title]), st.sampled_from("_- "), st.randoms())
def test_case_separators_and_accents_never_change_a_match(names, case, gap, random):
    wanted = random.sample(range(len(names)), random.randint(1, len(names)))
    labels = [unicodedata.normalize("NFD", case(names[n]).replace(" ", gap)) for n in wanted]
    assert outputs(labels, Vocabulary(tuple(names)), len(names)) == tuple(wanted)


@given(st.lists(st.integers(0, 999), min_size=1, unique=True), st.sampled_from(["d", "04d", ".1f"]))
def test_a_number_is_its_output_however_it_is_written(numbers, form):
    labels = [format(number, form) for number in numbers]
    assert outputs(labels, None, 1000) == tuple(numbers)
    backwards = Vocabulary(tuple(str(999 - output) for output in range(1000)))
    assert outputs(labels, backwards, 1000) == tuple(999 - number for number in numbers)


@given(name_lists)
def test_an_unnamed_model_is_matched_as_torchvision_would(names):
    for name in names:
        Path(folder := str(hash(tuple(names))), name).mkdir(parents=True, exist_ok=True)
    order = find_classes(folder)[1]
    assert outputs(names, None, len(names)) == tuple(order[name] for name in names)


@given(name_lists, words)
def test_a_label_that_fits_no_output_or_two_is_never_guessed(names, label):
    with pytest.raises(InputError, match=f"does not know: '{label}z'"):
        outputs([names[0], f"{label}z"], Vocabulary(tuple(names)), len(names))
    with pytest.raises(InputError, match="fits the outputs"):
        outputs(names, Vocabulary((*names, names[0])), len(names) + 1)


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
