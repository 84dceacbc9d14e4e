"""`add` under torchrun: every rank reads and checks its share of the files, and rank 0 does the rest."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from nslabels.errors import NslabelsError
from nslabels.options.shared import JobOptions
from nslabels.sources.contents import Finding, Inspector, Request
from nslabels.threads import cores

if TYPE_CHECKING:
    from nslabels.vision.distributed import Ranks

_FILES_A_RANK = 2048  # in one round


class _Round(NamedTuple):
    requests: list[Request]
    thumbnails: bool


def on_every_rank[Result](work: Callable[[Inspector], Result]) -> Result:
    """Do `work` on rank 0, with an inspector that all the ranks serve, and give each of them its result."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        with Inspector() as inspector:
            return work(inspector)
    from nslabels.vision.distributed import launch  # which needs torch

    with launch(print, JobOptions()) as ranks, _SharedInspector(ranks) as shared:
        if ranks.is_rank0:
            return ranks.run_on_rank0(partial(work, shared))
        while isinstance(message := ranks.run_on_rank0(partial(work, shared)), _Round):
            with suppress(NslabelsError, OSError):  # rank 0 gets it too, and then sends it as the result
                ranks.all_gather(partial(shared.inspect_share, message))
        return message


class _SharedInspector(Inspector):
    def __init__(self, ranks: "Ranks") -> None:
        super().__init__(max(1, cores() // int(os.environ["LOCAL_WORLD_SIZE"])))
        self._ranks = ranks

    def inspect(self, requests: list[Request], *, thumbnails: bool) -> Iterator[list[Finding]]:
        ranks = self._ranks
        if ranks.alone or (requests and requests[0].data is not None):  # sending bytes costs more than checking them
            yield from super().inspect(requests, thumbnails=thumbnails)
            return
        size = _FILES_A_RANK * ranks.size
        for start in range(0, len(requests), size):
            sent = ranks.run_on_rank0(partial(_Round, requests[start : start + size], thumbnails))
            findings = [each for share in ranks.all_gather(partial(self.inspect_share, sent)) for each in share]
            # A machine that lacks the folder must not turn its files into failures.
            failed = [place for place, finding in enumerate(findings) if isinstance(finding, str)]
            again = self._inspect_here([sent.requests[place] for place in failed], thumbnails)
            for place, finding in zip(failed, again, strict=True):
                findings[place] = finding
            yield findings

    def inspect_share(self, sent: _Round) -> list[Finding]:
        return self._inspect_here(sent.requests[self._ranks.share(len(sent.requests))], sent.thumbnails)

    def _inspect_here(self, requests: list[Request], thumbnails: bool) -> list[Finding]:
        return [finding for some in super().inspect(requests, thumbnails=thumbnails) for finding in some]
