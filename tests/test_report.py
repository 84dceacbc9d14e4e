import base64
import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import nslabels
from helpers import CLASSES, encoded, peaked, picture, rows, save_teacher, snapshot, store_iteration, write
from nslabels import NslabelsError

NASTY = ["</script><img src=x onerror=alert(1)>", "=1+1", "猫 \"$x$\" & 'y'"]


def embedded(html):
    return json.loads(re.search(r'id="data">(.*?)</script>', html)[1])


@pytest.fixture
def page():
    """A page in Chromium, which must end with no console error and no request."""
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, trouble = browser.new_page(), []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: trouble.append(r.url) if not r.is_navigation_request() else None)
        yield page
        browser.close()
    assert trouble == []


def mark(page, tile, label=None):
    path = tile.get_attribute("title")
    tile.click()
    if label:
        page.get_by_label("Right label").select_option(label=label)
    page.get_by_role("button", name="Set label" if label else "Reject image").click()
    return path


def save(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections.csv").click()
    download.value.save_as("corrections.csv")


def test_a_correction_made_by_clicking_reaches_the_next_manifest(taught, page):
    nslabels.query(balance=50)
    nslabels.train("manifest.lance", steps=2)
    nslabels.infer()
    nslabels.infer(teacher="teacher")
    page.goto(Path(nslabels.report(out="report.html").path).as_uri())
    assert page.locator("#verdict h2").inner_text() == "student-1 is worse than teacher"
    assert page.locator("figure svg").count() == 5  # the first and the newest iteration agree, so there are no flows

    page.get_by_label("Class", exact=True).select_option(label="red (30)")
    assert page.locator(".tile img").first.evaluate("async (image) => (await image.decode(), image.naturalWidth)") == 24
    relabelled, rejected = mark(page, page.locator(".tile").nth(0), "blue"), mark(page, page.locator(".tile").nth(1))
    page.get_by_label("Next class").click()
    assert page.locator("#marks-count").inner_text() == "2 marked"
    save(page)

    nslabels.correct("corrections.csv")
    nslabels.query()
    chosen = dict(rows("SELECT path, label FROM manifest"))
    assert "/red/" in relabelled and chosen[relabelled] == "blue" and rejected not in chosen and len(chosen) == 89


@pytest.mark.parametrize("view", ["report", "show"])
def test_file_and_class_names_stay_text(page, view):
    for number in range(3):
        write(f'pool/<b>"{number}"&amp;,.png', picture(number))
    write("pool/<i>bad.png", b"")
    nslabels.add("pool")
    store_iteration(range(3), peaked([1, 2, 0], [0.9] * 3, 3), NASTY)
    store_iteration(range(3), peaked([0, 1, 2], [0.9] * 3, 3), NASTY)
    nslabels.query("label <> '<u>'", balance=2)
    page.goto(Path(getattr(nslabels, view)(out="view.html").path).as_uri())
    assert page.locator("b, i, u, img[onerror]").count() == 0
    assert NASTY[0] in page.locator("#gallery").inner_text()
    marked = mark(page, page.locator(".tile").first, NASTY[1])
    save(page)
    assert "'=1+1" in Path("corrections.csv").read_text()
    nslabels.correct("corrections.csv")
    assert rows("SELECT path, label FROM corrections") == [(marked, NASTY[1])]


def test_a_view_works_inline(taught, page):
    page.set_content(nslabels.show("label = 'red'", limit=7)._repr_html_())
    page.frame_locator("iframe").locator(".tile").nth(6).click()
    assert "Iteration 1" in page.frame_locator("iframe").locator("#detail-facts").inner_text()


def test_the_verdict_is_evals(taught):
    assert nslabels.report().verdict is None
    nslabels.infer(teacher=save_teacher("outside", CLASSES, seed=1))
    nslabels.query()
    nslabels.train("manifest.lance", name="student", steps=2)
    (expected,) = nslabels.eval("outside", "student").comparisons
    assert nslabels.report().verdict.comparison == expected


def test_galleries_hold_what_their_titles_say(taught):
    nslabels.infer(teacher=save_teacher("outside", CLASSES, seed=1))
    nslabels.infer(teacher="teacher")
    nslabels.query(balance=33)
    (group,) = [group for group in embedded(nslabels.report().html)["groups"] if group["title"] == "green (30)"]
    surest, borderline, *_, repeated = (strip["ids"] for strip in group["strips"])
    green = "SELECT id FROM latest WHERE label = 'green' AND split = 'unlabeled' ORDER BY {} LIMIT 8"
    assert [(image,) for image in surest] == rows(green.format("conf DESC"))
    assert [(image,) for image in borderline] == rows(green.format("margin"))
    assert repeated[:3] == surest[:3] and len(repeated) == 3


def test_a_sheet_shows_images_upright_with_their_history():
    upright, exif = picture(0, (48, 32)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write("pool/a.jpg", encoded(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95))
    write("pool/b.png", picture(1))
    nslabels.add("pool")
    for label in (0, 0, 1):
        store_iteration([0, 1], peaked([label, 0], [0.75, 0.5], 2), ["x", "y"])
    os.remove("pool/b.png")

    tiles = embedded(nslabels.show(order="surest").html)["tiles"]
    thumbnail = Image.open(io.BytesIO(base64.b64decode(tiles["0"]["thumbnail"].partition(",")[2])))
    assert np.abs(np.asarray(thumbnail, int) - upright).mean() < 6
    assert tiles["0"]["history"] == [[1, 2, "x", 0.75], [3, 3, "y", 0.75]]
    assert "can't be read" in tiles["1"]["problem"]
    for _ in range(2):  # our own file may be replaced
        sheet = nslabels.show("flips > 0", out="sheet.png")
    assert (sheet.matches, sheet.images["label"].to_pylist()) == (1, ["y"])
    assert (
        np.abs(np.asarray(Image.open("sheet.png").crop((8, 55, 152, 151)).resize((48, 32)), int) - upright).mean() < 8
    )


@pytest.mark.parametrize(
    ("predicate", "options", "message"),
    [
        ("conf > 1", {}, "No image of iteration 1"),
        ("cnof > 1", {}, '"cnof" not found'),
        ("true", {"out": "pool/red/00.png"}, "not ours to replace"),
        ("true", {"out": "sheet.pdf"}, "must end in"),
        ("true", {"limit": 0}, "--limit"),
    ],
)
def test_bad_input_writes_nothing(taught, predicate, options, message):
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.show(predicate, **{"out": "sheet.html"} | options)
    assert snapshot() == before
