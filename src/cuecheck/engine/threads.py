"""How many threads a run takes, and keeping idle ones from spinning on cores that others need."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import joblib
import torch
from threadpoolctl import ThreadpoolController

_LOOK_SECONDS, _CALM_SECONDS = 0.25, 10.0
_CROWDED = 0.1  # seconds of waiting for a core, in each second
_PARALLEL_FROM = 2**17  # values, above which torch divides an operation among its threads


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    return int(joblib.cpu_count())


@contextmanager
def within_quota() -> Iterator[None]:
    """Give torch no more threads than there are usable cores. It counts the host's."""
    before = torch.get_num_threads()
    try:
        if (cores := usable_cores()) < before:
            torch.set_num_threads(cores)
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


@contextmanager
def without_spinning() -> Iterator[None]:
    """Make idle threads sleep while other work needs the cores. Their number stays the same.

    A thread that spins keeps its core from the one that it waits for. NumPy's BLAS threads spin
    too, and its matrices here are small, so it gets one.
    """
    pools, done = ThreadpoolController(), threading.Event()
    watcher = threading.Thread(target=_watch, args=(pools, done), daemon=True)
    if torch.get_num_threads() > 1:
        watcher.start()
    try:
        with pools.select(threading_layer="pthreads").limit(limits=1):
            yield
    finally:
        done.set()
        if watcher.is_alive():
            watcher.join()


def _watch(pools: ThreadpoolController, done: threading.Event) -> None:
    """Keep an idle team of threads beside torch's while the cores are crowded.

    GNU OpenMP reads OMP_WAIT_POLICY only as torch is imported, but it also stops spinning whenever
    it has more threads than there are cores.
    """

    def crowded(seconds: float) -> bool:
        before = _seconds_queued()
        return not done.wait(seconds) and _seconds_queued() - before > _CROWDED * seconds

    def start_team() -> None:
        torch.get_num_threads()  # or the first operation would set this thread's number anew
        with pools.select(prefix="libgomp").limit(limits=os.cpu_count()):
            torch.ones(_PARALLEL_FROM)

    while not done.is_set():
        if crowded(_LOOK_SECONDS):
            with ThreadPoolExecutor(1) as keeper:  # whose team ends with it
                keeper.submit(start_team)
                while crowded(_CALM_SECONDS):
                    pass


def _seconds_queued() -> float:
    """How long this process's threads have waited for a core. Only Linux tells."""
    nanoseconds = 0
    with suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # it has just ended
                nanoseconds += int((thread / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9
