"""The processes that share a job. Each runs the same code, and only the first, the lead, commits to the store."""

import atexit
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from nslabels.errors import NslabelsError, first_line, require
from nslabels.options.shared import JobOptions
from nslabels.store import Store
from nslabels.vision.device import pick_device

Result = TypeVar("Result")
Job = TypeVar("Job", bound=JobOptions)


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
        device = pick_device(name)
        if self.alone or device.type == "cpu":
            return device
        if device.type != "cuda" or ":" in str(name):
            raise NslabelsError("With several ranks, --device is cpu or cuda. Choose GPUs with CUDA_VISIBLE_DEVICES.")
        device = pick_device(f"cuda:{self.local}")
        torch.cuda.set_device(device)
        return device

    def all_gather(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result, in order. An error for the user on one rank is raised on all."""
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

    def run_on_rank0(self, work: Callable[[], Result]) -> Result:
        """Do `work` on the lead alone, and give every rank its result."""
        return self._on(0, work)

    def in_turn(self, work: Callable[[], Result]) -> list[Result]:
        return [self._on(rank, work) for rank in range(self.size)]

    def require_same(self, what: str, value: object) -> None:
        values = self.all_gather(lambda: value)
        require(values == values[:1] * self.size, f"The ranks differ in their {what}. Give all the same command.")

    def require_store(self, store: Store) -> None:
        if not self.alone:
            store.catalog.refresh()
            seen = set(self.all_gather(lambda: store.exists and store.header.uuid))
            require(len(seen) == 1, "The ranks see different stores. Put one on a shared file system or on S3.")

    def share(self, count: int) -> slice:
        """This rank's consecutive part of `count` things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def shard_mask(self, count: int) -> NDArray[np.bool_]:
        """Which of `count` things are this rank's, if they are dealt out in turn."""
        return np.asarray(np.arange(count) % self.size == self.rank)

    def _on(self, rank: int, work: Callable[[], Result]) -> Result:
        result: Any = self.all_gather(work if rank == self.rank else lambda: None)[rank]
        return result  # type: ignore[no-any-return]


SINGLE_RANK = Ranks()


# The others wait while the lead adds or queries a pool of any size. A rank that dies is noticed at once.
_PATIENCE = timedelta(days=7)
_LOST = re.compile(r"gloo|nccl|Connection (closed|reset)", re.IGNORECASE)
_joined: list[Ranks] = []


@contextmanager
def launch(command: Callable[[Job], object], options: Job) -> Iterator[Ranks]:
    """The ranks of a command that was called with `options`. With `devices`, this process starts and leads them."""
    count = options.devices
    launched = distributed.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1
    require(not launched or (count or 1) == 1, "torchrun has started the ranks. Leave out --devices.")
    # A program that has its own process group decides for itself which ranks call us.
    if launched and count is None and not distributed.is_initialized():
        store, rank, size = next(distributed.rendezvous("env://"))
        # After a restart, the store still has the addresses of the ranks before.
        attempt = distributed.PrefixStore(f"nslabels/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        _join(Ranks(rank, size, int(os.environ["LOCAL_RANK"])), attempt)
        atexit.register(distributed.destroy_process_group)
    with ExitStack() as stack:
        workers = stack.enter_context(_started(command, options)) if (count or 1) > 1 else []
        ranks = _joined[0] if _joined and count != 1 else SINGLE_RANK
        try:
            yield ranks
        except RuntimeError as error:
            if ranks.alone or not _LOST.search(str(error)):
                raise
            cause = next(filter(None, map(_last_words, workers)), "Run the same command again to carry on.")
            raise NslabelsError(f"Another rank has stopped. {cause}") from error


def _join(ranks: Ranks, store: distributed.Store) -> None:
    # Messages go over gloo. Gradients on GPUs get a group of their own.
    distributed.init_process_group("gloo", store=store, rank=ranks.rank, world_size=ranks.size, timeout=_PATIENCE)
    _joined.append(ranks)


@contextmanager
def _started(command: Callable[[Job], object], options: Job) -> Iterator[list[subprocess.Popen[bytes]]]:
    count, threads = options.devices or 1, torch.get_num_threads()
    require(not distributed.is_initialized(), "This process is in a torch.distributed job already. Leave out devices.")
    if pick_device(options.device).type == "cuda":
        found = torch.cuda.device_count()
        require(count <= found, f"--devices {count} needs {count} GPUs, and this machine has {found}.")
    each = max(1, threads // count)
    # Gloo would otherwise listen on the machine's public address.
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"OMP_NUM_THREADS": str(each), "PYTHONPATH": os.pathsep.join(sys.path)}
    line = [sys.executable, "-P", "-c", f"import {__name__} as launching; launching.work()"]
    theirs = replace(options, devices=None, progress=None)
    with ExitStack() as stack:
        meeting, workers = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "ranks"), []
        for rank in range(1, count):
            workers.append(subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment))
            stack.enter_context(workers[-1])
            stack.callback(workers[-1].kill)
            pickle.dump((command, theirs, Ranks(rank, count, rank), meeting), _pipes(workers[-1])[0])
            _pipes(workers[-1])[0].flush()
        require(all(_pipes(worker)[1].readline() for worker in workers), "A rank could not start.")
        with patch.dict(os.environ, loopback):
            _join(Ranks(0, count, 0), distributed.FileStore(meeting, count))
        stack.callback(_joined.clear)
        stack.callback(distributed.destroy_process_group)
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(each)
        yield workers


def _pipes(worker: subprocess.Popen[bytes]) -> Any:
    return worker.stdin, worker.stdout


def _last_words(worker: subprocess.Popen[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        return worker.communicate(timeout=5)[0].decode().strip()
    return ""


def work() -> None:
    """A started rank's whole life. The lead reads what it prints, and ends it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    lead = os.getppid()
    command, options, ranks, meeting = pickle.load(sys.stdin.buffer)
    with suppress(BrokenPipeError):
        print("ready", flush=True)
        _join(ranks, distributed.FileStore(meeting, ranks.size))
        try:
            command(options)
        except (NslabelsError, OSError) as error:
            if os.getppid() == lead and not str(error).startswith("Another rank"):
                print(first_line(error), flush=True)
    os._exit(0)
