"""The equivalence margin, which lets a probe say `clear` on a test set of ordinary size."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from cuecheck.stats.rules import Rule

Margin = Annotated[
    float | None,
    Field(
        ge=0,
        lt=1,
        description="An effect that is not flagged is clear if it is surely below this. Default: "
        "the probe's own, or the tolerance if you change that.",
    ),
]


def rule_with_margin(
    probe: Any, usual: float, measures: Iterable[str], takes: Literal["all", "any"] = "all"
) -> Rule:
    """From the probe's `tolerance` and `margin`. `usual` goes with the default tolerance."""
    default = usual if probe.tolerance == type(probe).tolerance else None
    margin = default if probe.margin is None else probe.margin
    return Rule(above=dict.fromkeys(measures, probe.tolerance), takes=takes, clear_below=margin)
