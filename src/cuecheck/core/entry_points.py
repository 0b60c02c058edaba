"""The modules that other packages name as plug-ins."""

import hashlib
import importlib.util
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path


def installed() -> list[EntryPoint]:
    return sorted(entry_points(group="cuecheck.plugins"), key=lambda entry: entry.value)


def source_digest(entry: EntryPoint) -> str:
    """Of its package's version, and of the module that it names or all below that package."""
    digest = hashlib.sha256(f"{entry.value} {entry.dist and entry.dist.version}".encode())
    with suppress(Exception):  # whatever stops it being found is told when it is loaded
        spec = importlib.util.find_spec(entry.module)
        assert spec
        folders = spec.submodule_search_locations or ()
        files = sorted(file for folder in folders for file in Path(folder).rglob("*.py"))
        for file in files or [Path(str(spec.origin))]:
            digest.update(file.read_bytes())
    return digest.hexdigest()
