import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import nslabels
from helpers import CLASSES, rows, save_teacher

TEXT = (Path(__file__).parents[1] / "docs/cookbook.md").read_text()
RECIPES = dict(re.findall(r"### (.*?)\n\n```sql\n(.*?)```", TEXT, re.DOTALL))


@pytest.fixture(scope="module")
def store(taught_folder, tmp_path_factory):
    """Has something for each question to find."""
    folder = tmp_path_factory.mktemp("cookbook")
    shutil.copytree(taught_folder, folder, dirs_exist_ok=True)
    with chdir(folder):
        shutil.copy("val/red/00.png", "pool/leak.png")
        nslabels.infer("pool", teacher=save_teacher("careless", CLASSES, seed=1))
        nslabels.query("id % 2 = 0", balance=100)
        nslabels.train("manifest.lance", steps=1)
        path, label = rows("SELECT path, label FROM latest WHERE path LIKE '%pool/red/00.png'")[0]
        Path("fixes.csv").write_text(f"path,label\n{path},{CLASSES[CLASSES.index(label) - 1]}\n")
        nslabels.correct("fixes.csv")
    return folder / "nslabels.db"


def test_every_block_is_a_recipe():
    assert len(RECIPES) == TEXT.count("```sql") >= 15


@pytest.mark.parametrize("question", RECIPES)
def test_a_recipe_finds_something(store, question):
    table = nslabels.sql(RECIPES[question], store=store)
    assert len(table) and all(column.null_count < len(table) for column in table.columns)
