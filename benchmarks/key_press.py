"""The labelling page's delays in Chromium: from a key press to the next image and to the commit, and of a refit."""

import io
import shutil
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import typer
from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

import nslabels
from benchmarks.common import empty_folder, print_table
from nslabels.label_page.session import Session
from nslabels.progress import Reporter
from nslabels.sources.entries import Entry, Source
from nslabels.sources.register import register
from nslabels.store import Store, features

# The next image counts once it is decoded and a frame with it has been drawn. Times are in milliseconds.
_TIMER = """
window.delays = { image: [], saved: [] };
addEventListener("keydown", async ({ timeStamp }) => {
  const shown = () => document.querySelector("#single:not([hidden]) #stage img");
  const frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const before = shown();
  await frame();
  while (shown() === before || !shown()?.complete) await frame();
  await shown().decode();
  delays.image.push(performance.now() - timeStamp);
  while (document.getElementById("saved").textContent !== "All saved") await frame();
  delays.saved.push(performance.now() - timeStamp);
}, { capture: true });
"""


def pad_pool(total: int) -> None:
    """Add tiny images until the store has `total`. Each has the class of a photo, and its features plus noise."""
    store = Store.open()
    table = features.tables_of(store)[-1]
    real = np.hstack([table.take(table.ids, layer) for layer in table.layers])
    labels = nslabels.sql("SELECT true_label FROM images ORDER BY id")["true_label"].to_pylist()
    ids = np.arange(len(labels), total)

    def entry(number: int) -> Entry:
        buffer = io.BytesIO()
        Image.new("RGB", (1, 1), number).save(buffer, "BMP")
        label = labels[number % len(labels)]
        return Entry(f"/{label}/{number}", label, buffer.getvalue())

    source = Source(location="padding#", loose=False, entries=map(entry, ids.tolist()), total=len(ids))
    register(store, source, None, Reporter())
    rng = np.random.default_rng(0)
    writer = features.FeatureWriter(store, table.record, table.record.precision)
    for some in np.array_split(ids, len(ids) // 10_000 + 1):
        noise = rng.standard_normal((len(some), real.shape[1]), np.float32) * real.std(0)
        writer.add(features.FeatureRows(some, real[some % len(real)] + noise))
        writer.publish(writer.write())


def press_keys(page: Page, classes: list[str], keys: int, pause: float) -> dict[str, list[float]]:
    """Give each image its folder's class, and return the page's `delays`."""
    expect(page.locator("#stage img")).to_be_visible()
    expect(page.locator("#notice")).to_be_hidden()
    for _ in range(keys):
        page.wait_for_timeout(1000 * pause)
        expect(page.locator("#single:visible #stage img")).not_to_have_js_property("naturalWidth", 0)
        truth = page.locator("#path").inner_text().partition("/")[0]
        page.keyboard.press(str((classes.index(truth) + 1) % 10))
    while len((delays := page.evaluate("delays"))["saved"]) < keys:
        page.wait_for_timeout(100)
    return dict(delays)


def main(folder: Path, images: int = 0, model: str | None = None, keys: int = 100, pause: float = 1) -> None:
    """FOLDER has a subfolder for each of at most 10 classes. --images pads the pool to that size."""
    folder = folder.resolve()
    classes = sorted(path.name for path in folder.iterdir() if path.is_dir())
    refit = Session._refit
    refits = []

    def timed_refit(*arguments: Any) -> Any:
        started = time.perf_counter()
        snapshot = refit(*arguments)
        if snapshot.fit:
            refits.append(1000 * (time.perf_counter() - started))
        return snapshot

    expect.set_options(timeout=600_000)
    with empty_folder(), patch.object(Session, "_refit", timed_refit), sync_playwright() as playwright:
        photos = nslabels.add(folder).added
        nslabels.embed(model=model)
        if images > photos:
            pad_pool(images)
        nslabels.classes("add", *classes)
        with nslabels.label(port=0, browser=False, wait=False) as server:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.add_init_script(_TIMER)
            page.goto(server.url)
            delays = press_keys(page, classes, keys, pause)

    print(f"{max(images, photos):,} images, and {keys} key presses, {pause} s apart\n")
    rows = {"Key to next image": delays["image"], "Key to saved": delays["saved"], "Refit and new queue": refits}
    print_table(
        ["Delay", "Median", "95th percentile", "Longest"],
        ([name, *(f"{ms:.0f} ms" for ms in np.percentile(times, [50, 95, 100]))] for name, times in rows.items()),
    )


if __name__ == "__main__":
    typer.run(main)
