"""Reading images back by id."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nslabels
from helpers import make_folder, rows, write
from nslabels.limits import BadImage
from nslabels.store import Store, reader
from nslabels.store.images import Images


def test_any_ids_in_any_order_give_their_own_files(monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK", 4)  # so that there are more blocks than are kept, and the last is short
    nslabels.add(make_folder("pool", {"red": 18}))
    paths = dict(rows("SELECT id, path FROM images"))
    files = reader.ImageReader(Images(Store.open()))

    @given(st.lists(st.integers(0, 17), max_size=3))
    def check(ids):
        found = [(file.id, file.data) for file in files.read(np.array(ids, np.int64))]
        assert found == [(image, Path(paths[image]).read_bytes()) for image in ids]

    check()


def test_a_file_that_comes_in_short_reads_is_read_whole(monkeypatch):
    data = os.urandom(1000)
    read = os.read
    monkeypatch.setattr(os, "read", lambda descriptor, size: read(descriptor, min(size, 64)))
    assert reader.read_file(str(write("a.jpg", data))) == data


@pytest.mark.parametrize("path", [".", "missing.jpg"])
def test_what_is_no_file_is_a_bad_image(path):
    with pytest.raises(BadImage):
        reader.read_file(path)
