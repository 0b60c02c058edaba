"""The connection between a run's processes, through Lightning Fabric and torch.distributed."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.strategies.ddp import DDPStrategy
from torch import Tensor, distributed

from cuecheck.core.errors import brief
from cuecheck.engine.devices import hushed_fabric
from cuecheck.engine.processes import Place

_JOINING = timedelta(minutes=10)
_SILENCE = timedelta(hours=2)  # a process that dies is noticed at once; a cut cable only by this
_POLL = timedelta(seconds=0.2)  # between chances for Ctrl-C
_HEAD = 512  # bytes: most messages fit, and need one round
_LENGTH = 8


class LostProcess(BaseException):
    """Another process has gone. It is no `Exception`, so that no probe's handler catches it."""


class _ExternalLaunch(LightningEnvironment):
    """Tells Fabric that the processes exist. Its own launchers kill them all on any error."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self._place = place

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._place.rank


class Link:
    """The collective operations between a run's processes."""

    def __init__(self, place: Place, meeting_point: str) -> None:
        """Waits for the others. A process group that the caller made is used, and left standing."""
        self.rank, self.size = place.rank, place.size
        self.local_rank, self.local_size = place.local_rank, place.local_size
        self.lost = False
        self._ours = not distributed.is_initialized()
        with self._watching():
            if self._ours:
                gpus = torch.cuda.is_available() and distributed.is_nccl_available()
                distributed.init_process_group(
                    "cpu:gloo,cuda:nccl" if gpus else "gloo",
                    meeting_point,
                    _JOINING,
                    world_size=place.size,
                    rank=place.rank,
                )
            self._messages: Any = distributed.new_group(backend="gloo", timeout=_SILENCE)
        self._fabric = _launched(place)

    def all_gather(self, message: bytes) -> list[bytes]:
        """Send `message` to all processes, and return each one's, by rank."""
        framed = len(message).to_bytes(_LENGTH) + message[: _HEAD - _LENGTH]
        with self._watching(), torch.inference_mode(False):
            heads = torch.empty(self.size, _HEAD, dtype=torch.uint8)
            own = _tensor(framed.ljust(_HEAD))
            _wait(distributed.all_gather(list(heads), own, self._messages, async_op=True))
            messages = []
            for rank, head in enumerate(heads.numpy()):
                length = int.from_bytes(head[:_LENGTH].tobytes())
                body = head[_LENGTH:][:length]
                if length > len(body):
                    sending = rank == self.rank
                    whole = _tensor(message) if sending else torch.empty(length, dtype=torch.uint8)
                    distributed.broadcast(whole, rank, self._messages)
                    body = whole.numpy()
                messages.append(body.tobytes())
        return messages

    def all_reduce(self, tensor: Tensor) -> Tensor:
        with self._watching():
            return self._fabric.strategy.all_reduce(tensor, reduce_op="sum")

    def close(self) -> None:
        self.lost = True
        with suppress(RuntimeError, ValueError):  # the caller has already ended its own group
            distributed.destroy_process_group(None if self._ours else self._messages)
        self._messages = None

    @contextmanager
    def _watching(self) -> Iterator[None]:
        if self.lost:
            raise LostProcess("the connection is closed")
        self.lost = True  # unless it finishes: after Ctrl-C, too, the messages are out of order
        try:
            yield
        except BaseException as error:
            # Its frames would keep the group and its threads alive after `close`.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, RuntimeError):
                raise LostProcess(brief(error)) from error
            raise
        self.lost = False


def _launched(place: Place) -> Fabric:
    threads, stated = torch.get_num_threads(), "OMP_NUM_THREADS" in os.environ
    strategy = DDPStrategy(cluster_environment=_ExternalLaunch(place))
    with hushed_fabric():
        fabric = Fabric(accelerator="cpu", devices=1, num_nodes=place.size, strategy=strategy)
        fabric.launch()
    if not stated:  # Fabric has chosen for us
        os.environ.pop("OMP_NUM_THREADS", None)
        torch.set_num_threads(threads)
    return fabric


def _tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def _wait(work: Any) -> None:
    while not work.is_completed():
        with suppress(RuntimeError):  # not yet; a true error is raised below
            work.wait(_POLL)
    work.wait()
