"""Commands in forks of the test process, which start in no time and can be killed."""

import atexit
import gc
import json
import multiprocessing
import os
import signal
import socket
import sys
import uuid
from pathlib import Path

import pytest
import torch

from cuecheck.cli import app

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
_VARYING = {"created", "seconds", "command"}


class Command:
    """`before` runs in the fork first, to plant a fault."""

    def __init__(self, *words, before=None, environment=None):
        self._log = Path(f"log-{uuid.uuid4().hex}")
        self._process = multiprocessing.get_context("fork").Process(
            target=self._run, args=([str(word) for word in words], before, environment or {})
        )
        self._process.start()

    def _run(self, words, before, environment):
        gc.freeze()
        os.setsid()
        os.environ.update(environment)
        torch.set_num_threads(1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for stream, name in ((1, "stdout"), (2, "stderr")):
            file = self._log.with_suffix(f".{name}").open("w", buffering=1)
            os.dup2(file.fileno(), stream)
            setattr(sys, name, file)
        atexit._clear()
        if before:
            before()
        try:
            app(words)
        finally:
            atexit._run_exitfuncs()  # which a fork would skip

    def wait(self):
        self._process.join(120)
        if self._process.exitcode is None:
            self._process.kill()
            pytest.fail("the command hung")
        self.status = self._process.exitcode
        self.stdout = self._log.with_suffix(".stdout").read_text()
        self.stderr = self._log.with_suffix(".stderr").read_text()
        return self


def nodes(*words, before=(None, None), more=((), ())):
    """Two machines with a cache each, given the environment that torchrun gives."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    started = [
        Command(
            *words,
            *more[rank],
            before=before[rank],
            environment={
                "TORCHELASTIC_RUN_ID": "test",
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "GLOO_SOCKET_IFNAME": "lo",
                "RANK": str(rank),
                "WORLD_SIZE": "2",
                "LOCAL_RANK": "0",
                "LOCAL_WORLD_SIZE": "1",
                "CUECHECK_CACHE": f"cache-{rank}",
            },
        )
        for rank in range(2)
    ]
    return [node.wait() for node in started]


def on_call(owner, name, number, act):
    """For `before`: `act()` just ahead of that call of the function."""

    def plant():
        original, calls = getattr(owner, name), []

        def counting(*given, **named):
            calls.append(1)
            if len(calls) == number:
                act()
            return original(*given, **named)

        setattr(owner, name, counting)

    return plant


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def numbers(text):
    """A record without its times."""
    return json.loads(text, object_hook=lambda d: {k: v for k, v in d.items() if k not in _VARYING})
