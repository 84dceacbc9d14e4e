"""The labelling page's address, and what the store has when the page is finished with."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from nslabels.cli import render
from nslabels.cli.output import Commands, print_json
from nslabels.errors import counted

if TYPE_CHECKING:
    from nslabels.label_page.label import Labelling
    from nslabels.options.label_page import LabelOptions


def print_label(options: LabelOptions, *, as_json: bool) -> None:
    """Print the address as soon as there is one, since a program that started this command is waiting for it."""
    from nslabels.label_page.label import label as start

    with start(replace(options, wait=False)) as page:
        if as_json:
            print_json({"url": page.url})
        else:
            print(f"Label at {page.url}\nPress Finish there, or Ctrl-C here, to stop.")
        sys.stdout.flush()
        page.wait()
    if not as_json:
        render.show("label", page, as_json=False, store=options.store)


def label(result: Labelling) -> Commands:
    print(f"The store has {counted(result.labeled, 'label')} to learn from, and {counted(result.val, 'val image')}.")
    if accuracy := result.accuracy:
        print(f"The suggestions were right on {accuracy.value:.0%} of val ({accuracy.low:.0%} to {accuracy.high:.0%}).")
    return [["train", "--frozen"], ["run"]] if result.labeled else []
