"""The processes of one run. All follow the same steps, and meet to swap results and errors.

Every meeting is the same kind of message, so one that reports an error is heard wherever the others
are waiting. No process is left waiting for one that has failed.
"""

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
class Failure:
    error: Exception
    rank: int
    host: str


@dataclass(frozen=True)
class _Note:
    topic: object
    content: Any = None
    failure: Failure | None = None
    leaving: int | None = None  # the depth of the `agreeing` block that has ended


class ProcessGroup:
    """With no link it is one process, and every method just does the work."""

    def __init__(self, link: "Link | None" = None) -> None:
        self.link = link
        self.failure: Failure | None = None  # the last that all have heard of
        self._alone = False
        self._depth = 0

    @property
    def size(self) -> int:
        """How many share the work at hand."""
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
        """For work that the others are not doing, and so cannot share."""
        before, self._alone = self._alone, alone
        try:
            yield
        finally:
            self._alone = before

    def each(self, topic: object, work: Callable[[], Result]) -> list[Result]:
        """What `work`, done alone, gives in each process. If it raises in one, it does in all.

        `topic` must be the same in all, which proves that they are at the same step.
        """
        if self.size == 1:
            return [work()]
        try:
            with self.alone():
                note = _Note(topic, work())
        except Exception as error:
            note = _Note(topic, failure=self._failure_of(error))
        notes = self._swapped(note)
        if failure := self._first_failure(notes):
            raise failure.error
        if any(other.topic != topic for other in notes):
            raise _out_of_step()
        return [other.content for other in notes]

    def lead(self, topic: object, work: Callable[[], Result]) -> Result:
        """What `work` gives in the first process, which alone does it."""
        first = self.rank == 0
        found: Any = self.each(topic, lambda: work() if first else None)[0]
        return found  # type: ignore[no-any-return]

    def shared(self, topic: object, count: int, work: Callable[[int], Result]) -> Iterator[Result]:
        """`work(0)` to `work(count - 1)` in order, each done by one process. Some may get none."""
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
        """Results 0 to `count - 1`, as the processes of this machine find them between them."""
        if not self.link or self.size == 1:
            return list(work(range(count)))
        local, size = self.link.local_rank, self.link.local_size
        parts = self.each((topic, count), lambda: work(range(local, count, size)))
        first = self.rank - local
        return [parts[first + number % size][number // size] for number in range(count)]

    def summed(self, tensor: "Tensor") -> "Tensor":
        """On the device. It cannot report an error, so it must follow straight on a meeting."""
        return self.link.summed(tensor) if self.link and self.size > 1 else tensor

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
            notes = self._swapped(_Note(None, failure=failure, leaving=depth))
            failure = self._first_failure(notes)
            if all(note.leaving == depth for note in notes):
                break
            failure = failure or self._failure_of(_out_of_step())
            if any(note.leaving is not None and note.leaving < depth for note in notes):
                break  # another is waiting further out
        if failure:
            raise failure.error

    def _failure_of(self, error: Exception) -> Failure:
        if self.failure and self.failure.error is error:
            return self.failure
        return Failure(error, self.rank, platform.node())

    def _first_failure(self, notes: Sequence[_Note]) -> Failure | None:
        failure = next((note.failure for note in notes if note.failure), None)
        self.failure = failure or self.failure
        return failure

    def _swapped(self, note: _Note) -> list[_Note]:
        assert self.link
        sent = note
        if failure := note.failure:
            portable = Failure(_portable(failure.error), failure.rank, failure.host)
            sent = _Note(note.topic, failure=portable, leaving=note.leaving)
        messages = self.link.swapped(pickle.dumps(sent))
        return [
            note if rank == self.link.rank else pickle.loads(message)
            for rank, message in enumerate(messages)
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
