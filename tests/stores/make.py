"""Writes format-N.zip with the nslabels that is installed. Run it once for each new format, and never again."""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import nslabels
from nslabels.store import FORMAT

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
from helpers import CLASSES, add_tiny, make_folder, rows  # noqa: E402

QUERIES = [
    "SELECT id, parse_filename(path), split, true_label, hash, excluded FROM images ORDER BY id",
    "SELECT iteration, id, label, conf, top_ids, top_probs, prev_label, flips, distance FROM labels ORDER BY ALL",
    "SELECT id, label, conf, repeats, weight FROM manifest ORDER BY id",
    "SELECT manifest, iteration, predicate, balance, digest FROM manifests",
    "SELECT name, architecture, promoted, val_accuracy, manifest, teacher, digest FROM models",
    "SELECT id, label, rejected FROM corrections",
    "SELECT parse_filename(path), reason FROM failures",
]

with tempfile.TemporaryDirectory() as folder, chdir(folder):
    for seed, (name, split, count) in enumerate([("train", "labeled", 2), ("val", "val", 2), ("pool", None, 4)]):
        make_folder(name, dict.fromkeys(CLASSES, count), seed)
        Path(name, "red/empty.png").touch()
        nslabels.add(name, as_=split)
    add_tiny(range(2))
    nslabels.train(name="teacher", model="test_efficientnet", img_size=32, steps=40, batch_size=8, color=False)
    nslabels.infer()
    nslabels.infer(embeddings=True)
    Path("fixes.csv").write_text("path,label\npool/red/00.png,blue\n")
    nslabels.correct("fixes.csv")
    if FORMAT >= 2:
        nslabels.run(steps=4, relabels=2, batch_size=8, lr=1e-5, control=False)
        nslabels.eval(attack=True)
        QUERIES += ["FROM metrics", "SELECT run, verdict, best FROM runs", "SELECT measure, value FROM robustness"]
    if FORMAT >= 3:
        nslabels.retire("pool/blue/00.png")
        nslabels.undo(nslabels.retire("pool/blue/01.png").batch)
        nslabels.classes("rename", "green", "lime")
        nslabels.infer(teacher="teacher")
        QUERIES += ["SELECT * EXCLUDE (created, path) FROM decisions", "FROM classes"]
    nslabels.query("conf > 0.3", balance=5, **{"align": "equal"} if FORMAT >= 2 else {})
    dataset = nslabels.ManifestDataset()
    targets = [dataset[number][1].tolist() for number in range(len(dataset))]
    Path("expected.json").write_text(
        json.dumps({"rows": {query: rows(query) for query in QUERIES}, "targets": targets})
    )
    shutil.make_archive(str(HERE / f"format-{FORMAT}"), "zip")
