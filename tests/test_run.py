import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nslabels
from helpers import CLASSES, make_folder, peaked, picture, rows, save_teacher, snapshot, stop_at, store_iteration, write
from nslabels import NslabelsError, stats
from nslabels.cli import render
from nslabels.trainer import budget, checkpoint, config, data, train
from nslabels.trainer import run as run_module
from nslabels.vision import loader
from nslabels.vision.backend import Backend
from nslabels.vision.fast_paths import FastPath

QUICK = {"steps": 12, "batch_size": 16, "lr": 1e-4}
ALIKE = ("steps", "batch_size", "lr", "img_size", "color")


@pytest.fixture(autouse=True)
def short_teachers(monkeypatch):
    monkeypatch.setattr(config, "SAMPLES", 20)


def weights(name):
    return load_file(f"nslabels.db/models/{name}/model.safetensors")


def recipe(name, *options):
    return rows(f"SELECT {', '.join(f'recipe ->> {o!r}' for o in options)} FROM models WHERE name = '{name}'")[0]


def test_from_folders_to_a_verdict(taught, monkeypatch):
    shutil.rmtree("nslabels.db")
    make_folder("test", dict.fromkeys(CLASSES, 8), seed=7)
    for folder, split in (("train", "labeled"), ("val", "val"), ("pool", None), ("test", "test")):
        nslabels.add(folder, as_=split)
    decoded, load = [], loader.Loader.load
    monkeypatch.setattr(loader.Loader, "load", lambda self, ids: decoded.extend(ids) or load(self, ids))
    result = nslabels.run(relabels=3, name="best", color=False, tensorboard="board", **QUICK)

    assert (result.teacher, result.student, result.control) == ("teacher-1", "student-1", "control-1")
    assert (result.best, result.split, result.images, result.iterations) == ("best", "test", 24, [1, 2, 3, 4])
    pool = [image for (image,) in rows("SELECT id FROM images WHERE split = 'unlabeled'")]
    assert sorted(image for image in decoded if image in pool) == pool  # each once, for all four iterations
    scored = nslabels.eval("teacher-1", "student-1", "control-1", split="test")
    assert [score.accuracy for score in result.models] == [score.accuracy for score in scored.models]
    assert [(pair.model, pair.baseline) for pair in result.comparisons] == [
        ("student-1", "teacher-1"),
        ("student-1", "control-1"),
    ]
    assert result.verdict == "not proven"  # 24 images can't show anything here

    assert rows("SELECT name, promoted, manifests, init FROM models") == [
        ("teacher-1", True, [], "scratch"),
        ("student-1", True, [1, 2, 3], "teacher-1"),
        ("control-1", False, [], "teacher-1"),
        ("best", True, [1, 2, 3], "teacher-1"),
    ]
    assert recipe("control-1", *ALIKE) == recipe("student-1", *ALIKE)
    assert rows("SELECT iteration, (rules ->> 'top_share')::REAL::DECIMAL(3, 3)::VARCHAR FROM manifests") == [
        (1, ".500"),
        (2, ".725"),
        (3, ".950"),
    ]
    assert rows("SELECT teacher FROM iterations")[1:] == [(f"run 1, round 1, step {n}",) for n in (4, 8)] + [("best",)]
    assert nslabels.status().promoted == "best" and nslabels.verify().ok
    assert rows("SELECT run, verdict, best, control FROM runs") == [(1, "not proven", "best", "control-1")]

    curve = rows("SELECT step, value FROM metrics WHERE model = 'student-1' AND metric = 'loss' AND run = 1")
    assert [step for step, _ in curve] == list(range(1, 13))
    board = EventAccumulator("board/run-1-round-1").Reload()
    assert np.allclose([(event.step, event.value) for event in board.Scalars("loss")], curve)
    assert rows("SELECT step FROM metrics WHERE model = 'student-1' AND metric = 'val_accuracy'") == [(4,), (8,), (12,)]

    shown = nslabels.report()
    assert shown.verdict.comparisons == result.comparisons and "<dt>Control" in shown.html
    # What a student in training wrote can be selected from and trained on like any other iteration.
    nslabels.query(iteration=3)
    later = nslabels.train("manifest.lance", steps=1)
    assert (later.architecture, later.recipe["color"]) == ("nsnet16", False)


def test_the_papers_recipe_has_fresh_growing_students(taught, monkeypatch):
    monkeypatch.setattr(run_module, "MIN_GAIN", -1)
    options = {"student": ["nsnet16", "nsnet32"], "ratio": [1, 3], "steps": 40, "batch_size": 16, "control": False}
    result = nslabels.run(paper=True, **options)
    assert rows("SELECT name, architecture, init, teacher, recipe ->> 'ratio' FROM models WHERE run = 1") == [
        ("student-1", "nsnet16", "scratch", "teacher", "1.0"),
        ("student-2", "nsnet32", "scratch", "student-1", "3.0"),
    ]
    assert rows("SELECT iteration, predicate, balance, factors FROM manifests") == [
        (iteration, "conf > 0.3", "130000", None) for iteration in (2, 3)
    ]
    assert recipe("student-2", "temperature") == ("1.0",) and result.control is None


def test_more_relabellings_and_rounds_compile_nothing_more(taught, monkeypatch):
    monkeypatch.setattr(Backend, "compiler", FastPath.COMPILED)
    graphs, compile = [], torch.compile
    monkeypatch.setattr(run_module, "MIN_GAIN", -1)

    def counting(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda network, **options: compile(network, backend=counting, **options))
    torch.compiler.reset()
    nslabels.run(rounds=2, relabels=3, compile=True, **QUICK)
    torch.compiler.reset()
    assert len(graphs) == 2  # one to train and one to label


def test_rounds_stop_when_the_gain_fades(taught):
    result = nslabels.run(rounds=3, control=False, **QUICK)
    assert result.best == "student-1" and any("stops after round 1 of 3" in note for note in result.notes)


def test_a_student_of_shuffled_labels_is_worse_and_teaches_no_one(taught, monkeypatch, capsys):
    real = data.pseudo_labeled_set

    def shuffled(*arguments):
        found = real(*arguments)
        monkeypatch.setattr(data, "pseudo_labeled_set", real)  # from here on it teaches itself the same
        return data.TrainSet(**vars(found) | {"targets": lambda some: np.roll(found.targets(some), 1, axis=1)})

    monkeypatch.setattr(data, "pseudo_labeled_set", shuffled)
    result = nslabels.run(rounds=2, relabels=2, steps=40, batch_size=16, ratio=15, name="best")
    assert (result.verdict, result.student) == ("worse", "student-1")
    assert rows("SELECT name FROM models WHERE promoted") == [("teacher",), ("best",)]
    assert rows("SELECT count(DISTINCT digest) FROM models WHERE promoted") == [(1,)]
    assert rows("SELECT avg((label = true_label)::INT) > 0.9 FROM latest") == [(True,)]
    assert nslabels.report().verdict.word == "worse"
    render.show("run", result, as_json=False, store=None)
    assert "Verdict: worse." in capsys.readouterr().out


def test_train_does_not_promote_a_student_that_is_proven_worse(taught):
    ids, truth = zip(*rows("SELECT id, true_label FROM latest ORDER BY id"), strict=True)
    store_iteration(ids, peaked([CLASSES.index(name) - 1 for name in truth], [0.99] * len(ids), 3), CLASSES)
    nslabels.query()
    result = nslabels.train("manifest.lance", model="nsnet16", steps=40, batch_size=16, ratio=15, color=False)
    assert not result.promoted and "does not become the next teacher" in result.notes[-1]
    assert nslabels.infer().teacher == "teacher"


@pytest.mark.parametrize(
    ("words", "expected"),
    [("better better", "better"), ("better not", "not proven"), ("better worse", "worse"), ("not", "not proven")],
)
def test_the_verdict_needs_both_comparisons(words, expected):
    right, wrong = np.ones(50, bool), np.zeros(50, bool)
    pairs = {"better": (wrong, right), "worse": (right, wrong), "not": (right, right)}
    assert stats.overall([stats.compare("a", pairs[w][0], "b", pairs[w][1]) for w in words.split()]) == expected


def test_calibration_error_by_hand():
    confs, right = np.array([0.95, 0.95, 0.55, 0.55], np.float32), np.array([True, False, True, True])
    assert stats.calibration_error(confs, right) == pytest.approx((0.45 + 0.45) / 2)


def test_a_run_passes_on_what_query_says_of_a_collapsed_teacher_once(taught):
    teacher = save_teacher("narrow", CLASSES, change=lambda network: network.head.fc.bias[0].fill_(40))
    result = nslabels.run(teacher=teacher, relabels=2, where="conf > 0.3", warm=True, control=False, **QUICK)
    assert sum("the teacher has collapsed" in note for note in result.notes) == 1
    assert sum("removed nothing" in note for note in result.notes) == 1
    with pytest.raises(NslabelsError, match="confidence quantiles"):
        nslabels.run(where="conf > 1", **QUICK)


@pytest.mark.parametrize("val", [True, False])
def test_foreign_images_are_left_out_only_where_there_are_many(taught, val):
    if not val:
        nslabels.add("val", as_="labeled")
    assert not any("foreign" in note for note in nslabels.run(control=False, **QUICK).notes)
    for number in range(40):
        write(
            f"static/{number}.png",
            Image.fromarray(np.random.default_rng(number).integers(256, size=(24, 24, 3), dtype="uint8")),
        )
    nslabels.add("static")
    result = nslabels.run(teacher="teacher", relabels=2, control=False, **QUICK)
    assert sum("out of distribution" in note for note in result.notes) == 1
    ((foreign, ours),) = rows("SELECT count_if(path LIKE '%static%'), count_if(path LIKE '%pool%') FROM manifest")
    assert foreign <= 2 and ours > 70


def test_no_control_or_fresh_student_starts_from_weights_that_saw_the_pool(taught):
    nslabels.run(control=False, **QUICK)
    nslabels.run(**QUICK)
    nslabels.run(**QUICK)
    nslabels.run(warm=False, **QUICK)
    assert rows("SELECT name, init, recipe ->> 'steps' FROM models WHERE run > 1") == [
        ("student-2", "student-1", "12"),
        ("control-1", "teacher", "24"),
        ("student-3", "student-2", "12"),
        ("control-2", "control-1", "12"),
        ("student-4", "scratch", "12"),
        ("control-3", "scratch", "12"),
    ]


def test_near_copies_of_test_images_are_not_trained_on(taught):
    for path in make_folder("test", dict.fromkeys(CLASSES, 3), seed=7).rglob("*.png"):
        Image.open(path).save(f"pool/copy-{path.parent.name}-{path.stem}.jpg", quality=95)
    nslabels.add("test", as_="test")
    nslabels.add("pool")
    nslabels.run(top_share=1, control=False, **QUICK)
    assert rows("SELECT count(*), count_if(path LIKE '%copy-%') FROM manifest") == [(90, 0)]


def test_a_correction_during_a_run_stops_nothing_and_counts_from_the_next_relabelling(taught, monkeypatch):
    monkeypatch.setattr(checkpoint, "REPORT_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", 0)

    def correct(path):
        nslabels.correct(pa.table({"path": [path], "label": ["blue"]}))

    def meddle(event):
        if isinstance(event, nslabels.Progress) and event.task == "Training" and event.done == 2 * 16:
            correct("pool/red/00.png")
        stop_at(6 * 16)(event)

    options = {"relabels": 3, "top_share": 1, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        nslabels.run(progress=meddle, **options)
    correct("pool/red/01.png")
    result = nslabels.run(**options)
    assert result.run == 1 and "Resuming after step 6 of 12." in result.notes
    assert rows("SELECT label FROM manifest WHERE path SIMILAR TO '.*red/0[01].png'") == [("blue",), ("blue",)]
    write("test/red/same.png", Path("pool/red/00.png").read_bytes())
    nslabels.add(make_folder("test", {"blue": 1}, seed=8), as_="test")
    assert [nslabels.eval(name, split="test").trained_on for name in ("teacher", "control-1")] == [0, 1]


def test_predicates_on_history_and_distance_work_and_an_empty_one_does_not_end_the_run(taught):
    nslabels.gc(1, yes=True)
    where = "flips = 0 AND distance < 1e6 AND iteration <> 4"
    result = nslabels.run(where=where, relabels=4, control=False, **QUICK)
    assert rows("SELECT iteration FROM manifests") == [(2,), (3,), (5,)]
    assert "Nothing in iteration 4 passes, so the last manifest serves again." in result.notes


def test_gc_of_a_stopped_runs_iterations_leaves_it_able_to_end(taught, monkeypatch):
    monkeypatch.setattr(checkpoint, "REPORT_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        nslabels.run(progress=stop_at(10 * 16), relabels=3, control=False, **QUICK)
    nslabels.gc(2, 3, 4, manifests=True, yes=True)
    assert nslabels.run(relabels=3, control=False, **QUICK).images == 30 and nslabels.verify().ok


def test_test_images_steer_nothing(taught):
    shutil.copytree("nslabels.db", "other.db")
    nslabels.add(make_folder("test", dict.fromkeys(CLASSES, 8), seed=7), as_="test", store="other.db")
    results = [nslabels.run(relabels=2, store=store, **QUICK) for store in ("nslabels.db", "other.db")]
    assert [result.split for result in results] == ["val", "test"]
    assert rows("SELECT name, digest FROM models") == rows("SELECT name, digest FROM models", store="other.db")


@pytest.mark.parametrize(("count", "held", "verdict"), [(6, 0, "not checked"), (50, 30, "not proven")])
def test_with_no_val_one_is_held_out_if_there_are_enough_labels(count, held, verdict):
    nslabels.add(make_folder("train", dict.fromkeys(CLASSES, count)), as_="labeled")
    nslabels.add(make_folder("pool", dict.fromkeys(CLASSES, 10), seed=1))
    result = nslabels.run(color=False, **QUICK)
    assert (nslabels.status().images["val"], result.images, result.verdict) == (held, held, verdict)
    assert any("nothing is checked" in note for note in result.notes) == (not held)


def test_val_is_not_held_out_of_what_the_starting_weights_have_learnt():
    nslabels.add(make_folder("train", dict.fromkeys(CLASSES, 50)), as_="labeled")
    nslabels.add(make_folder("pool", dict.fromkeys(CLASSES, 4), seed=1))
    nslabels.run(init=nslabels.train(model="nsnet16", steps=2).name, control=False, **QUICK)
    assert nslabels.status().images["val"] == 0


def test_with_no_labels_a_pretrained_teacher_needs_no_control(taught):
    shutil.copytree("nslabels.db/models/teacher", "outside")
    shutil.rmtree("nslabels.db")
    nslabels.add("pool")
    result = nslabels.run(teacher="outside", relabels=2, **QUICK)
    assert (result.best, result.control, result.verdict) == ("student-1", None, "not checked")


def test_two_stages_and_a_larger_last_one(taught):
    result = nslabels.run(two_stage=True, finetune_size=32, **QUICK)
    assert rows("SELECT name, init, recipe ->> 'pseudo_only', recipe ->> 'img_size' FROM models WHERE run = 1") == [
        ("pretrained-1", "teacher", "true", "24"),
        ("student-1", "pretrained-1", "false", "24"),
        ("student-2", "student-1", "false", "32"),
        ("control-1", "teacher", "false", "24"),
        ("control-2", "control-1", "false", "32"),
    ]
    assert (result.best, result.control, recipe("control-1", "steps")) == ("student-2", "control-2", ("14",))
    before, after = weights("student-1"), weights("student-2")
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert {"stem.0.weight", "stem.2.running_mean"} <= same and "stages.2.down.0.weight" not in same
    assert nslabels.report().verdict.comparisons[0].baseline == "teacher"


def test_a_budget_in_minutes_sets_the_steps(taught, monkeypatch):
    monkeypatch.setattr(budget, "seconds_per_step", lambda *_: 10.0)
    nslabels.run(minutes=5, batch_size=16, relabels=1, control=False)
    nslabels.run(minutes=10, batch_size=16, relabels=1, control=False)
    short, long = (int(recipe(name, "steps")[0]) for name in ("student-1", "student-2"))
    assert 20 <= short <= 30 and 28 <= long - short <= 32


def test_a_stopped_run_resumes_with_what_it_had_stored(taught, monkeypatch):
    monkeypatch.setattr(checkpoint, "REPORT_SECONDS", 0)
    shutil.copytree("nslabels.db", "unbroken.db")
    options = {"relabels": 3, "device": "cpu", **QUICK}
    nslabels.run(store="unbroken.db", **options)
    # With no checkpoint yet, then with one at a relabelling, and then with one between two.
    for seconds, step in ((60, 6), (0, 4), (0, 10)):
        monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", seconds)
        with pytest.raises(KeyboardInterrupt):
            nslabels.run(progress=stop_at(step * 16), **options)
    assert "Resuming after step 10 of 12." in nslabels.run(**options).notes
    for query in ("SELECT name, digest, manifests FROM models", "FROM metrics", "SELECT teacher FROM iterations"):
        assert rows(query) == rows(query, store="unbroken.db")
    assert not list(Path("nslabels.db/checkpoints").iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 0}, "--rounds must be at least 1"),
        ({"minutes": 1, "steps": 5}, "not both"),
        ({"name": "teacher"}, "never overwritten"),
        ({"student": "resnet81"}, "Unknown model"),
        ({"student": ["nsnet16"] * 3, "rounds": 2}, "for fewer rounds"),
        ({"teacher": "teacher", "model": "nsnet32"}, "leave out --teacher"),
        ({"where": "cnof > 0"}, '"cnof" not found'),
        ({"where": "label = true_label"}, "can't see true_label"),
        ({"weight": "label"}, "must be a number"),
        ({"ratio": [3, 0]}, "--ratio must be"),
        ({"balance": "even"}, "--balance must be"),
        ({"devices": 0}, "--devices must be"),
    ],
)
def test_bad_input_writes_nothing(taught, options, message):
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.run(**options)
    assert snapshot() == before


def test_each_option_reaches_the_models_that_its_group_names(taught):
    everyone = {"drop": 0.3, "drop_path": 0.05, "ops": 1, "cutout": 0.2, "weight_decay": 0.01, "smoothing": 0.2}
    nslabels.run(model="nsnet16", freeze=0.1, hard=True, **everyone, **QUICK)
    for name in ("teacher-1", "student-1", "control-1"):
        assert tuple(map(float, recipe(name, *everyone))) == tuple(everyone.values())
    assert [recipe(name, "freeze", "hard") for name in ("teacher-1", "student-1", "control-1")] == [
        ("0.0", "false"),
        ("0.1", "true"),
        ("0.1", "false"),
    ]


def test_the_control_has_the_students_noise_where_the_pool_changes_its_defaults(taught):
    for number in range(120):
        write(f"large/{number}.png", picture(number, (100, 100)))
    nslabels.add("large")
    nslabels.run(in_domain=False, balance="none", **QUICK)
    noise = ("min_crop", "shift", "cutout")
    assert recipe("control-1", *noise) == recipe("student-1", *noise) != recipe("teacher", *noise)


def test_val_is_scored_in_the_precision_that_was_asked_for(taught, monkeypatch):
    asked, real = [], train.evaluate_models
    monkeypatch.setattr(train, "evaluate_models", lambda *args: asked.append(args[4]) or real(*args))
    for precision in ("fp32", "bf16"):
        nslabels.train(steps=1, batch_size=4, precision=precision)
    assert asked == ["fp32", "bf16"]
