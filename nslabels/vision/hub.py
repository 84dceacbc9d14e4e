"""A model's files, in a folder or on the Hugging Face hub, and why a download failed."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import constants, errors

from nslabels.errors import NslabelsError, first_line, require

StateDict = dict[str, torch.Tensor]

# Users of a mirror set this to years, to mean no limit. The hub's HTTP client overflows on more than 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 86_400)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """This describes weights that timm can't load by name, in the terms of `timm.create_model`."""

    architecture: str
    model_args: dict[str, Any]
    pretrained_cfg: dict[str, Any]
    read_weights: Callable[[], StateDict]


@dataclass(frozen=True)
class Repository:
    """A repository holds one model's files. `location` is a folder, or `owner/repo[@revision]` on the hub."""

    location: str
    local: bool

    @property
    def name(self) -> str:
        return self.location if self.local else f"hf-hub:{self.location}"

    def file(self, *names: str) -> Path:
        """Return the first of these files that the repository has, downloading it if need be."""
        failures = []
        for name in names:
            try:
                return self._fetch(name)
            except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
                failures.append(error)
        if self.local or all(map(_is_missing_file, failures)):
            raise NslabelsError(f"{self.name} has no {' or '.join(names)}.")
        raise download_error(self.name, failures[0]) or failures[0]

    def has(self, name: str) -> bool:
        """Return whether this file is there. It is not if the hub can't be reached."""
        try:
            self.file(name)
        except NslabelsError:
            return False
        return True

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content: dict[str, Any] = json.loads(self.file(name).read_bytes())
        except ValueError as error:
            raise NslabelsError(f"The {name} of {self.name} is not valid JSON: {first_line(error)}") from None
        require(isinstance(content, dict), f"The {name} of {self.name} is not a JSON object.")
        return content

    def licence(self) -> str | None:
        """Return the licence that the model card's header names, if any."""
        if not self.has("README.md"):
            return None
        found = re.match(
            r"\s*---.*?^license: *['\"]?([\w.-]+)", self.file("README.md").read_text("utf-8", "replace"), re.S | re.M
        )
        return found[1] if found else None

    def _fetch(self, name: str) -> Path:
        if self.local:
            path = Path(self.location, name)
            if not path.is_file():
                raise FileNotFoundError(path)
            return path
        repo, _, revision = self.location.partition("@")
        # The cache comes first, so that a model which has been used once starts at once and offline.
        cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=revision or None)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None:  # the hub has said before that there is no such file
            raise errors.EntryNotFoundError(name)
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision or None))


def download_error(name: str, error: BaseException) -> NslabelsError | None:
    """Return the message for a model that the hub did not give, or None if `error` is about something else."""
    causes = list(_causes(error))

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    statuses = {cause.response.status_code for cause in causes if isinstance(cause, errors.HfHubHTTPError)}
    if caused_by(errors.GatedRepoError):
        reason = "it is gated. Accept its terms on its page of the hub, and run `hf auth login`"
    elif caused_by(errors.HFValidationError) or statuses & {401, 403, 404}:
        reason = "the hub has no such model, or not for you. Check the name; for a private one, run `hf auth login`"
    elif huggingface_hub.is_offline_mode() and caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set, and it is not in the hub's cache on this machine. Work online"
    elif caused_by(errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
        reason = "the hub can't be reached, so this machine may be offline. Check the network and any proxy"
    else:
        return None
    repo = name.partition(":")[2].partition("@")[0] or f"timm/{name}"
    return NslabelsError(
        f"Can't load model {name}: {reason}. Or run `hf download {repo} --local-dir FOLDER` where that works, "
        "and name that folder as the model."
    )


def _is_missing_file(error: BaseException) -> bool:
    return isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
