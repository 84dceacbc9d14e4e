"""The labelling page's delays in Chromium: from a key press to the next image, and to the decision being saved.

python -m benchmarks.key_press FOLDER, where FOLDER has a subfolder for each of at most 10 classes.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from playwright.sync_api import expect, sync_playwright

import nslabels
from benchmarks.common import empty_folder, print_table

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="The backbone.")
    parser.add_argument("--keys", type=int, default=100)
    parser.add_argument("--pause", type=float, default=0.5, help="Seconds between key presses.")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    classes = sorted(path.name for path in folder.iterdir() if path.is_dir())

    with empty_folder(), sync_playwright() as playwright:
        images = nslabels.add(folder).added
        nslabels.classes("add", *classes)
        nslabels.embed(model=arguments.model)
        with nslabels.label(port=0, browser=False, wait=False) as server:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.add_init_script(_TIMER)
            page.goto(server.url)
            expect(page.locator("#stage img")).to_be_visible()
            expect(page.locator("#notice")).to_be_hidden(timeout=600_000)
            for _ in range(arguments.keys):
                page.wait_for_timeout(1000 * arguments.pause)
                expect(page.locator("#single:visible #stage img")).not_to_have_js_property("naturalWidth", 0)
                truth = page.locator("#path").inner_text().partition("/")[0]
                page.keyboard.press(str((classes.index(truth) + 1) % 10))
            while len((delays := page.evaluate("delays"))["saved"]) < arguments.keys:
                page.wait_for_timeout(100)

    print(f"{images:,} images, {arguments.keys} key presses, {arguments.pause} s apart\n")
    names = {"image": "The next image", "saved": "Saved"}
    print_table(
        ["From a key press to", "Median", "95th percentile", "Longest"],
        ([names[key], *(f"{ms:.0f} ms" for ms in np.percentile(delays[key], [50, 95, 100]))] for key in names),
    )


if __name__ == "__main__":
    main()
