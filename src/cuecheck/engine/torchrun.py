"""Where torchrun put this process. It imports no torch, so that a command can ask at once."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int  # on its machine
    local_size: int


def place() -> Place | None:
    """None unless torchrun started this process and others."""
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    if not {"TORCHELASTIC_RUN_ID", *names} <= os.environ.keys():
        return None
    found = Place(*(int(os.environ[name]) for name in names))
    return found if found.size > 1 else None
