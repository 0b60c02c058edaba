"""The processes of one run. All follow the same steps, and meet to swap results and errors.

Every meeting is the same kind of message, so one that reports an error is heard wherever the others
are waiting. No process is left waiting for one that has failed. This module imports no torch, so
that a command can ask at once whether torchrun started it.
"""

import os
import pickle
import platform
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from cuecheck.core.errors import InputError, brief

if TYPE_CHECKING:
    from torch import Tensor

    from cuecheck.engine.link import Link

Result = TypeVar("Result")


@dataclass(frozen=True)
class Place:
    """Where a process stands among those of its run."""

    rank: int
    size: int
    local_rank: int  # on its machine
    local_size: int


def torchrun_place() -> Place | None:
    """Where torchrun put this process. None unless torchrun started it and others."""
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    if not {"TORCHELASTIC_RUN_ID", *names} <= os.environ.keys():
        return None
    found = Place(*(int(os.environ[name]) for name in names))
    return found if found.size > 1 else None


@dataclass(frozen=True)
class Failure:
    error: Exception
    rank: int
    host: str


@dataclass(frozen=True)
class _Message:
    topic: object
    content: Any = None
    failure: Failure | None = None
    leaving: int | None = None  # the depth of the `agreeing` block that has ended


class ProcessGroup:
    """The processes that share a run. With no link there is one, and it just does the work."""

    def __init__(self, link: "Link | None" = None) -> None:
        self.link = link
        self.failure: Failure | None = None  # the last that all have heard of
        self._alone = False
        self._depth = 0

    @property
    def size(self) -> int:
        """The number of processes that share the work at hand."""
        return self.link.size if self.link and not self._alone else 1

    @property
    def rank(self) -> int:
        return self.link.rank if self.link and not self._alone else 0

    @property
    def leads(self) -> bool:
        """Whether this is the process that prints and writes results."""
        return self.link is None or self.link.rank == 0

    @contextmanager
    def alone(self, alone: bool = True) -> Iterator[None]:
        """Act as a single process inside, for work that the others are not doing."""
        before, self._alone = self._alone, alone
        try:
            yield
        finally:
            self._alone = before

    def each(self, topic: object, work: Callable[[], Result]) -> list[Result]:
        """Do `work` in every process, and gather the results. If one raises, all do.

        `topic` must be the same in all, which proves that they are at the same step.
        """
        if self.size == 1:
            return [work()]
        try:
            with self.alone():
                message = _Message(topic, work())
        except Exception as error:
            message = _Message(topic, failure=self._failure_of(error))
        messages = self._exchange(message)
        if failure := self._first_failure(messages):
            raise failure.error
        if any(other.topic != topic for other in messages):
            raise _out_of_step()
        return [other.content for other in messages]

    def lead(self, topic: object, work: Callable[[], Result]) -> Result:
        """Do `work` in the first process alone, and give its result to all."""
        first = self.rank == 0
        found: Any = self.each(topic, lambda: work() if first else None)[0]
        return found  # type: ignore[no-any-return]

    def shared(self, topic: object, count: int, work: Callable[[int], Result]) -> Iterator[Result]:
        """Yield `work(0)` to `work(count - 1)` in order, each done by one process."""
        size, rank = self.size, self.rank
        for first in range(0, count, size):
            own = first + rank
            found: list[Any] = self.each(
                (topic, first),
                lambda: work(own) if own < count else None,  # noqa: B023
            )
            yield from found[: count - first]

    def on_each_machine(
        self, topic: object, count: int, work: Callable[[range], Sequence[Result]]
    ) -> list[Result]:
        """Have every machine find results 0 to `count - 1`, divided among its processes."""
        if not self.link or self.size == 1:
            return list(work(range(count)))
        local, size = self.link.local_rank, self.link.local_size
        parts = self.each((topic, count), lambda: work(range(local, count, size)))
        first = self.rank - local
        return [parts[first + number % size][number // size] for number in range(count)]

    def all_reduce(self, tensor: "Tensor") -> "Tensor":
        """Sum over processes. It cannot report an error, so call it straight after `each`."""
        return self.link.all_reduce(tensor) if self.link and self.size > 1 else tensor

    @contextmanager
    def agreeing(self) -> Iterator[None]:
        """All leave the block together, and if one raises inside it, all raise that error."""
        if self.size == 1:
            yield
            return
        failure, depth = None, self._depth
        self._depth += 1
        try:
            yield
        except Exception as error:
            failure = self._failure_of(error)
        finally:
            self._depth = depth
        while True:
            messages = self._exchange(_Message(None, failure=failure, leaving=depth))
            failure = self._first_failure(messages)
            if all(message.leaving == depth for message in messages):
                break
            failure = failure or self._failure_of(_out_of_step())
            if any(message.leaving is not None and message.leaving < depth for message in messages):
                break  # another is waiting further out
        if failure:
            raise failure.error

    def _failure_of(self, error: Exception) -> Failure:
        if self.failure and self.failure.error is error:
            return self.failure
        return Failure(error, self.rank, platform.node())

    def _first_failure(self, messages: Sequence[_Message]) -> Failure | None:
        failure = next((message.failure for message in messages if message.failure), None)
        self.failure = failure or self.failure
        return failure

    def _exchange(self, message: _Message) -> list[_Message]:
        assert self.link
        sent = message
        if failure := message.failure:
            portable = Failure(_portable(failure.error), failure.rank, failure.host)
            sent = _Message(message.topic, failure=portable, leaving=message.leaving)
        gathered = self.link.all_gather(pickle.dumps(sent))
        return [
            message if rank == self.link.rank else pickle.loads(pickled)
            for rank, pickled in enumerate(gathered)
        ]


def _portable(error: Exception) -> Exception:
    """A copy that survives pickling, with its traceback as a note."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(brief(error))
    copy.add_note("".join(traceback.format_tb(error.__traceback__)))
    return copy


def _out_of_step() -> InputError:
    return InputError(
        "The processes are not doing the same work. Give every machine the same command, model, "
        "images and package versions, and load the model's weights from a file."
    )
