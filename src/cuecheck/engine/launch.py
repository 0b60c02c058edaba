"""Starting a run in several processes, or joining those that torchrun started."""

import atexit
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch

from cuecheck.core.errors import InputError, ProcessError, brief
from cuecheck.core.text import counted
from cuecheck.engine import devices
from cuecheck.engine.link import Link, LostProcess
from cuecheck.engine.processes import Place, ProcessGroup, torchrun_place
from cuecheck.engine.run import Run
from cuecheck.engine.threads import within_quota, without_spinning

Result = TypeVar("Result")

_RESUME = "Repeat the command to resume."
_CAUSES = {
    "SIGKILL": "If memory ran out, lower --processes or --batch-size. ",
    "SIGBUS": "A bus error usually means that shared memory ran out: give the container more "
    "(docker run --shm-size=8g), or use --processes 1, which needs none. ",
}


def launch(
    work: Callable[[Run], Result], processes: int = 1, *, keep_pixels: bool = False, **options: Any
) -> Result:
    """Call `work(Run(**options))` in each process, of which the caller's is the first.

    Unless they are forked, `work` is pickled. Under torchrun, they are the ones that it started.
    The cache is given no picture unless `keep_pixels`, so that `--no-images` holds by default.
    """
    options["keep_pixels"] = keep_pixels
    if isinstance(processes, bool) or not isinstance(processes, int) or processes < 1:
        raise InputError(f"--processes must be a whole number from 1, not {processes}.")
    with within_quota():
        if processes > 1:
            return _in_processes(functools.partial(_job, work, options), processes, options)
        with without_spinning():
            return work(Run(**options))


def _in_processes(
    job: Callable[[ProcessGroup], Result], processes: int, options: dict[str, Any]
) -> Result:
    if (place := torchrun_place()) is None:
        devices.pick_device(str(options.get("device", "auto")), processes - 1, processes)
        return _with_workers(job, processes)
    if processes not in (place.size, place.local_size):
        raise InputError(
            f"--processes is {processes}, but torchrun started {place.size}. Leave it out."
        )
    with under_torchrun() as world:
        return job(world)


@contextmanager
def under_torchrun() -> Iterator[ProcessGroup]:
    """Join torchrun's processes. If one of them raises inside, all raise the same error."""
    try:
        with _reported(world := _joined()):
            yield world
    except LostProcess as lost:
        raise ProcessError(
            f"Another process was lost or never joined ({lost}). {_RESUME}"
        ) from None


@functools.cache
def _joined() -> ProcessGroup:
    place = torchrun_place()
    assert place
    link = Link(place, "env://")
    atexit.register(link.close)
    return ProcessGroup(link)


def leave_together(world: ProcessGroup) -> None:
    """Wait for all processes, since torchrun kills the rest when one exits with an error."""
    sys.stdout.flush()
    with suppress(Exception, LostProcess, KeyboardInterrupt):
        world.each("leaving", lambda: None)


def _job(work: Callable[[Run], Result], options: dict[str, Any], world: ProcessGroup) -> Result:
    run = Run(world=world, **options)
    with without_spinning():
        result = work(run)
    counts = world.each("finished", lambda: (run.costs.own_images, run.costs.trained_images))
    for rank, (scored, trained) in enumerate(counts):
        more = f", and trained on {trained:,}" if trained else ""
        run.progress.say(f"Process {rank} scored {counted(scored, 'image')}{more}.")
    return result


@contextmanager
def _reported(world: ProcessGroup) -> Iterator[None]:
    """Name the process in which an error was raised, unless it is the one that prints."""
    try:
        with world.agreeing():
            yield
    except ProcessError:
        raise
    except Exception as error:
        assert world.failure
        who = f"Process {world.failure.rank}, on {world.failure.host}"
        if not isinstance(error, InputError):
            raise ProcessError(f"{who}, crashed ({brief(error)}). {_RESUME}") from error
        if world.failure.rank:
            raise InputError(f"{who}: {error}") from error
        raise


def _with_workers(job: Callable[[ProcessGroup], Result], size: int) -> Result:
    """Start `size - 1` more processes on this machine, and run `job` in them and in this one."""
    if torch.distributed.is_initialized():
        raise InputError(
            "This program has a process group of its own, so Cuecheck cannot start one. Leave "
            "`processes` at 1, or start the program with torchrun."
        )
    before = torch.get_num_threads()
    threads = max(before // size, 1)
    workers: list[BaseProcess] = []
    with ExitStack() as undo:
        meeting_point = (Path(undo.enter_context(tempfile.TemporaryDirectory())) / "ranks").as_uri()
        undo.enter_context(_on_loopback())
        undo.callback(torch.set_num_threads, before)
        torch.set_num_threads(threads)
        closing = undo.enter_context(ExitStack())  # after the workers end, so that it cannot wait
        undo.callback(_end, workers)
        try:
            # A fork of a thread that has used OpenMP hangs when it next does.
            with ThreadPoolExecutor(1) as fresh:
                pipes = fresh.submit(_start, job, size, threads, meeting_point, workers).result()
            for pipe in pipes:
                with pipe:
                    if problem := _startup_problem(pipe):
                        raise InputError(problem)
            link = Link(Place(0, size, 0, size), meeting_point)
            closing.callback(link.close)
            with _reported(world := ProcessGroup(link)):
                return job(world)
        except LostProcess as lost:
            raise ProcessError(_loss_message(workers, lost)) from None


def _can_fork() -> bool:
    return sys.platform == "linux" and not torch.cuda.is_available()


def _start(
    job: Callable[[ProcessGroup], object],
    size: int,
    threads: int,
    meeting_point: str,
    workers: list[BaseProcess],
) -> list[Connection]:
    """Start the workers, and return the pipes on which each says that it is ready to join."""
    context: Any = multiprocessing.get_context("fork" if _can_fork() else "spawn")
    try:
        # By hand, since multiprocessing would put tensors in shared memory, which Docker limits.
        given = job if _can_fork() else pickle.dumps(job)
    except Exception as error:
        raise InputError(_unsendable(error)) from error
    if sys.platform != "win32":  # they inherit it, so that Ctrl-C cannot catch one as it starts
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    pipes = []
    for rank in range(1, size):
        ours, theirs = context.Pipe(duplex=False)
        arguments = given, Place(rank, size, rank, size), threads, meeting_point, theirs
        worker = context.Process(target=_worker_main, args=arguments, daemon=True)
        with theirs, _collector_paused():
            worker.start()
        workers.append(worker)
        pipes.append(ours)
    return pipes


@contextmanager
def _collector_paused() -> Iterator[None]:
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def _worker_main(
    job: Any, place: Place, threads: int, meeting_point: str, ready: Connection
) -> None:
    gc.freeze()  # inherited garbage may own threads, which a fork lacks
    gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process hears it too, and ends us
    threading.Thread(target=_follow_parent, daemon=True).start()
    with Path(os.devnull).open("w") as nowhere:
        sys.stdout = sys.stderr = nowhere
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
        torch.set_num_threads(threads)
        try:
            job = pickle.loads(job) if isinstance(job, bytes) else job
        except Exception as error:
            ready.send(_unsendable(error))
            return
        ready.send("")
        with suppress(LostProcess):
            world = ProcessGroup(Link(place, meeting_point))
            with suppress(Exception), world.agreeing():  # the first process reports it
                job(world)
            _follow_parent()  # which may not have read our last message yet
    os._exit(0)


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)


def _startup_problem(pipe: Connection) -> str:
    try:
        return str(pipe.recv())
    except EOFError:
        raise LostProcess("it ended as it started") from None


def _end(workers: Sequence[BaseProcess]) -> None:
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join()


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Keep the processes of one machine from listening on its network."""
    name = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    unset = [key for key in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if key not in os.environ]
    os.environ.update({key: name for key in unset if name})
    try:
        yield
    finally:
        for key in unset:
            os.environ.pop(key, None)


def _unsendable(error: Exception) -> str:
    return (
        f"The model or the data cannot be sent to another process ({brief(error)}). Define their "
        "classes in a module that can be imported, or name them by their paths."
    )


def _loss_message(workers: Sequence[BaseProcess], lost: LostProcess) -> str:
    """Say which worker was lost and how, and what to do."""
    for rank, worker in enumerate(workers, 1):
        worker.join(2 / len(workers))
        if (status := worker.exitcode or 0) < 0:
            name = {each.value: each.name for each in signal.Signals}.get(-status, "a signal")
            return f"Process {rank} was ended by {name}. {_CAUSES.get(name, '')}{_RESUME}"
        if status:
            guard = "" if _can_fork() else 'A script needs `if __name__ == "__main__":`. '
            return f"Process {rank} exited with status {status}. {guard}{_RESUME}"
    return f"A process was lost ({lost}). {_RESUME}"
