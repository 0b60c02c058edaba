"""Messages and progress bars, always on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from cuecheck.core.python_terms import for_caller
from cuecheck.core.text import duration, harmless

_LOG_EVERY = 30.0  # seconds between lines where a bar cannot be drawn


class Progress:
    """Prints messages, and draws a bar or logs lines for the task at hand."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(stderr=True, quiet=quiet, soft_wrap=True)
        self._silenced = False
        self._advance: Callable[[float], None] | None = None

    def say(self, message: str, style: str = "") -> None:
        if style or not self._silenced:
            text = harmless(for_caller(message), self._console.encoding)
            self._console.print(Text(text, style=style))

    def warn(self, message: str) -> None:
        self.say(f"Warning: {message}", "yellow")

    def step(self, title: str) -> None:
        """Print a step of a long piece of work, even inside `within`."""
        self.say(f"  {title}...", "dim")

    def advance(self, amount: float) -> None:
        if self._advance:
            self._advance(amount)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the work inside from advancing the present task."""
        advance, self._advance = self._advance, None
        try:
            yield
        finally:
            self._advance = advance

    @contextmanager
    def within(self, title: str) -> Iterator[None]:
        """Print one line in place of all the tasks inside. Warnings still show."""
        self.say(f"{title}...")
        silenced, self._silenced = self._silenced, True
        try:
            yield
        finally:
            self._silenced = silenced

    @contextmanager
    def task(self, title: str, total: float) -> Iterator[None]:
        display = self._bar if self._console.is_terminal else self._lines
        with display(title, max(total, 1)) as self._advance:
            try:
                yield
            finally:
                self._advance = None

    @contextmanager
    def _bar(self, title: str, total: float) -> Iterator[Callable[[float], None]]:
        with bars.Progress(
            bars.TextColumn("{task.description:<28}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            refresh_per_second=2,
            redirect_stdout=False,
            transient=self._silenced,
        ) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)
            bar.update(task, completed=total)

    @contextmanager
    def _lines(self, title: str, total: float) -> Iterator[Callable[[float], None]]:
        self.say(f"{title}...")
        last, done, done_before = time.monotonic(), 0.0, 0.0

        def advance(amount: float) -> None:
            nonlocal last, done, done_before
            done += amount
            if (now := time.monotonic()) - last >= _LOG_EVERY and done_before < done < total:
                left = (total - done) * (now - last) / (done - done_before)
                self.say(f"{title}: {done / total:.0%}, about {duration(left)} left", "dim")
                last, done_before = now, done

        yield advance
