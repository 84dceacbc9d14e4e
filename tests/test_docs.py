"""The manual's examples, run as they are written. Only the data, the weights and the training's length are small."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer.main
from test_embed import save_backbone
from test_open_clip import save_open_clip

import nslabels
from helpers import COLOURS, encoded, picture, save_teacher, write
from nslabels.cli.commands import app
from nslabels.trainer import config
from nslabels.vision import eval, models

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
CLASSES = ["badger", "fox", "hare"]
COMMANDS = typer.main.get_command(app).commands
# These are only parsed. They need a server, a published set, more devices or minutes, and have tests of their own.
NOT_RUN = re.compile(
    r"^nslabels label\b|s3://|imagenet-c/|--devices|--minutes|--corruptions|resnet101|--int8|--min-precision"
)


def blocks(page):
    return re.findall(r"```(sh|python|sql|csv)\n(.*?)```", PAGES[page], re.DOTALL)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    return [words for words in lines if words[:1] == ["nslabels"]]


def make_files():
    """All that the examples name."""
    for seed, (folder, count) in enumerate([("train", 5), ("val", 8), ("pool", 8), ("sites", 6), ("test", 2)]):
        for place, (name, colour) in enumerate(zip(CLASSES, COLOURS.values(), strict=True)):
            for number in range(count):
                write(f"{folder}/{name}/{number}.png", picture([seed, place, number], colour=colour))
    for seed, name in enumerate(["0412", "0977"]):
        write(f"pool/{name}.jpg", encoded(picture(seed), "JPEG"))
    shutil.copytree("pool", "photos")
    write("new/0001.jpg", encoded(picture(9), "JPEG"))
    for table, folder, sites in ("list.csv", "sites", "ABC"), ("test.csv", "test", "DD"):
        paths = sorted(Path(folder).rglob("*.png"))
        lines = [f"{path},{path.parent.name},{sites[int(path.stem) % len(sites)]}\n" for path in paths]
        Path(table).write_text("path,label,site\n" + "".join(lines))
    pool = sorted(map(str, Path("pool").rglob("*.*")))
    probs = np.random.default_rng(0).dirichlet(np.ones(3), len(pool))
    pq.write_table(pa.table({"path": pool, "probs": probs.tolist()}), "clip.parquet")
    Path("classes.txt").write_text("\n".join(CLASSES))
    Path("api.csv").write_text("path,label,conf\n" + "".join(f"{path},fox,0.8\n" for path in pool))
    Path("pool.csv").write_text("path,site\n" + "".join(f"{path},{'AB'[n % 2]}\n" for n, path in enumerate(pool)))


@pytest.fixture
def small(monkeypatch):
    make_files()
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    stand_ins = {
        "_in1k": save_teacher("weights", CLASSES),
        "dinov2": save_backbone(img_size=32),
        "SigLIP": save_open_clip("clip"),
    }
    resolve = models.resolve

    def stand_in(store, name):
        return resolve(store, next((folder for part, folder in stand_ins.items() if part in name), name))

    monkeypatch.setattr(models, "resolve", stand_in)
    monkeypatch.setattr(config, "SAMPLES", 20)
    monkeypatch.setattr(eval, "_ROBUSTNESS_IMAGES", 2)


def label_some_photos():
    """Give the labels that a reader would give on the labelling page."""
    paths = sorted(Path("photos").glob("*/[0-3].png"))
    nslabels.correct(pa.table({"path": list(map(str, paths)), "label": [path.parent.name for path in paths]}))


def prepare(page):
    """Where each page takes the reader to be."""
    if page in ("README.md", "data.md", "python.md", "no-labels.md"):
        return
    nslabels.add("train", as_="labeled")
    nslabels.add("val", as_="val")
    nslabels.add("pool.csv")
    if page == "features.md":  # a near-copy to release
        write("twins/fox/0.png", picture(0))
        nslabels.add("twins", as_="test")
    if page in ("evaluate.md", "predict.md", "ship.md"):
        nslabels.train(model="nsnet16", steps=2)
    elif page not in ("training.md", "run.md", "label.md", "pick.md", "audit.md"):
        nslabels.train(steps=40, color=False)
        for teacher in [None, None, None, save_teacher("careless", CLASSES, seed=1)][
            :: 1 if page == "views.md" else -1
        ]:
            nslabels.infer(teacher=teacher, embeddings=True)
        nslabels.query()


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page) and page != "cookbook.md"))
def test_a_pages_examples_run(page, small, monkeypatch):
    prepare(page)
    names = {}
    for kind, block in blocks(page):
        if kind == "python":
            exec(block, names)
        elif kind == "csv" and "reject" in block:
            Path("fixes.csv").write_text(block)
            assert nslabels.correct("fixes.csv").rejected == 1
        elif kind == "csv":
            for path in re.findall(r"\S+\.jpg", block):
                write(path, encoded(picture(list(path.encode())), "JPEG"))
            assert nslabels.add(write("example.csv", block.encode()), as_="labeled", store="other.db").added
        elif kind == "sql":
            assert len(nslabels.sql(block)) if block.startswith("SELECT") else nslabels.query(block).images
        for words in commands(block) if kind == "sh" else ():
            if NOT_RUN.search(" ".join(words)) or "s3://" in block:
                COMMANDS[words[1]].make_context(words[1], words[2:])
                if words[1] == "label" and page in ("README.md", "no-labels.md"):
                    label_some_photos()
            else:
                monkeypatch.setattr(sys, "argv", words)
                assert not app(standalone_mode=False), words


def test_a_stock_architecture_loads_without_nslabels(small):
    nslabels.add("train", as_="labeled")
    nslabels.train(model="resnet10t", name="best", steps=2)
    (loading,) = (block for _, block in blocks("python.md") if "timm.create_model" in block)
    script = "import sys; sys.modules['nslabels'] = None\n" + re.sub(r"import nslabels.*", "", loading)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_reference_is_current():
    assert runpy.run_path(ROOT / "docs/reference.py")["page"]() + "\n" == PAGES["commands.md"], "run `make docs`"


def test_every_option_that_a_page_names_exists():
    known = {name for command in COMMANDS.values() for p in command.params for name in [*p.opts, *p.secondary_opts]}
    for page in PAGES.keys() - {"benchmarks.md"}:  # which has the benchmarks' own
        named = re.findall(
            r"(?<![\w-])--[a-z][a-z0-9-]*",
            re.sub(r"(?s)```mermaid.*?```|torchrun --.*?-m |python -m benchmarks[^`]*", "", PAGES[page]),
        )
        assert set(named) <= known | {"--help", "--version"}, page


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!https:)(.*?)\)", text)):
            home = ROOT if (ROOT / page).exists() else ROOT / "docs"
            path = home / (target or page)
            assert path.exists(), (page, target)
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                page,
                anchor,
            )
