import functools
import gc
import os
import shutil
import tempfile

import huggingface_hub.constants
import pytest
import torch
from hypothesis import settings

import nslabels
from helpers import CLASSES, make_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # each full collection looks through all of torch
# Only tests marked `hub` get pretrained weights. The others must not wait for the network, nor depend on what this
# machine has downloaded before.
DOWNLOADS = os.environ.setdefault("NSLABELS_TEST_DOWNLOADS", huggingface_hub.constants.HF_HUB_CACHE)
os.environ["HF_HUB_OFFLINE"] = "1"
huggingface_hub.constants.HF_HUB_OFFLINE = True
os.environ["HF_HUB_CACHE"] = huggingface_hub.constants.HF_HUB_CACHE = os.path.join(tempfile.gettempdir(), "no-models")


@pytest.fixture(autouse=True)
def threads(request, monkeypatch):
    """Tests run side by side, so only those of the threaded image path take more than one core."""
    count = 2 if request.path.stem in ("test_image_path", "test_infer", "test_train", "test_gpu") else 1
    monkeypatch.setenv("OMP_NUM_THREADS", str(count))
    torch.set_num_threads(count)


@functools.cache
def _hub_is_reachable():
    try:
        huggingface_hub.get_hf_file_metadata(
            huggingface_hub.hf_hub_url("timm/resnet18.a1_in1k", "config.json"), timeout=5
        )
    except Exception:
        return False
    return True


@pytest.fixture(autouse=True)
def hub(request, monkeypatch):
    """A test marked `hub` may download weights. It skips offline, except in CI, which must run it."""
    if request.node.get_closest_marker("hub"):
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_HUB_CACHE", DOWNLOADS)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", DOWNLOADS)
        if not os.environ.get("CI") and not _hub_is_reachable():
            pytest.skip("the Hugging Face hub can't be reached")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NSLABELS_STORE", raising=False)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


@pytest.fixture(scope="session")
def taught_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    store = folder / "nslabels.db"
    for seed, (name, split, count) in enumerate([("train", "labeled", 6), ("val", "val", 10), ("pool", None, 30)]):
        nslabels.add(make_folder(folder / name, dict.fromkeys(CLASSES, count), seed), as_=split, store=store)
    nslabels.train(name="teacher", model="nsnet16", steps=40, batch_size=16, color=False, store=store)
    nslabels.infer(store=store)
    return folder


@pytest.fixture
def taught(taught_folder, tmp_path):
    """The working folder, holding train/, val/, pool/ and a store with a model `teacher` and its iteration."""
    shutil.copytree(taught_folder, tmp_path, dirs_exist_ok=True)
    return tmp_path
