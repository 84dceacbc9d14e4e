"""The processes that share a job. Each runs the same code, and only rank 0 commits to the store."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from nslabels.errors import NslabelsError, require
from nslabels.options.shared import JobOptions
from nslabels.store import Store
from nslabels.threads import cores
from nslabels.vision import watchdog
from nslabels.vision.device import pick_device
from nslabels.vision.watchdog import CARRY_ON, Watchdog

# The others wait while rank 0 adds or queries a pool of any size. It is the watchdog that notices a lost rank.
_PATIENCE = timedelta(days=7)
_SILENCE = timedelta(minutes=5)  # after which a machine that has not even closed its connections counts as lost


@dataclass(frozen=True)
class Ranks:
    """This process's place among them. Every rank must call the methods in the same order."""

    rank: int = 0
    size: int = 1
    local: int = 0  # its number on its own machine

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    @property
    def alone(self) -> bool:
        return self.size == 1

    def device(self, name: str | None) -> torch.device:
        """Return this rank's device, given the `--device` of all."""
        if self.alone:
            return pick_device(name)
        if name in (None, "auto", "cuda") and self.local < torch.cuda.device_count():
            torch.cuda.set_device(self.local)  # before any use, or every rank would take memory on the first GPU
        device = pick_device(name)
        if device.type == "cpu":
            return device
        require(
            device.type == "cuda" and ":" not in str(name),
            "With several ranks, --device is cpu or cuda. Choose GPUs with CUDA_VISIBLE_DEVICES.",
        )
        return pick_device(f"cuda:{self.local}")

    def gradient_group(self, device: torch.device) -> distributed.ProcessGroup | None:
        """Return the process group for DDP: on GPUs one NCCL group that all models share, else the default one."""
        groups = _joined[0]
        if device.type == "cuda" and groups.nccl is None:
            groups.nccl = _new_group("nccl", _PATIENCE)
        return groups.nccl if device.type == "cuda" else None

    def all_gather[Result](self, work: Callable[[], Result]) -> list[Result]:
        """Return every rank's result, in order. An error for the user on one rank is raised on all."""
        if self.alone:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        mine: Result | Exception
        try:
            mine = work()
        except (NslabelsError, OSError) as error:
            mine = error
        distributed.all_gather_object(outcomes, mine)
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None):
            raise failure
        return outcomes

    def run_on_rank0[Result](self, work: Callable[[], Result]) -> Result:
        """Do `work` on rank 0 alone, and give every rank its result."""
        result: Any = self.all_gather(work if self.is_rank0 else lambda: None)[0]
        return result  # type: ignore[no-any-return]

    def require_same(self, what: str, value: object) -> None:
        values = self.all_gather(lambda: value)
        same = all(each == values[0] for each in values)
        require(same, f"The ranks differ in their {what}. Give all the same command.")

    def require_store(self, store: Store) -> None:
        if not self.alone:
            store.catalog.refresh()
            seen = set(self.all_gather(lambda: store.exists and store.header.uuid))
            require(len(seen) == 1, "The ranks see different stores. Put one on a shared file system or on S3.")

    def share(self, count: int) -> slice:
        """Return this rank's consecutive part of `count` things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def shard_mask(self, count: int) -> NDArray[np.bool_]:
        """Return which of `count` things are this rank's, if they are dealt out in turn."""
        return np.asarray(np.arange(count) % self.size == self.rank)


SINGLE_RANK = Ranks()


@dataclass
class _Groups:
    """This process's connections to the other ranks. Messages go over the default group, which is gloo."""

    ranks: Ranks
    heartbeat: distributed.ProcessGroup
    nccl: distributed.ProcessGroup | None = None
    watched: bool = False

    def abort_nccl(self) -> None:
        """Release whatever waits for a GPU collective. Closing the group in order would wait for every rank."""
        group = self.nccl
        self.nccl = None
        if group is not None:
            group.abort()


_joined: list[_Groups] = []


@contextmanager
def launch[Job: JobOptions](command: Callable[[Job], object], options: Job) -> Iterator[Ranks]:
    """Yield the ranks of a command that was called with `options`. With `devices`, this process starts the others."""
    count = options.devices
    under_torchrun = distributed.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1
    if under_torchrun:
        require(count in (None, 1), "torchrun has started the ranks. Leave out --devices.")
        _take_share_of_cores()
        # A program that has its own process group decides for itself which ranks call us.
        if count is None and not distributed.is_initialized():
            _join_torchrun()
    with ExitStack() as stack:
        workers = stack.enter_context(_started(command, options, count)) if count and count > 1 else []
        if count == 1 or not _joined:
            yield SINGLE_RANK
            return
        if not _joined[0].watched:  # else this command is a step of another
            stack.enter_context(_watched(workers, watchdog.SAVE_SECONDS))
        yield _joined[0].ranks


def _take_share_of_cores() -> None:
    """Undo torchrun's OMP_NUM_THREADS=1, which would leave each GPU one thread to load its images."""
    on_this_machine = int(os.environ["LOCAL_WORLD_SIZE"])
    if on_this_machine > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
        torch.set_num_threads(max(1, cores() // on_this_machine))


def _join_torchrun() -> None:
    store, rank, size = next(distributed.rendezvous("env://"))
    # After a restart, the store still has the addresses of the ranks before.
    attempt = distributed.PrefixStore(f"nslabels/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    _join(Ranks(rank, size, int(os.environ["LOCAL_RANK"])), attempt)
    atexit.register(_leave)


def _join(ranks: Ranks, store: distributed.Store) -> None:
    distributed.init_process_group("gloo", store=store, rank=ranks.rank, world_size=ranks.size, timeout=_PATIENCE)
    _joined.append(_Groups(ranks, _new_group("gloo", _SILENCE)))


def _new_group(backend: str, timeout: timedelta) -> Any:
    return distributed.new_group(backend=backend, timeout=timeout)


def _leave() -> None:
    if _joined:
        _joined.pop().abort_nccl()
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def _watched(workers: list[subprocess.Popen[bytes]], save_seconds: float) -> Iterator[None]:
    groups = _joined[0]
    groups.watched = True
    try:
        with Watchdog(
            groups.ranks.rank,
            groups.heartbeat,
            abort=groups.abort_nccl,
            explain_loss=partial(_explain_loss, workers),
            save_seconds=save_seconds,
        ):
            yield
    finally:
        groups.watched = False


def _explain_loss(workers: list[subprocess.Popen[bytes]]) -> str:
    """Return which of the started ranks has died, and how. Those that only stopped because of it exit with 0."""
    deadline = time.monotonic() + 2  # a process closes its connections a little before it has ended
    while workers and time.monotonic() < deadline:
        for rank, worker in enumerate(workers, 1):
            if (code := worker.poll()) == -signal.SIGKILL:
                return f"Rank {rank} was killed by SIGKILL, perhaps for lack of memory. {CARRY_ON}"
            if code:
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                return f"Rank {rank} {how}. {CARRY_ON}"
        time.sleep(0.05)
    return f"Another rank has stopped. {CARRY_ON}"


@contextmanager
def _started[Job: JobOptions](
    command: Callable[[Job], object], options: Job, count: int
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Start the other ranks on this machine and join them as rank 0. They end when this does."""
    require(not distributed.is_initialized(), "This process is in a torch.distributed job already. Leave out devices.")
    if pick_device(options.device).type == "cuda":
        found = torch.cuda.device_count()
        require(count <= found, f"--devices {count} needs {count} GPUs, and this machine has {found}.")
    threads = max(1, torch.get_num_threads() // count)
    # Gloo and NCCL would otherwise listen on the machine's public address.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    line = [sys.executable, "-P", "-c", f"from {__name__} import work; work()"]
    theirs = replace(options, devices=None, progress=None)
    with ExitStack() as stack:
        stack.enter_context(_environment(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback))
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
        rendezvous = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "ranks")
        # The workers are killed first, since closing a group can wait for a rank that is stuck.
        stack.callback(_leave)
        workers: list[Any] = []
        for rank in range(1, count):
            worker: Any = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
            pickle.dump((command, theirs, Ranks(rank, count, rank), rendezvous, watchdog.SAVE_SECONDS), worker.stdin)
            worker.stdin.flush()
        ready = all(worker.stdout.readline() for worker in workers)
        require(ready and all(worker.poll() is None for worker in workers), "A rank could not start.")
        _join(Ranks(0, count, 0), distributed.FileStore(rendezvous, count))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        yield workers


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def work() -> None:
    """Run the whole life of a rank that `--devices` has started."""
    # Ctrl-C reaches every rank, and rank 0 needs the others to save the work. The watchdog limits how long that takes.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    command, options, ranks, rendezvous, save_seconds = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_rank0, daemon=True).start()
    print("ready", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe from here on
    _join(ranks, distributed.FileStore(rendezvous, ranks.size))
    try:
        with _watched([], save_seconds):
            command(options)
    except (NslabelsError, OSError):
        pass  # rank 0 has the message
    except Exception:
        traceback.print_exc()
    os._exit(0)


def _exit_with_rank0() -> None:
    os.read(sys.stdin.fileno(), 1)  # which returns once rank 0 has closed the pipe, or has died
    os._exit(0)
