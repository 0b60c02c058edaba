"""The `cache` command."""

import json
import math
import sys
from typing import Annotated

import typer

from cuecheck.cli.shared import Json, working
from cuecheck.core.errors import InputError
from cuecheck.core.text import counted, harmless


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete Cuecheck's entries, and no other file.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the cache's folder, size and limit, or clear it."""
    with working():
        from cuecheck.engine import cache as cache_folder

        folder, limit = cache_folder.default_folder(), cache_folder.size_limit()
        held = cache_folder.entries(folder)
        size = sum(entry.size for entry in held)
        if clear:
            cache_folder.clear(folder)
            if left := {e.path for e in held} & {e.path for e in cache_folder.entries(folder)}:
                raise InputError(f"{min(left)} cannot be deleted. Check its folder's permissions.")
    if as_json:
        now = {"entries": 0, "bytes": 0} if clear else {"entries": len(held), "bytes": size}
        capped = None if math.isinf(limit) else limit
        print(json.dumps({"folder": str(folder), **now, "limit": capped}, indent=2))
        return
    amount = f"{cache_folder.readable_size(size)} in {counted(len(held), 'file')}"
    most = "none" if math.isinf(limit) else cache_folder.readable_size(int(limit))
    print(harmless(f"Folder   {folder} (CUECHECK_CACHE)", sys.stdout.encoding))
    print(f"Cleared  {amount}" if clear else f"Holds    {amount}")
    print(f"Limit    {most} (CUECHECK_CACHE_LIMIT)")
