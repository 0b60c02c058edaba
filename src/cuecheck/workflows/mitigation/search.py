"""The `domains.*` settings, and a random search over those of training and of remedies."""

import dataclasses
import math
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, choices
from cuecheck.core.hashing import derive_seed
from cuecheck.plugins import Plugin, spelled
from cuecheck.results.domains import Selection
from cuecheck.training.schedule import TRAIN, Schedule
from cuecheck.workflows.settings import build, flattened, plan_of

_DECAY = 1e-4  # the middle of DomainBed's range, for a schedule that has none to scale


@dataclass(frozen=True)
class DomainSettings:
    """For mitigate --leave-one-domain-out."""

    hold_out: Annotated[
        tuple[str, ...], Field(description="The domains to hold out in turn. Default: all.")
    ] = ()
    trials: Annotated[
        int,
        Field(ge=1, le=1000, description="Of a random search. The first has the given settings."),
    ] = 1
    select: Annotated[
        Selection,
        Field(description="What chooses among trials. The oracle sees the held-out domain."),
    ] = "training-domains"
    search: Annotated[
        dict[str, Any],
        Field(description="domains.search.OWNER.NAME is LOW..HIGH, log:LOW..HIGH or A,B,C."),
    ] = field(default_factory=dict)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = True
    whole: bool = False

    def at(self, share: float) -> float:
        """Returns the value that lies `share` of the way along, from 0 to 1."""
        # Each whole number gets the stretch up to the next, so the ends are as likely as the rest.
        low, high = self.low, self.high + self.whole
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return min(math.floor(value) if self.whole else value, self.high)

    def extremes(self) -> Sequence[Any]:
        return self.low, self.high

    def __str__(self) -> str:
        return f"{self.low:.3g} to {self.high:.3g}, {'log-uniform' if self.log else 'uniform'}"


@dataclass(frozen=True)
class Options:
    values: tuple[Any, ...]

    def at(self, share: float) -> Any:
        return self.values[int(share * len(self.values))]

    def extremes(self) -> Sequence[Any]:
        return self.values

    def __str__(self) -> str:
        return f"one of {', '.join(map(str, self.values))}"


# DomainBed's ranges as multiples of its defaults, 5e-5 and 32. Its weight decay spans four decades.
_FACTORS = {
    "learning_rate": Range(1e-5 / 5e-5, 10**-3.5 / 5e-5),
    "batch_size": Range(2**3 / 32, 2**5.5 / 32),
    "weight_decay": Range(0.01, 100),
}


@dataclass(frozen=True)
class Draw:
    """The settings that were drawn for one trial."""

    built: Mapping[str, Any]  # the train settings and each remedy, by name
    factors: Mapping[str, float]  # for the schedule, whose defaults follow the model

    def scaled(self, schedule: Schedule) -> Schedule:
        """Multiplies the schedule by the factors. Its steps stay, as in DomainBed."""
        values: dict[str, Any] = {
            n: (getattr(schedule, n) or _DECAY) * f for n, f in self.factors.items()
        }
        if "batch_size" in values:
            values["batch_size"] = max(round(values["batch_size"]), 2)
        return dataclasses.replace(schedule, **values)


class Search:
    """A random search. Making one checks its ranges. `given` has the user's settings, by owner."""

    def __init__(
        self,
        trials: int,
        ranges: Mapping[str, Any],
        owners: Mapping[str, Plugin],
        given: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self.trials, self._given = trials, given
        self._owners = {TRAIN.name: TRAIN, **owners}
        self._spaces: dict[str, dict[str, Range | Options]] = {name: {} for name in self._owners}
        for key, text in flattened(ranges).items():
            self._add(key, text)
        if ranges and trials == 1:
            raise InputError(
                "domains.search needs trials to draw for. Add --set domains.trials=20."
            )
        searched = _FACTORS if trials > 1 else {}
        self._factors = {
            n: span for n, span in searched.items() if n not in self._spaces[TRAIN.name]
        }

    def _add(self, key: str, text: Any) -> None:
        owner, _, name = key.partition(".")
        owner, name, whole = spelled(owner), name.replace("-", "_"), False
        if owner not in self._owners:
            raise InputError(
                f"domains.search.{key} is a setting neither of train nor of a remedy that is run. "
                f"{choices(owner, self._owners)}"
            )
        if (owner, name) == (TRAIN.name, "seeds"):
            raise InputError("train.seeds cannot be searched. Set it with --set train.seeds=N.")
        if hint := typing.get_type_hints(self._owners[owner].build).get(name):
            whole = int in (hint, *typing.get_args(hint))
        try:
            space = self._spaces[owner][name] = _space(text, whole)
            for value in space.extremes():
                self._built(owner, {name: value})
        except InputError as error:
            raise InputError(f"domains.search.{key} cannot be used. {error}") from error

    def _built(self, owner: str, drawn: Mapping[str, Any]) -> Any:
        given = dict(self._given.get(owner, {}))
        if owner == TRAIN.name and drawn.keys() & {"steps", "epochs"}:  # either replaces the other
            given |= {"steps": None, "epochs": None}
        return build(self._owners[owner], {**given, **drawn})

    def draw(self, seed: int, trial: int) -> Draw:
        """Draws one trial. Each setting has its own seed, so adding a remedy changes no trial."""

        def drawn(owner: str, spaces: Mapping[str, Range | Options]) -> dict[str, Any]:
            return {
                name: space.at(
                    np.random.default_rng(derive_seed(seed, trial, owner, name)).random()
                )
                for name, space in (spaces if trial else {}).items()
            }

        built = {owner: self._built(owner, drawn(owner, s)) for owner, s in self._spaces.items()}
        return Draw(built, drawn(TRAIN.name, self._factors))

    def values(self, remedy: str, draw: Draw, schedule: Schedule) -> dict[str, Any]:
        """What the searched settings came to, by their names for `--set`."""
        found: dict[str, Any] = {}
        for owner in (TRAIN.name, remedy):
            settings = plan_of(self._owners[owner], draw.built[owner]).settings
            names = [*self._spaces[owner]]
            if owner == TRAIN.name:
                settings, names = settings | dataclasses.asdict(schedule), [*self._factors, *names]
            found |= {f"{owner}.{name}": settings[name] for name in names}
        return found

    def described(self) -> dict[str, str]:
        scaled = {
            f"{TRAIN.name}.{n}": f"trial 0's times {span}" for n, span in self._factors.items()
        }
        return scaled | {
            f"{owner}.{name}": str(space)
            for owner, spaces in self._spaces.items()
            for name, space in spaces.items()
        }

    def identities(self) -> dict[str, dict[str, str]]:
        """Returns each owner's ranges, unrounded, to tell a repeated command from another."""
        return {o: {n: repr(s) for n, s in spaces.items()} for o, spaces in self._spaces.items()}


def _space(given: Any, whole: bool) -> Range | Options:
    mend = "Write LOW..HIGH, log:LOW..HIGH with LOW above 0, or a list such as 0.1,0.5."
    if isinstance(given, list | tuple):
        values = tuple(given)
    elif ".." not in (text := str(given).strip()) or "/" in text:  # a path may hold two dots
        values = tuple(part.strip() for part in text.split(",") if part.strip())
    else:
        log = text.startswith("log:")
        try:
            low, high = map(int if whole else float, text.removeprefix("log:").split(".."))
        except ValueError as error:
            kind = "whole numbers" if whole else "numbers"
            raise InputError(f"'{text}' is not a range of {kind}. {mend}") from error
        if not (math.isfinite(high - low) and low < high) or (log and low <= 0):
            raise InputError(f"'{text}' is not a rising range. {mend}")
        return Range(low, high, log, whole)
    if not values:
        raise InputError(f"It lists no values. {mend}")
    return Options(values)


DOMAINS = Plugin("domains", 1, DomainSettings)
