import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest

from cuecheck import InputError
from cuecheck.core import files
from cuecheck.core.hashing import fingerprint
from cuecheck.engine import cache as cache_folder
from cuecheck.engine import resuming
from cuecheck.engine.cache import Cache

import helpers

FOLDER = Path("cache")
NOISE = {"values": np.random.default_rng(0).integers(256, size=10_000, dtype=np.uint8)}
KEYS = [fingerprint(number) for number in range(12)]


def path(key):
    return cache_folder.path_of(FOLDER, key)


def test_no_damaged_byte_gives_a_wrong_entry():
    cache, arrays = Cache(FOLDER, pytest.fail), {"a": np.arange(5), "b": np.array("text")}
    cache.put(KEYS[0], arrays)
    sound = path(KEYS[0]).read_bytes()
    for place in range(len(sound)):
        path(KEYS[0]).write_bytes(sound[:place] + bytes([sound[place] ^ 0x41]) + sound[place + 1 :])
        found = cache.get(KEYS[0])
        assert found is None or fingerprint(found) == fingerprint(arrays)
    cache.put(KEYS[1], NOISE)
    path(KEYS[1]).replace(path(KEYS[0]))
    assert cache.get(KEYS[0]) is None


def test_a_damaged_checkpoint_falls_back_on_the_one_before():
    cache = Cache(FOLDER, pytest.fail)
    checkpoint = resuming.Checkpoint(cache, "loop")
    for step in (1, 2, 3):
        checkpoint.save(step, NOISE)
    assert resuming.Checkpoint(cache, "loop").latest()["step"] == 3
    (newest,) = (file for file in FOLDER.rglob("*.npz") if files.read_arrays(file)["step"] == 3)
    newest.write_bytes(b"")
    assert resuming.Checkpoint(cache, "loop").latest()["step"] == 2


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setenv("CUECHECK_CACHE_LIMIT", "50 kB")
    cache = Cache(FOLDER, pytest.fail)
    for age, key in enumerate(KEYS):
        cache.put(key, NOISE)
        os.utime(path(key), (age, age))
        assert cache.get(KEYS[0]) is not None
        assert sum(file.stat().st_size for file in FOLDER.rglob("*.npz")) <= 50_000
    assert [key for key in KEYS if path(key).exists()] == [KEYS[0], *KEYS[-3:]]


def test_an_entry_beyond_the_limit_pushes_nothing_out(monkeypatch):
    monkeypatch.setenv("CUECHECK_CACHE_LIMIT", "5kb")
    cache = Cache(FOLDER, (warnings := []).append)
    cache.put(KEYS[0], {"small": np.arange(3)})
    cache.put(KEYS[1], NOISE)
    assert [file for file in FOLDER.rglob("*") if file.is_file()] == [path(KEYS[0])]
    assert "Raise CUECHECK_CACHE_LIMIT" in warnings[0]


@pytest.mark.parametrize(
    ("text", "size"),
    [("", 20e9), ("1.5 gb", 1.5e9), ("2GiB", 2**31), ("500M", 5e8), ("None", np.inf)],
)
def test_limits_are_read_as_people_write_them(text, size, monkeypatch):
    monkeypatch.setenv("CUECHECK_CACHE_LIMIT", text)
    assert cache_folder.size_limit() == size


@pytest.mark.parametrize("text", ["50", "-1GB", "lots", "1,5GB"])
def test_a_limit_that_is_no_size_is_refused(text, monkeypatch):
    monkeypatch.setenv("CUECHECK_CACHE_LIMIT", text)
    with pytest.raises(InputError, match="CUECHECK_CACHE_LIMIT"):
        helpers.quiet_run(cache=True)


def test_the_command_shows_and_clears_only_what_is_ours():
    assert "0 B in 0 files" in helpers.command("cache").stdout
    Cache(FOLDER, pytest.fail).put(KEYS[0], NOISE)
    shelf, size = path(KEYS[0]).parent, path(KEYS[0]).stat().st_size
    theirs = [FOLDER / "a.npz", FOLDER / "v1/notes", shelf / f"{KEYS[0]}.npz", shelf / ".a.partial"]
    for file in (*theirs, shelf / f".{KEYS[1]}.cuecheck.npz.0123abcd.cuecheck-partial"):
        file.write_text("text")
    shown = json.loads(helpers.command("cache", "--json").stdout)
    assert shown == {"folder": str(FOLDER.absolute()), "entries": 1, "bytes": size, "limit": 20e9}
    assert "Cleared  10." in helpers.command("cache", "--clear").stdout
    assert {file for file in FOLDER.rglob("*") if file.is_file()} == set(theirs)


def test_a_file_that_another_run_is_writing_is_not_swept():
    with files.atomic(Path("out/table.npz")) as file:
        file.write(b"whole")
        files.sweep(Path("out"))
    assert Path("out/table.npz").read_bytes() == b"whole"


def test_the_cache_is_written_again_once_there_is_room(monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = Cache(FOLDER, (warnings := []).append)
    with monkeypatch.context() as disk:
        disk.setattr(np, "savez_compressed", full)
        for key in KEYS[:2]:
            cache.put(key, NOISE)
    cache.put(KEYS[2], NOISE)
    assert [file for file in FOLDER.rglob("*") if file.is_file()] == [path(KEYS[2])]
    assert ["No space left" in warning for warning in warnings] == [True]
