"""The `domains.*` settings."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from cuecheck.results.domains import Selection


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
