import shutil

import numpy as np
import pytest

import nslabels
from helpers import CLASSES, make_folder, rows, save_teacher
from nslabels import NslabelsError


def test_extending_an_iteration_leaves_its_manifests_alone(taught):
    nslabels.query(balance=20)
    before = rows("FROM latest ORDER BY id"), [item[1] for item in nslabels.ManifestDataset()]
    nslabels.train(steps=1)  # a newer model must not be mistaken for the iteration's teacher
    make_folder("pool/more", {"red": 4}, seed=7)
    nslabels.add("train/red/00.png", as_="unlabeled")

    result = nslabels.infer("pool", extend=True)

    assert (result.iteration, result.teacher, result.resumed, result.images) == (1, "teacher", 120, 125)
    assert set(map(str, before[0])) < set(map(str, rows("FROM latest")))
    assert np.array_equal(before[1], [item[1] for item in nslabels.ManifestDataset()])
    assert nslabels.query().images == 95
    nslabels.infer(teacher="teacher")
    assert rows("SELECT count(*), max(tv) < 1e-2 FROM drift(1, 2)") == [(125, True)]


def test_another_teacher_can_not_extend_it(taught):
    with pytest.raises(NslabelsError, match="does not have the weights"):
        nslabels.infer(teacher=save_teacher("other", CLASSES), extend=True)


def test_retired_images_and_their_copies_stay_out_until_asked_back(taught):
    shutil.copy("pool/red/00.png", "pool/blue/copy.png")
    nslabels.infer("pool")
    nslabels.query()
    assert nslabels.retire("pool/red", dry_run=True).retired == nslabels.retire("pool/red/").retired == 30
    assert nslabels.retire("pool", where="path LIKE '%/green/0%'").retired == 10
    with pytest.raises(NslabelsError, match="40 of the manifest's images"):
        nslabels.train("manifest.lance")
    assert nslabels.query().images == 50
    assert nslabels.add("pool").added == 0
    assert (nslabels.status().retired, nslabels.infer().images) == (40, 81)
    assert "40 images stay retired" in nslabels.add("pool", as_="unlabeled").notes[0]
    assert nslabels.release("pool/red", "pool/green").released == 40
    assert nslabels.query(iteration=2).images == 90


@pytest.mark.parametrize(
    ("paths", "where", "message"),
    [([], None, "Say what"), (["val"], None, "No pool image"), (["pool/re"], None, "No pool"), ([], "x >", "syntax")],
)
def test_bad_retirements(taught, paths, where, message):
    with pytest.raises(NslabelsError, match=message):
        nslabels.retire(*paths, where=where)
