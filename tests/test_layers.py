"""The layers of docs/architecture.md."""

import ast
import graphlib
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FILES = sorted(path.relative_to(ROOT) for top in ("nslabels", "trainer", "cli") for path in (ROOT / top).rglob("*.py"))
TORCH = ("torch", "timm", "torchcodec", "torchvision", "triton")


def imported(file, *, at_once=False):
    tree = ast.parse((ROOT / file).read_text())
    for node in tree.body if at_once else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize(
    ("folder", "but", "barred", "at_once"),
    [
        ("nslabels", ["nslabels/__init__.py", "nslabels/__main__.py"], ["nslabels.trainer", "nslabels.cli"], False),
        ("nslabels", [], ["typer", "rich"], False),
        ("nslabels", ["nslabels/vision"], TORCH, False),
        ("nslabels", ["nslabels/vision"], ["nslabels.vision", "lancedb"], True),
        ("nslabels", ["nslabels/sources/hugging_face.py", "nslabels/exchange/dataset_export.py"], ["datasets"], False),
        ("nslabels", [], ["nslabels.sources.hugging_face", "nslabels.exchange.dataset_export"], True),
        ("trainer", [], ["nslabels.cli", "typer", "rich", "lance", "duckdb"], False),
        ("cli", [], [*TORCH, "lance", "duckdb", "numpy", "nslabels.store"], False),
    ],
)
def test_a_layer_keeps_to_its_imports(folder, but, barred, at_once):
    files = [file for file in FILES if file.is_relative_to(folder) and not any(map(file.is_relative_to, but))]
    assert files
    assert [(file, name) for file in files for name in imported(file, at_once=at_once) if within(name, *barred)] == []


def test_every_folder_installs_under_the_one_name():
    folders = {".".join(["nslabels", *file.parent.parts]).replace("nslabels.nslabels", "nslabels") for file in FILES}
    assert folders == set(PROJECT["tool"]["setuptools"]["packages"])


def test_every_library_is_declared_with_a_lower_bound():
    project = PROJECT["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {re.fullmatch(r"([\w-]+)>=[\d.]+", line)[1] for line in [*project["dependencies"], *extras]}
    spelt = {"PIL": "pillow", "lance": "pylance", "pi_heif": "pi-heif", "triton": "torch"}
    spelt |= {"huggingface_hub": "huggingface-hub", "open_clip": "open-clip-torch"}
    used = {name.partition(".")[0] for file in FILES for name in imported(file)} - sys.stdlib_module_names
    assert {spelt.get(name, name) for name in used} - declared == {"nslabels"}


def test_no_two_packages_import_each_other():
    def package(name):
        return name.split(".")[1]

    packages = {name.split(".")[1] for name in PROJECT["tool"]["setuptools"]["packages"] if "." in name}
    graph = {name: set() for name in packages}
    for file in FILES:
        own = package(".".join(["nslabels", *file.parts]).replace("nslabels.nslabels", "nslabels"))
        if own in packages:
            used = {package(name) for name in imported(file, at_once=True) if name.startswith("nslabels.")}
            graph[own] |= used & packages - {own}
    assert graph["trainer"]
    graphlib.TopologicalSorter(graph).prepare()
