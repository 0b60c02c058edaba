"""Names of a model's outputs, and matching a data set's classes to them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError, choices, listing
from cuecheck.models.class_lists import read_entries

MOST_CLASSES = 25_000
WNID = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class Vocabulary:
    """A name for each output, and the other names (wnid, synonyms) that it answers to."""

    names: tuple[str, ...]
    aliases: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True)
class Matching:
    outputs: tuple[int, ...]  # the model's output for each of the data's classes
    method: str
    vocabulary: Vocabulary | None


def imagenet_vocabulary(outputs: int = 1000, subset: str = "imagenet-1k") -> Vocabulary:
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    wnids = info.label_names()
    lemmas = [
        [lemma.strip() for lemma in info.label_name_to_description(wnid).split(",")]
        for wnid in wnids
    ]
    names = [words[0] for words in lemmas]
    aliases = [(w, ", ".join(words), *words) for w, words in zip(wnids, lemmas, strict=True)]
    if outputs == len(wnids) + 1:  # TensorFlow's ports keep output 0 for the background
        names, aliases = ["background", *names], [(), *aliases]
    return Vocabulary(tuple(names), tuple(aliases))


def read_class_list(path: Path) -> Vocabulary:
    return vocabulary_of(read_entries(path, MOST_CLASSES), str(path))


def vocabulary_of(names: Any, source: str) -> Vocabulary:
    """Read names in output order, {index: name} or {name: index}. An inner list holds aliases."""
    try:
        if isinstance(names, Mapping):
            names = _in_order(names)
        if isinstance(names, str | set | frozenset) or len(names) < 2:
            raise TypeError("it takes two names or more, in order")
        entries = [_spellings(entry) for entry in names]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{source} is not a class list ({error}). Give one name a line, "
            '["cat", "dog"], or outputs numbered from zero as in {"cat": 0, "dog": 1}.'
        ) from error
    check_class_count(len(entries), source)
    return Vocabulary(tuple(entry[-1] for entry in entries), tuple(entries))


def check_class_count(count: int, source: str) -> None:
    if count > MOST_CLASSES:
        raise InputError(
            f"{source} has {count:,} classes, and the limit is {MOST_CLASSES:,}. "
            "Keep fewer, or merge them into coarser ones."
        )


def _in_order(names: Mapping[Any, Any]) -> list[Any]:
    if all(WNID.fullmatch(str(key)) and isinstance(v, str) for key, v in names.items()):
        if list(names) != sorted(names):
            raise ValueError("its wnids are not sorted, so their order is in doubt")
        return [[wnid, name] for wnid, name in names.items()]
    named = all(as_number(key) is not None for key in names) and not all(
        isinstance(value, Integral) for value in names.values()
    )
    pairs = names.items() if named else ((index, name) for name, index in names.items())
    by_index = {as_number(index): name for index, name in pairs}
    for index in range(len(names)):
        if index not in by_index:
            raise ValueError(f"no name has the number {index}")
    return [by_index[index] for index in range(len(names))]


def _spellings(entry: Any) -> tuple[str, ...]:
    parts = entry if isinstance(entry, list) else [entry]
    if not parts or any(part is None or isinstance(part, Mapping | list) for part in parts):
        raise ValueError(f"{str(entry)[:40]} is not a name")
    if parts[-1] == "":
        raise ValueError("a name is empty")
    return tuple(map(str, parts))


def as_number(label: object) -> int | None:
    """The whole number that a label spells, if any. A table with empty cells writes 1 as 1.0."""
    found = re.fullmatch(r"([0-9]{1,9})(\.0+)?", str(label).strip())
    return int(found[1]) if found else None


def match_classes(
    labels: Sequence[str], vocabulary: Vocabulary | None, outputs: int, source: str
) -> Matching:
    """Find the output for each label: by name or wnid, else by index, else in sorted order."""
    wnids = all(WNID.fullmatch(label) for label in labels)
    if vocabulary is None and wnids and outputs in (1000, 1001):
        vocabulary = imagenet_vocabulary(outputs)
    indices = [index for label in labels if (index := as_number(label)) is not None]
    by_index = len(indices) == len(labels) and max(indices) < outputs

    if vocabulary is not None:
        found = _look_up(labels, vocabulary)
        numeric = all(name.isdigit() for name in vocabulary.names)  # a label is then no index
        if numeric:  # 01 and 1.0 are the class that is called 1
            plain = _look_up([str(as_number(label)) for label in labels], vocabulary)
            found = [hit or other for hit, other in zip(found, plain, strict=True)]
        if all(found) or not by_index or (any(found) and numeric):
            matched = _single_outputs(labels, found, vocabulary, source)
            return _checked(labels, matched, "wnid" if wnids else "name", vocabulary, source)
    if by_index:
        return _checked(labels, indices, "index", vocabulary, source)
    if len(labels) != outputs:
        raise InputError(
            f"{source} has {len(labels)} classes ({listing(labels)}), but the model has {outputs} "
            "unnamed outputs. List the model's classes in output order in a file, one a line, "
            "and pass it with --classes. If it is a backbone, cuecheck mitigate fits a head."
        )
    place = {label: index for index, label in enumerate(sorted(labels))}
    return Matching(tuple(place[label] for label in labels), "sorted name", None)


def normalised_name(name: str) -> str:
    name = unicodedata.normalize("NFKC", name)  # macOS stores an accent apart from its letter
    return " ".join(re.sub(r"[_\-]", " ", name).casefold().split())


def _look_up(labels: Sequence[str], vocabulary: Vocabulary) -> list[set[int]]:
    """The outputs that answer to each label, in the strictest spelling that any does."""
    spellings: list[Callable[[str], str]] = [str, normalised_name]
    found: list[set[int]] = [set() for _ in labels]
    for spell in spellings:
        for groups in ([(name,) for name in vocabulary.names], vocabulary.aliases):
            index: defaultdict[str, set[int]] = defaultdict(set)
            for output, names in enumerate(groups):
                for name in names:
                    index[spell(name)].add(output)
            found = [hit or index[spell(label)] for hit, label in zip(found, labels, strict=True)]
    return found


def _single_outputs(
    labels: Sequence[str], found: list[set[int]], vocabulary: Vocabulary, source: str
) -> list[int]:
    unknown = [label for label, hit in zip(labels, found, strict=True) if not hit]
    if unknown:
        raise InputError(
            f"{source} has labels that the model does not know: {listing(unknown)}. "
            f"{choices(unknown[0], vocabulary.names)} "
            "Rename them, or give the model's class names with --classes."
        )
    for label, hit in zip(labels, found, strict=True):
        if len(hit) > 1:
            raise InputError(
                f"{source}: the label '{label}' fits the outputs {listing(sorted(hit))}. "
                "Name the classes by wnid or index, or give distinct names with --classes."
            )
    return [min(hit) for hit in found]


def _checked(
    labels: Sequence[str],
    outputs: Sequence[int],
    method: str,
    vocabulary: Vocabulary | None,
    source: str,
) -> Matching:
    owner: dict[int, str] = {}
    for label, output in zip(labels, outputs, strict=True):
        if owner.setdefault(output, label) != label:
            raise InputError(
                f"{source}: '{owner[output]}' and '{label}' both mean the model's output "
                f"{output}. Spell each class one way."
            )
    return Matching(tuple(outputs), method, vocabulary)
