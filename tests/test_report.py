import base64
import io
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import nslabels
from helpers import CLASSES, add_tiny, encoded, peaked, picture, rows, save_teacher, snapshot, store_iteration, write
from nslabels import NslabelsError
from nslabels.inspection.report_verdict import Finding, in_words
from nslabels.inspection.short_names import short_names
from nslabels.stats import judge

NASTY = ["</script><img src=x onerror=alert(1)>", "=1+1", "猫 \"$x$\" & 'y'"]


def embedded(html):
    return json.loads(re.search(r'id="data">(.*?)</script>', html)[1])


@pytest.fixture
def page(browser):
    """A page in Chromium, which must end with no console error and no request."""
    with browser.new_context() as context:
        page, trouble = context.new_page(), []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: trouble.append(r.url) if not r.is_navigation_request() else None)
        yield page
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
    assert page.locator("#verdict h2").inner_text().startswith("The pool did not help: accuracy fell")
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
    assert nslabels.report().verdict.comparisons == [expected]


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


def open_sheet(page, predicate="true", out="sheet.html", **options):
    page.goto(Path(nslabels.show(predicate, out=out, **options).path).as_uri())
    return page.locator(".tile")


def saved_rows(page):
    save(page)
    return Path("corrections.csv").read_text("utf-8-sig").splitlines()[1:]


def test_marks_outlive_the_page_until_they_are_applied_and_can_then_be_withdrawn(taught, page):
    tiles = open_sheet(page, "label = 'red' AND split = 'unlabeled'", order="doubtful")
    first = mark(page, tiles.nth(0), "blue")
    assert page.locator("#marks-state").inner_text() == "1 not saved" and len(saved_rows(page)) == 1
    page.reload()
    assert page.locator("#marks-state").inner_text() == "all saved"
    second = mark(page, tiles.nth(1))
    assert page.locator(".tile.marked").count() == 2 and page.locator(".tile.saved").count() == 1
    assert len(saved_rows(page)) == 2
    nslabels.correct("corrections.csv")

    tiles = open_sheet(page, "label = 'red' AND split = 'unlabeled'", order="doubtful")
    assert page.locator("#marks").is_hidden()
    assert {tiles.nth(n).get_attribute("title") for n in (-1, -2)} == {first, second}
    page.goto(Path(nslabels.report(out="report.html").path).as_uri())
    assert "19 labelled" in page.locator("header").inner_text()
    data = embedded(page.content())
    places = [
        (group["title"], strip["title"])
        for group in data["groups"]
        for strip in group["strips"]
        if first in [data["tiles"][str(image)]["path"] for image in strip["ids"]]
    ]
    assert [title for title, _ in places] == ["blue (30)", "Corrections (2)"] and "by people" in places[0][1]

    page.get_by_role("link", name="2 images").click()
    page.get_by_title(first).click()
    assert page.get_by_label("Right label").input_value() == "blue"
    page.get_by_role("button", name="Set label").click()
    assert page.locator("#marks").is_hidden()
    for path in (first, second):
        page.get_by_title(path).click()
        page.get_by_role("button", name="Withdraw correction").click()
    save(page)
    nslabels.correct("corrections.csv")
    assert rows("FROM corrections") == []


def test_each_decision_takes_one_key_and_redraws_one_tile(taught, page):
    tiles = open_sheet(page, "label = 'red' AND split = 'unlabeled'", limit=8)
    paths = [tiles.nth(number).get_attribute("title") for number in range(8)]
    tiles.last.evaluate("(tile) => (tile.lastChild.firstChild.id = 'untouched')")
    tiles.first.focus()
    for key in ["1", "x", "y", "ArrowRight", "1", "z", "2", "Enter", "x", "/", "g", "Enter", "Escape"]:
        page.keyboard.press(key)
    assert page.locator(".tile:focus").get_attribute("title") == paths[7] and page.locator("#untouched").count() == 1
    save(page)
    nslabels.correct("corrections.csv")
    decided = dict(rows("SELECT path, coalesce(label, 'rejected') FROM corrections"))
    assert [decided.get(path) for path in paths] == [
        "blue",
        "rejected",
        "red",
        None,
        "green",
        "rejected",
        "green",
        None,
    ]


def test_the_dialog_keeps_a_choice_and_ignores_a_double_click_and_copies_share_a_mark(page):
    for name in "ab":
        write(f"pool/{name}.png", picture(0))
    nslabels.add("pool")
    store_iteration(range(2), peaked([0, 0], [0.9] * 2, 3), CLASSES)
    tiles = open_sheet(page)
    assert page.locator("h1").inner_text() == "All images"
    tiles.first.click()
    page.get_by_role("button", name="Reject image").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.locator("#detail").is_visible() and page.locator("#marks").is_hidden()
    assert page.get_by_role("link", name="Open the original").get_attribute("href").startswith(Path.cwd().as_uri())
    page.get_by_label("Right label").select_option("green")
    page.get_by_role("button", name="Close").click()
    assert page.locator(".tile.marked").count() == 2
    mark(page, tiles.last, "red")
    assert len(saved_rows(page)) == 1
    nslabels.correct("corrections.csv")
    assert rows("SELECT label FROM corrections") == [("red",)] * 2


def test_a_class_that_is_named_by_a_digit_has_that_key(page):
    add_tiny(range(2))
    store_iteration(range(2), peaked([1, 1], [0.9] * 2, 3), ["0", "1", "2"])
    open_sheet(page).first.focus()
    for key in "302":
        page.keyboard.press(key)
    save(page)
    nslabels.correct("corrections.csv")
    assert sorted(rows("SELECT label FROM corrections")) == [("0",), ("2",)]


def test_classes_come_worst_first_and_a_confusion_cell_leads_to_its_images(page):
    long = [f"a very long name that starts like the others, {name}, and ends like them too" for name in "xyz"]
    truth, said = np.repeat(range(3), 4), [0, 0, 0, 0, 1, 1, 1, 0, 2, 1, 1, 0]
    add_tiny(range(12), "val", "val", [long[c] for c in truth])
    add_tiny(range(12, 15))
    store_iteration(range(15), peaked([*said, 0, 1, 2], np.linspace(0.5, 0.9, 15), 3), long)
    nslabels.query(top_share=0.5, adaptive=True)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(Path(nslabels.report(out="report.html").path).as_uri())
    assert page.locator("#verdict h2").inner_text() == "The model is right on 66.7% of 12 val images"
    table = [row.split("\t")[:3] for row in page.locator("#classes table").first.locator("tr").all_inner_texts()[1:]]
    assert [[cell.strip() for cell in row] for row in table] == [
        [long[2], "25.0%", "100.0%"],
        [long[1], "75.0%", "60.0%"],
        [long[0], "100.0%", "66.7%"],
    ]
    assert len(set(page.locator("#confusion th[scope=row]").all_inner_texts())) == 3
    assert "adaptive threshold; the surest 50% of each class" in page.locator("#lineage").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    def shown():
        return page.locator(".tile").evaluate_all("(tiles) => tiles.map((tile) => Number(tile.dataset.id))")

    page.get_by_label("Class", exact=True).select_option(index=1)
    page.locator("#confusion tr").nth(1).locator("a").nth(1).click()
    assert shown() == [10, 9] and page.locator(".tile .wrong").count() == 2
    page.go_back()
    page.goto("about:blank")
    page.go_back()
    assert set(shown()) == {13} and page.get_by_label("Class", exact=True).input_value() == f"{long[1]} (1)"


@pytest.mark.parametrize(
    ("right", "facts", "headline"),
    [
        ((80, 60), {}, "The pool helped: accuracy rose 20.0 points, from 60.0% to 80.0%"),
        ((60, 80, 60), {}, "The pool did not help: accuracy fell 20.0 points, from 80.0% to 60.0%"),
        ((80, 60, 95), {}, "The pool did not help: accuracy is 80.0% with it, and 95.0% without it"),
        ((80, 60, 79), {}, "not proven that the pool helped: accuracy rose 20.0 points, from 60.0% to 80.0%, but"),
        ((60, 60), {}, "not proven that the pool helped: accuracy stayed at 60.0%"),
        ((60, 80, 40), {"teacher_used_pool": True}, "The teacher is the better model: it is right on 80.0%, and its"),
        ((81, 80, 40), {"teacher_used_pool": True}, "not proven that the student beats its teacher: accuracy rose 1.0"),
    ],
)
def test_the_answer_is_in_plain_words(right, facts, headline):
    correct = {name: np.arange(100) < n for name, n in zip(["student", "teacher", "control"], right, strict=False)}
    assert headline in in_words(Finding(verdict=judge("test", correct), **{n: n for n in correct}, **facts)).headline


@pytest.mark.parametrize("student", [None, "nsnet16"])
def test_the_verdict_and_the_result_are_those_of_the_run(taught, student):
    outcome = nslabels.run(teacher="teacher", student=student, name="best", rounds=1, relabels=1, steps=4, batch_size=8)
    shown = nslabels.report()
    assert (shown.verdict.word, shown.verdict.comparisons) == (outcome.verdict, outcome.comparisons)
    assert f"result is the {outcome.best_is}, best, which is right on {outcome.accuracy:.1%} of 30 val" in shown.html
    assert f"<dt>{outcome.best_is.capitalize()}, the result" in shown.html and "At the time" not in shown.html
    if student:  # it trails its teacher, and that is not held against it
        assert outcome.comparisons[0].verdict == "worse" != outcome.verdict


def test_short_names_stay_apart():
    names = ["fox", "Canis lupus familiaris (adult) at night", "Canis lupus familiaris (young) at night", "x" * 50]
    short = short_names(names, 14)
    assert short[0] == "fox" and len(set(short)) == 4 and max(map(len, short)) == 14


@pytest.mark.parametrize("size", [(20_000, 1), (3, 17_000), (1, 1), (3000, 300)])
def test_an_image_of_any_shape_is_shown(size):
    write("pool/a.jpg", encoded(picture(0, size), "JPEG"))
    write("pool/b.png", picture(1, size))
    nslabels.add("pool")
    store_iteration(range(2), peaked([0, 1], [0.9] * 2, 2), ["x", "y"])
    for tile in embedded(nslabels.report().html)["tiles"].values():
        thumbnail = Image.open(io.BytesIO(base64.b64decode(tile["thumbnail"].partition(",")[2])))
        assert max(thumbnail.size) == pytest.approx(min(max(size), 1280), abs=2)
    assert nslabels.show(out="sheet.png").matches == 2
