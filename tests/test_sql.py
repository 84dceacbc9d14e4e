import json
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nslabels
from helpers import add_tiny, peaked, rows, snapshot, store_iteration
from nslabels import NslabelsError
from nslabels.cli import main
from nslabels.relations import sandbox
from nslabels.relations.definitions import RELATIONS, define_relations
from nslabels.relations.views import Views
from nslabels.store import Store
from nslabels.store.connection import connect
from nslabels.store.images import Images

LABELS = "iteration id path split label label_id conf margin entropy top_ids top_probs prev_label prev_conf flips"


@pytest.mark.parametrize(
    ("relation", "columns"),
    [
        ("images", "id path split true_label hash"),
        ("labels", LABELS + " distance true_label"),
        ("latest", LABELS + " distance true_label"),
        ("drift(1, 1)", "id path label_a label_b conf_a conf_b flipped tv"),
        ("manifest", "id path label conf repeats weight"),
        ("classes", "label_id label labeled"),
        ("decisions", "decision batch created command action id path hash label value undoes undone"),
        ("iterations", "iteration complete teacher"),
        ("models", "name architecture init"),
        ("manifests", "manifest iteration predicate"),
    ],
)
def test_relations_have_their_columns(taught, relation, columns):
    nslabels.query()
    table = nslabels.sql(f"FROM {relation}")
    assert table.column_names[: len(columns.split())] == columns.split()
    assert len(table)


def test_relations_are_empty_before_there_is_anything_in_them():
    add_tiny([0])
    for relation in ("labels", "latest", "classes", "iterations", "models", "manifests", "failures", "decisions"):
        assert rows(f"FROM {relation}") == []
    with pytest.raises(NslabelsError, match="no manifest"):
        nslabels.sql("FROM images, manifest")


def test_show_tables_pivot_and_a_column_called_manifest(taught):
    assert {name for (name,) in rows("SHOW TABLES")} >= set(RELATIONS) - {"drift", "manifest"}
    assert nslabels.sql("PIVOT latest ON split USING count(*) GROUP BY label").column_names == [
        "label",
        "unlabeled",
        "val",
    ]
    assert rows("SELECT name, manifest FROM models") == [("teacher", None)]


iterations = st.tuples(
    st.lists(st.sampled_from("abcdef"), min_size=2, unique=True),
    st.integers(1, 6),
    st.just(list(range(8))) | st.lists(st.integers(0, 7), min_size=1, unique=True).map(sorted),
)


@settings(max_examples=25)
@given(iterations, iterations)
def test_drift_equals_numpy(first, second):
    rng, dense = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as store:
        add_tiny(range(8), store=store)
        for classes, top_k, ids in (first, second):
            top_k, probs = min(top_k, len(classes)), rng.dirichlet(np.ones(len(classes)), len(ids))
            store_iteration(ids, probs, classes, top_k, store)
            dense.append({})
            for image, row in zip(ids, probs, strict=True):
                rest = np.argsort(-row)[top_k:]
                row[rest] = row[rest].sum() / max(len(rest), 1)
                dense[-1][image] = dict(zip(classes, row, strict=True))
        found = rows("SELECT id, label_a, label_b, flipped, tv FROM drift(1, 2) ORDER BY id", store=store)

    assert [row[0] for row in found] == sorted(dense[0].keys() & dense[1].keys())
    for image, label_a, label_b, flipped, tv in found:
        a, b = dense[0][image], dense[1][image]
        assert (label_a, label_b, flipped) == (max(a, key=a.get), max(b, key=b.get), label_a != label_b)
        assert tv == pytest.approx(sum(abs(a.get(c, 0) - b.get(c, 0)) for c in "abcdef") / 2, abs=1e-6)


def plan(statement):
    with connect() as db:
        define_relations(Views(db, Images(Store.open()), statement), statement)
        return db.execute(f"EXPLAIN {statement}").fetchall()[0][1].lower()


def test_statements_join_only_what_they_use():
    add_tiny(range(4))
    for ids in ([0, 1, 2], [0, 1, 2], [1, 2, 3]):
        store_iteration(ids, peaked([0, 1, 0], [0.9] * 3, 2), ["a", "b"])
    assert "join" not in plan("SELECT label, count(*) FROM latest WHERE conf > 0.3 GROUP BY ALL")
    assert (
        plan("SELECT id FROM latest ANTI JOIN range(2) t(id) USING (id) ORDER BY conf LIMIT 1").count("hash join") == 1
    )
    for reader in ("SELECT path FROM latest", "FROM latest", "SELECT l.* FROM latest l", "SELECT #3 FROM latest"):
        assert "hash join" in plan(reader)
    with pytest.raises(NslabelsError, match="To read whole rows"):
        nslabels.sql("SELECT l FROM latest l")
    assert rows("SELECT l FROM (SELECT * FROM latest) l LIMIT 1")[0][0]["path"] == "tiny#1"
    aligned, shifted = (plan(f"SELECT count(*) FROM drift({pair}) WHERE flipped") for pair in ("1, 2", "2, 3"))
    assert "positional" in aligned and "hash join" not in aligned and "top_probs" not in aligned
    assert "positional" not in shifted


def test_class_names_stay_text():
    classes = ["it's", '"; DROP VIEW images; --', "猫", "NULL", "007"]
    add_tiny(range(5))
    store_iteration(range(5), peaked(range(5), [0.9] * 5, 5), classes)
    nslabels.query(balance=2)
    assert [name for (name,) in rows("SELECT label FROM manifest ORDER BY id")] == classes


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("SELEC 1", "syntax error"),
        ("SELECT cnof FROM labels", '"cnof" not found'),
        ("FROM lables", "The relations are: images, labels"),
        ("FROM drift(1, 9)", "no complete iteration 9. The store has: 1"),
        ("", "exactly one"),
        ("SELECT 1; SELECT 2", "exactly one"),
        ("DROP VIEW images", "only reads"),
        ("COPY images TO 'out.csv'", "only reads"),
        ("SET enable_external_access = true", "only reads"),
        ("FROM read_text('pool/red/00.png')", "disabled"),
    ],
)
def test_bad_statements_change_nothing(taught, statement, message):
    before = snapshot()
    with pytest.raises(NslabelsError, match=message):
        nslabels.sql(statement)
    assert snapshot() == before


ENDLESS = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r)"


def printed(monkeypatch, capsys, *words):
    monkeypatch.setattr(sys, "argv", ["nslabels", *words])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert not stopped.value.code
    return capsys.readouterr().out


def test_endless_sql_is_refused_wherever_it_is_given(taught, monkeypatch):
    monkeypatch.setenv("NSLABELS_SQL_SECONDS", "0.3")
    count = f"{ENDLESS} SELECT count(*) FROM r"
    before = snapshot()
    for command in (
        lambda: nslabels.sql(count),
        lambda: nslabels.query(f"id < ({count})"),
        lambda: nslabels.query(weight=f"({count})"),
        lambda: nslabels.show(f"id < ({count})"),
        lambda: nslabels.export(f"{ENDLESS} FROM r", "rows.parquet"),
    ):
        with pytest.raises(NslabelsError, match=r"was stopped after .* NSLABELS_SQL_SECONDS"):
            command()
    assert snapshot() == before


@pytest.mark.parametrize("statement", ["FROM range(1000000000000)", "SELECT list(range) FROM range(1000000000000)"])
def test_huge_sql_is_refused(monkeypatch, statement):
    add_tiny([0])
    monkeypatch.setenv("NSLABELS_SQL_GB", "0.05")
    with pytest.raises(NslabelsError, match=r"needs more than .* NSLABELS_SQL_GB"):
        nslabels.sql(statement)


def test_the_command_streams_its_rows(monkeypatch, capsys):
    add_tiny([0])
    assert "(200 of more than 100,000 rows" in printed(monkeypatch, capsys, "sql", "FROM range(1000000000000)")
    assert "(200 of 40,000 rows" in printed(monkeypatch, capsys, "sql", "FROM range(40000)")
    rows = json.loads(printed(monkeypatch, capsys, "sql", "FROM range(40000)", "--json"))["rows"]
    assert rows == [{"range": number} for number in range(40_000)]
    assert printed(monkeypatch, capsys, "sql", "FROM range(0)", "--format", "json") == "[]\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_statement(monkeypatch, number):
    add_tiny([0])
    monkeypatch.setenv("NSLABELS_SQL_SECONDS", "1000")
    statement = f"{ENDLESS} SELECT n FROM r WHERE n < 0"
    # It says when the statement is about to run, and takes Ctrl-C even if the tests were started in the background.
    program = """if True:
        import signal, threading, nslabels.cli, nslabels.relations.sql as sql
        signal.signal(signal.SIGINT, signal.default_int_handler)
        define = sql.define_relations
        sql.define_relations = lambda *given: (define(*given), threading.Timer(0.3, print, ["running"]).start())
        nslabels.cli.script()"""
    words = [sys.executable, "-uc", program, "sql", statement, "--format", "csv"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        try:
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, errors) == (128 + number, b"")


def test_sigterm_ends_a_process_that_is_stuck_in_native_code():
    program = """if True:
        import hashlib, os, signal, threading
        from nslabels import signals
        signals._NOTICE_SECONDS = 0.1
        signals.own_process()
        signal.signal(signal.SIGTERM, signals.exit_by_exception)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 128 + signal.SIGTERM


def test_control_codes_in_names_never_reach_the_terminal(monkeypatch, capsys):
    name = "a\x1b[2J\x9b\r"
    add_tiny(range(2), location=name)
    for _ in range(2):
        store_iteration(range(2), peaked([0, 1], [0.9] * 2, 2), [name, "b"])
    for words in (
        ["query", f"label <> '{name}x'", "--dry-run"],
        ["query", f"label <> '{name}x'", "--explain"],
        ["classes"],
        ["drift", "1", "2"],
        ["show", "--out", f"{name}.html"],
        ["sql", "FROM latest"],
        ["sql", "FROM latest", "--json"],
    ):
        text = printed(monkeypatch, capsys, *words)
        assert "[2J" in text and not set(text) & set("\x1b\x9b\r"), words
    assert name in printed(monkeypatch, capsys, "sql", "FROM latest", "--format", "csv")  # which is data


def test_a_large_sort_spills_and_a_median_gets_the_memory_that_it_needs(monkeypatch):
    add_tiny(range(1))
    monkeypatch.setattr(sandbox, "working_memory", lambda: 24 << 20)
    numbers = "SELECT hash(range) AS n FROM range(4000000)"  # 32 MB
    assert nslabels.export(f"{numbers} ORDER BY n", "sorted.parquet").rows == 4_000_000
    assert rows(f"SELECT median(n) > 0 FROM ({numbers})") == [(True,)]
    assert rows("SELECT current_setting('memory_limit')") == [("24.0 MiB",)]
