"""Joining the ranks that torchrun has started, or starting them for `--devices`."""

import atexit
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
from torch import distributed

import nslabels
from nslabels.errors import NslabelsError, first_line, require
from nslabels.vision.hardware import pick_device
from nslabels.vision.ranks import ALONE, Ranks

# The others wait while the lead adds or queries a pool of any size. A rank that dies is noticed at once.
_PATIENCE = timedelta(days=7)
_LOST = re.compile(r"gloo|nccl|Connection (closed|reset)", re.IGNORECASE)
_joined: list[Ranks] = []


@contextmanager
def together(command: str, options: dict[str, Any]) -> Iterator[Ranks]:
    """The ranks of a command that was called with `options`. With `devices`, this process starts and leads them."""
    count = options["devices"]
    require(count is None or count > 0, "--devices must be 1 or more.")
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
        ranks = _joined[0] if _joined and count != 1 else ALONE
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
def _started(command: str, options: dict[str, Any]) -> Iterator[list[subprocess.Popen[bytes]]]:
    count, threads = options["devices"], torch.get_num_threads()
    require(not distributed.is_initialized(), "This process is in a torch.distributed job already. Leave out devices.")
    if pick_device(options["device"]).type == "cuda":
        found = torch.cuda.device_count()
        require(count <= found, f"--devices {count} needs {count} GPUs, and this machine has {found}.")
    each = max(1, threads // count)
    # Gloo would otherwise listen on the machine's public address.
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"OMP_NUM_THREADS": str(each), "PYTHONPATH": os.pathsep.join(sys.path)}
    line = [sys.executable, "-P", "-c", f"import {__name__} as launching; launching.work()"]
    theirs = options | {"devices": None, "progress": None}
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
    function = getattr(nslabels, command)
    with suppress(BrokenPipeError):
        print("ready", flush=True)
        _join(ranks, distributed.FileStore(meeting, ranks.size))
        try:
            function(**options)
        except (NslabelsError, OSError) as error:
            if os.getppid() == lead and not str(error).startswith("Another rank"):
                print(first_line(error), flush=True)
    os._exit(0)
