"""`Request`: the split and the column roles that the user asked for."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cuecheck.core.errors import InputError, choices
from cuecheck.data.tables import tidy

DOMAIN = "domain"
ROLES = ("path", "label", "split", "unit", "mask", "box", "attribute", DOMAIN)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Request:
    """What to read from a source. If `lenient`, options that do not apply to it are dropped."""

    split: str | None
    named: Mapping[str, str]  # role -> tidied heading
    attributes: tuple[str, ...]  # tidied headings, each with any bins
    lenient: bool = False
    domains: bool = False  # every row is wanted, whatever its split, and each needs a domain
    pooled: bool = False  # every row is wanted, with the names of its split and unit
    root: Path | None = None  # of a manifest's paths, if not its own folder
    any_file: bool = False  # a loader decodes, so no suffix tells what an image is

    @classmethod
    def of(cls, split: str | None, columns: Mapping[str, str], lenient: bool = False) -> Self:
        named = {tidy(role): tidy(heading) for role, heading in columns.items()}
        if "image" in named:  # a dataset's field is no path
            named["path"] = named.pop("image")
        for role in named.keys() - set(ROLES):
            raise InputError(f"--column has no role '{role}'. {choices(role, ROLES)}")
        attributes = tuple(_names(named.pop("attribute", "")))
        return cls(split, named, attributes, lenient)

    def heading(self, role: str) -> str:
        return self.named.get(role, role)

    def headings(self) -> set[str]:
        """Returns every heading that the request mentions."""
        words = {*self.named.values(), *self.attributes}
        return words | {part for word in words for part in _parts(word)}

    def within(self, headings: Collection[str]) -> Self:
        """Drops from a lenient request the columns that a table with `headings` lacks."""
        if not self.lenient:
            return self

        def applies(word: str) -> bool:
            return word in headings or all(part in headings for part in _parts(word))

        return dataclasses.replace(
            self,
            named={role: word for role, word in self.named.items() if applies(word)},
            attributes=tuple(filter(applies, self.attributes)),
        )


def split_role(name: str) -> str:
    """Returns `train`, `val` or `test` for any usual spelling, and another name in lower case."""
    return SPLIT_NAMES.get(tidy(name), tidy(name))


def find_split(split: str, known: Iterable[str]) -> str | None:
    """Returns the known name that `split` means, so that `val` finds `validation`."""
    names = list(known)
    for spell in (str, tidy, split_role):
        if len(found := [name for name in names if spell(name) == spell(split)]) == 1:
            return found[0]
    return None


def parse_mask_values(given: str | Sequence[int] | None) -> tuple[int, ...]:
    if given is None:
        return ()
    if isinstance(given, Iterable) and not isinstance(given, str):
        words = [str(value) for value in given]
    else:
        words = str(given).replace(",", " ").split()
    spans = [re.fullmatch("([0-9]{1,5})(?:-([0-9]{1,5}))?", word) for word in words]
    ranges = [range(int(s[1]), int(s[2] or s[1]) + 1) if s else range(0) for s in spans]
    if not ranges or not all(span and span[-1] < 2**16 for span in ranges):
        raise InputError(
            f"--mask-values cannot be {given!r}. List the mask's values that mark the object, "
            "as whole numbers from 0 to 65535, such as 1,3 or 128-255."
        )
    return tuple(sorted(set().union(*ranges)))


def _names(joined: str) -> list[str]:
    return [tidy(name) for name in joined.split(",") if name.strip()]


def _parts(word: str) -> list[str]:
    """The headings in `age:40:60`, or in the four that make a box."""
    return [tidy(name.partition(":")[0]) for name in _names(word)]


def split_of(table: Path) -> str | None:
    """Returns the split that a table's file is named for, if any."""
    words = re.findall("[a-z]+", table.name.casefold())
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
