"""Values that are written differently but mean the same, and words that mean no value."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from cuecheck.core.files import printable
from cuecheck.data.tables import number

_MISSING = frozenset({"nan", "n/a", "#n/a", "<na>", "null", "nat", "\\n"})
_MISSING_NUMBER = frozenset({"na", "none", "-", "?"})  # elsewhere, NA may be North America
_MANY = 20  # values, above which two can well differ only in case
_STRAY = 0.1  # of the usual spelling's count


def folded(value: str) -> str:
    plain = unicodedata.normalize("NFKC", value).casefold()
    plain = re.sub(r"(?<=[^\W\d])_(?=[^\W\d])|(?<=\d)[.,]0+\Z|(?<=\w)\.\Z", " ", plain)
    return re.sub(" +", " ", plain).strip()


def missing_words(values: Sequence[str], of_names: bool = False) -> set[str]:
    """The values that stand for none. In a column of numbers or names, more words do."""
    found = set(values) - {""}
    words = {v for v in found if v.casefold() in _MISSING or v.casefold() in _MISSING_NUMBER}
    rest = found - words
    if of_names or (rest and all(number(value) is not None for value in rest)):
        return words
    return {word for word in words if word.casefold() in _MISSING}


def blanked(values: list[str], of_names: bool = False) -> list[str]:
    words = missing_words(values, of_names)
    return ["" if value in words else value for value in values] if words else values


def one_spelling(name: str, values: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """Each value in its commonest spelling, with a note of what changed.

    Letters such as `A` and `a`, and ImageNet's `Cardigan` and `cardigan`, stay apart if both are
    in real use.
    """
    counts, groups = Counter(values), defaultdict(list)
    for value in sorted(counts, key=lambda value: (-counts[value], len(value), value.swapcase())):
        groups[folded(value)].append(value)
    usual = {}
    for key, (first, *others) in groups.items():
        for other in others:
            in_use = counts[other] == counts[first] or counts[other] > max(
                _STRAY * counts[first], 1
            )
            by_case = other.casefold() == first.casefold()
            if not (by_case and in_use and (len(key) == 1 or len(groups) > _MANY)):
                usual[other] = first
    if not usual:
        return values, ()
    changes = [f"'{other}' is read as '{first}'" for other, first in usual.items()]
    more = f", and so on for {len(changes) - 3:,} more" if len(changes) > 3 else ""
    note = printable(f"In {name}, {', '.join(changes[:3])}{more}.")
    return [usual.get(value, value) for value in values], (note,)
