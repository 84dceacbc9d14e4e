"""The labelling page's server, through real requests, and the page itself in Chromium."""

import http.client
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect
from test_embed import save_backbone

import nslabels
from helpers import CLASSES, add_tiny, encoded, make_folder, picture, rows, snapshot, write
from nslabels import NslabelsError
from nslabels.cli.render.inspection import next_step
from nslabels.decisions import record
from nslabels.label_page import held_out, session
from nslabels.options.label_page import LabelOptions
from nslabels.store import Store
from nslabels.store.images import Images

PATIENCE = 120  # seconds, which only a failing test waits
NASTY = "</script><img src=x onerror=alert(1)>"
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def embedded_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedded")
    nslabels.add(make_folder(folder / "pool", dict.fromkeys(CLASSES, 30)), store=folder / "nslabels.db")
    nslabels.embed(model=save_backbone(path=str(folder / "backbone"), img_size=32), store=folder / "nslabels.db")
    return folder


@pytest.fixture
def pool(embedded_folder, tmp_path):
    """Each image's true class by its id, in a store with features and no labels."""
    shutil.copytree(embedded_folder, tmp_path, dirs_exist_ok=True)
    return truths()


def truths():
    return {image: Path(path).parent.name for image, path in rows("SELECT id, path FROM images")}


def serve(**options):
    return nslabels.label(**{"port": 0, "browser": False, "wait": False} | options)


def send(server, route, body=None, **headers):
    """Return the status and the body of the reply. A route that starts with a slash lacks the token."""
    address = urlsplit(server.url)
    connection = http.client.HTTPConnection(address.netloc, timeout=PATIENCE)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    path = route if route.startswith("/") else address.path + route
    connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"} | headers)
    with connection.getresponse() as reply:
        return reply.status, reply.read()


def ask(server, route, **body):
    status, reply = send(server, route, body)
    assert status == 200, reply
    return json.loads(reply)


def settled(server, until=lambda state: True, ids=()):
    """Return the state once no refit is due."""
    deadline = time.monotonic() + PATIENCE
    while (state := ask(server, "state", ids=list(ids)))["is_busy"] or not until(state):
        assert time.monotonic() < deadline, state
        time.sleep(0.05)
    return state


def ids_of(tiles):
    return [tile["id"] for tile in tiles]


def reserved(**options):
    images = Images(Store.open())
    return held_out.reserve(images, images.ids("selectable AND human_label IS NULL"), LabelOptions(**options)).ids


def teach(pool, each=4):
    """Label a few images of each class, and return their ids."""
    sample = reserved()
    ids = [i for name in CLASSES for i in [i for i in pool if pool[i] == name and i not in sample][:each]]
    record.label(Store.open(), ids, [pool[i] for i in ids])
    return ids


def test_the_random_sample_is_never_suggested_and_gives_the_accuracy(pool):
    sample = reserved()
    with serve() as server:
        state = settled(server)
        assert state["queue"] and not state["held_out"] and state["accuracy"] is None  # the first labels all teach
        taught = teach(pool)
        state = settled(server, lambda state: state["held_out"], pool)  # it notices what another program wrote
        assert ids_of(state["held_out"]) == sample[:12] and state["val_fraction"] == 0.2
        assert {tile["id"] for tile in state["tiles"] if not tile["guesses"]} - set(taught) == set(sample)
        grids = [("suggested", name) for name in CLASSES] + [("neighbours", taught[0]), ("where", "id % 2 = 0")]
        offered = [ask(server, "grid", kind=kind, value=value) for kind, value in grids]
        assert all(grid["tiles"] and not set(ids_of(grid["tiles"])) & set(sample) for grid in offered)
        assert not set(ids_of(state["queue"])) & {*sample, *taught}
        assert offered[-1]["reserved"] == sum(image % 2 == 0 for image in sample)

        # The suggestions are right, so each wrong label costs one.
        suggested = {tile["id"]: tile["guesses"][0][0] for tile in state["queue"]}
        assert suggested.items() <= pool.items()
        labels = [pool[image] for image in sample[:8]] + [CLASSES[CLASSES.index(pool[i]) - 1] for i in sample[8:10]]
        ask(server, "decide", action="label", ids=sample[:10], labels=labels, hold_out=True)
        state = settled(server)
    assert state["accuracy"] == pytest.approx({"value": 0.8, "low": 0.4902, "high": 0.9433, "images": 10}, abs=1e-4)
    assert [each["labeled"] for each in state["classes"]] == [4, 4, 4] and (server.labeled, server.val) == (12, 10)
    assert reserved() == sample[10:]


def test_the_sample_is_a_fair_share_whatever_was_decided_and_stops_when_val_is_enough(monkeypatch):
    add_tiny(range(1000))
    sample = reserved()
    assert 160 < len(sample) < 240 and abs(np.mean(sample) - 500) < 60
    record.label(Store.open(), sorted(set(range(500)) - set(sample)), "easy")
    add_tiny(range(1000, 1100), location="more")
    assert [image for image in reserved() if image < 1000] == sample
    assert reserved(where="true") == reserved(val_fraction=0) == []
    monkeypatch.setattr(held_out, "ENOUGH_VAL", 5)
    record.label(Store.open(), reserved(), "easy", hold_out="val", search=False)
    assert rows("SELECT count(*) FROM images WHERE split = 'val'") == [(5,)]
    assert reserved() == [] and len(reserved(val_fraction=0.2)) > 160


def test_no_random_image_takes_its_group_out_of_training():
    paths = sorted(make_folder("photos", {"red": 20, "blue": 20}).rglob("*.png"))
    lines = [f"{path},{path.parent.name},{number % 5}\n" for number, path in enumerate(paths)]
    nslabels.add(
        write("labels.csv", ("path,label,site\n" + "".join(lines[::2])).encode()),
        as_="labeled",
        val_fraction=0.2,
        group="site",
    )
    nslabels.add(write("pool.csv", ("path,label,site\n" + "".join(lines[1::2])).encode()))
    assert reserved() == []
    with pytest.raises(NslabelsError, match="whole groups"):
        serve(val_fraction=0.2)


def test_a_decision_can_be_sent_again_or_undone_after_a_restart(pool):
    first = {"action": "label", "ids": [0, 1], "labels": ["a", "a"], "hold_out": True}
    second = {"action": "reject", "ids": [1]}
    with serve() as server:
        ask(server, "decide", **first)
        ask(server, "decide", **first, is_retry=True)
        ask(server, "decide", **second, is_retry=True)  # its first try never arrived
    assert rows("SELECT count(DISTINCT batch) FROM decisions") == [(2,)]
    nslabels.classes("rename", "a", "b")
    with serve() as server:
        assert [step["decision"]["labels"] for step in ask(server, "history")] == [["b", "b"], []]
        for _ in range(2):
            ask(server, "decide", **second, undo=True)
        assert rows("SELECT split, label FROM corrections JOIN images USING (id)") == [("val", "b")] * 2
        ask(server, "decide", **first, undo=True)
    assert rows("FROM corrections") == [] and rows("SELECT DISTINCT split FROM images") == [("unlabeled",)]


def test_only_the_page_gets_in_and_bad_requests_change_nothing(pool):
    teach(pool)
    good = {"action": "label", "ids": [0], "labels": ["red"]}
    with serve() as server:
        settled(server)
        before = snapshot()
        assert urlsplit(server.url).hostname == "127.0.0.1" and send(server, "")[0] == 200
        for route in ["/", "/image/0", "/wrong/image/0"]:
            assert send(server, route)[0] == 403
        assert send(server, "image/0", Host="site.invalid")[0] == 400
        assert send(server, "decide", good, Origin="http://site.invalid")[0] == 403
        assert send(server, "decide", good, **{"Content-Type": "text/plain"})[0] == 415
        for route in ["image/pool/red/00.png", "image/-1", "image/90", f"image/{10**30}"]:
            assert send(server, route)[0] in (400, 404)
        changes = [{"ids": [90]}, {"ids": [True]}, {"ids": []}, {"labels": ["pink"]}, {"labels": []}, {"action": []}]
        bodies = [*(good | change for change in changes), {"action": "add-class", "labels": ["\ud800"]}, [], b"{"]
        for body in bodies:
            assert send(server, "decide", body)[0] == 400, body
        for kind, value in [("where", "nope > 1"), ("where", "true; DROP VIEW images"), ("neighbours", "x"), ("x", "")]:
            assert send(server, "grid", {"kind": kind, "value": value})[0] == 400, value
        assert snapshot() == before

        with pytest.raises(NslabelsError, match="Name another --port"):
            serve(port=urlsplit(server.url).port)
    with pytest.raises(NslabelsError, match="No pool image"):
        serve(where="id < 0")
    with pytest.raises(NslabelsError):
        nslabels.label(port=0, browser=False, model="no-such-model")


def test_images_are_served_whole_and_upright_and_can_be_labelled_with_no_backbone(monkeypatch):
    def no_backbone(*_):
        raise NslabelsError("It is offline.")

    monkeypatch.setattr(session, "Learner", no_backbone)
    upright, exif = picture(0, (900, 600)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write("pool/a.jpg", encoded(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95))
    write("pool/b.tif", encoded(upright, "TIFF"))
    write("pool/c.png", picture(1))
    nslabels.add("pool")
    os.remove("pool/c.png")
    with serve(val_fraction=0) as server:
        state = settled(server)
        assert "It is offline." in state["problem"] and sorted(ids_of(state["queue"])) == [0, 1, 2]
        for image in (0, 1):
            assert (
                np.abs(np.asarray(Image.open(io.BytesIO(send(server, f"image/{image}")[1])), int) - upright).mean() < 3
            )
        assert send(server, "image/2") == (400, b"This file can't be read: No such file or directory.")
        ask(server, "decide", action="label", ids=[0], labels=["a"])
        ask(server, "skip", add=[1])
        assert ids_of(settled(server)["queue"]) == [2]


class Tab:
    """A page that must end with no script error, and no request to anywhere but its server."""

    def __init__(self, context, url):
        self.page = context.new_page()
        self.trouble = []
        self.page.set_default_timeout(1000 * PATIENCE)
        self.page.on("pageerror", lambda error: self.trouble.append(error))
        self.page.on("dialog", lambda d: (d.type == "beforeunload" or self.trouble.append(d.message), d.accept()))
        home = f"http://{urlsplit(url).netloc}/"
        self.page.on("request", lambda request: request.url.startswith(home) or self.trouble.append(request.url))
        self.page.goto(url)

    def __call__(self, selector):
        return self.page.locator(selector)

    def shown(self):
        """Return the id of the image on show, once it can be seen."""
        expect(self("#single:visible #stage img")).not_to_have_js_property("naturalWidth", 0)
        return int(self("#stage img").get_attribute("data-id"))

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def type(self, text):
        self.page.keyboard.type(text)
        self.press("Enter")

    def give(self, name):
        """Label the image on show by its class's digit, or by typing a new class. Return its id."""
        image = self.shown()
        names = self(".class .name").all_inner_texts()
        if name in names:
            self.press(str(names.index(name) + 1))
        else:
            self.press(*["/"] * bool(names))
            self.type(name)
        return image

    def saved(self):
        expect(self("#saved")).to_have_text("All saved")
        return dict(rows("SELECT id, coalesce(label, 'rejected') FROM corrections"))

    def tiles(self):
        expect(self(".tile").first).to_be_visible()
        return self(".tile").evaluate_all("(tiles) => tiles.map((tile) => Number(tile.dataset.id))")


@pytest.fixture
def open_tab(browser):
    tabs = []
    with browser.new_context(viewport={"width": 1000, "height": 700}) as context:
        yield lambda url: (tabs.append(Tab(context, url)), tabs[-1])[1]
    assert [each for tab in tabs for each in tab.trouble] == []


def test_from_an_empty_store_through_a_killed_server_to_a_model(open_tab):
    nslabels.add(make_folder("pool", dict.fromkeys(CLASSES, 30)))
    assert next_step(nslabels.status()) == ["label"]
    truth = truths()
    backbone = save_backbone(img_size=32)
    line = [sys.executable, "-m", "nslabels", "label", "--port", "0", "--no-browser", "--json", "--model", backbone]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            tab = open_tab(url)
            tab.shown()
            expect(tab("#notice")).to_be_hidden()  # the features are ready

            # By keyboard, until a random image is due. It has no suggestion, so Enter does nothing.
            expected = {}
            while not tab("#badge").inner_text():
                image = tab.give(truth[tab.shown()])
                expected[image] = truth[image]
                assert tab.saved() == expected
            random = tab.shown()
            assert tab("#accept").is_disabled() and set(tab(".class .share").all_inner_texts()) == {""}
            tab.press("Enter")
            expected[tab.give(truth[random])] = truth[random]
            expect(tab("#accuracy-text")).to_contain_text("Right on 1 of 1 held-out image")
            assert rows("SELECT id FROM images WHERE split = 'val'") == [(random,)]

            image = tab.shown()
            expect(tab("#accept")).to_contain_text(f"Accept {truth[image]}")
            tab.press("Enter")
            expected |= {image: truth[image], tab.shown(): "rejected"}
            tab.press("x")
            skipped = tab.shown()
            tab.press("s")
            assert tab.shown() != skipped and tab.saved() == expected

            # A bulk accept of a range, which is undone after a reload and made again.
            tab.page.goto(f"{url}#suggested=red")
            batch = dict.fromkeys(tab.tiles()[1:6], "red")
            tab(".tile").nth(1).click()
            tab(".tile").nth(5).click(modifiers=["Shift"])
            tab.press("Enter")
            assert tab.saved() == expected | batch and batch.items() <= truth.items()
            tab.page.reload()
            assert not batch.keys() & set(tab.tiles())
            tab.press("z")
            assert tab.saved() == expected and tab.tiles() == list(batch)
            expect(tab("#accept")).to_contain_text("Accept 5 as red")
            tab.press("Enter")
            expected |= batch
            assert tab.saved() == expected

            tab.page.get_by_role("link", name="Queue").click()
            tab.shown()
        finally:
            process.send_signal(signal.SIGKILL)

    image = tab.give(truth[tab.shown()])
    expect(tab("#alert")).to_contain_text("1 decision not saved")
    expect(tab("#history li").first).to_have_class("failed")
    assert dict(rows("SELECT id, coalesce(label, 'rejected') FROM corrections")) == expected
    with serve(port=urlsplit(url).port) as server:
        tab.page.goto(server.url)
        tab.shown()
        assert tab.saved() == expected | {image: truth[image]}
        waiting = threading.Thread(target=server.wait)
        waiting.start()
        tab.page.get_by_role("button", name="Finish").click()
        expect(tab("body")).to_contain_text("Every decision is saved")
        waiting.join(PATIENCE)
        assert not waiting.is_alive()

    assert next_step(nslabels.status()) == ["run"]
    assert nslabels.verify().ok and nslabels.train(frozen=True).labeled == server.labeled
    nslabels.infer()
    assert np.mean([truth[image] == label for image, label in rows("SELECT id, label FROM latest")]) > 0.9


def test_grids_audit_a_second_tab_and_a_refused_save(pool, open_tab):
    taught = teach(pool, 8)
    record.label(Store.open(), taught[:1], "red")  # it is blue
    with serve() as server:
        settled(server)
        tab = open_tab(f"{server.url}#audit")
        assert tab.tiles()[0] == taught[0]
        tab.press("ArrowRight", " ", "Enter")
        assert tab.saved()[taught[0]] == "blue"
        tab.press("n")
        expect(tab("#many-title")).to_have_text("Similar images")
        assert {pool[image] for image in tab.tiles()[:8]} == {"blue"}

        tab.page.get_by_role("link", name="SQL").click()
        tab.type("nope > 1")
        expect(tab("#many-text")).to_contain_text('"nope" not found')
        tab("#where").fill("id >= 80")
        tab.press("Enter")
        chosen = tab.tiles()
        tab.press("a", "/")
        tab.type(NASTY)
        assert {image for image, label in tab.saved().items() if label == NASTY} == set(chosen)
        assert NASTY in tab("#grid").inner_text() and not tab("img[onerror]").count()
        tab.page.set_viewport_size({"width": 390, "height": 700})
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 390

        # A second tab follows the first.
        tab.page.get_by_role("link", name="Queue").click()
        other = open_tab(server.url)
        image = other.shown()
        record.label(Store.open(), [image], "green")
        expect(other("#badge")).to_have_text("Labelled green")
        other.press("+")
        expect(other("#stage")).to_have_class("zoomed")
        other.press("Enter")
        assert other.shown() != image and other.saved()[image] == "green"

        # The store refuses a class whose former name is still in use. Both tabs say so, and later decisions wait.
        nslabels.classes("rename", "green", "lime")
        expect(other("#classes")).not_to_contain_text("green")
        before = other.saved()
        other.press("/")
        other.page.keyboard.type("green")
        other.press("Shift+Enter", "Escape")
        image = other.give("red")
        for each in (tab, other):
            expect(each("#alert")).to_contain_text("2 decisions not saved. green is a former name of lime")
        other("#discard").click()
        assert other.saved() == before | {image: "red"}
