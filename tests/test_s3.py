"""The whole loop against moto's S3 server on loopback; or against your own, named in $NSLABELS_TEST_S3."""

import logging
import os
import shutil
import sys
import uuid
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
from moto.server import DomainDispatcherApplication, ThreadedMotoServer

import nslabels
from helpers import picture, rows, stop_at, write
from nslabels import NslabelsError, errors, fs, s3
from nslabels.cli import main
from nslabels.trainer import checkpoint

KEY, SECRET = "test-access-key", "test-secret-that-must-not-leak"
QUICK = {"steps": 4, "batch_size": 8, "device": "cpu"}


@pytest.fixture(scope="module")
def endpoint():
    if own := os.environ.get("NSLABELS_TEST_S3"):
        yield own
        return
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(endpoint, taught, monkeypatch):
    """Has the images of `taught`, and is where the default store goes."""
    name = f"b{uuid.uuid4().hex}"
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    for variable, value in {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "XDG_CACHE_HOME": str(taught / "cache"),
        "NSLABELS_STORE": f"s3://{name}/our store",
    }.items():
        monkeypatch.setenv(variable, value)
    client = boto3.client("s3", "us-east-1")
    client.create_bucket(Bucket=name)
    for path in Path().glob("*/*/0*.png"):
        client.put_object(Bucket=name, Key=f"our data/{path}", Body=path.read_bytes())
    return f"s3://{name}"


def test_the_whole_loop_with_the_store_and_the_images_on_s3(bucket, monkeypatch, capsys):
    for folder, split in (("train", "labeled"), ("val/", "val"), ("pool", None)):
        nslabels.add(f"{bucket}/our data/{folder}", as_=split)
    assert nslabels.add(f"{bucket}/our data/pool").known == 30
    assert rows("SELECT min(path) FROM images") == [(f"{bucket}/our data/pool/blue/00.png",)]
    nslabels.infer(teacher="nslabels.db/models/teacher", embeddings=True)
    same = "SELECT parse_path(path)[-3:], top_probs FROM latest WHERE path LIKE '%/0_.png' ORDER BY 1"
    for (ours, here), (theirs, there) in zip(rows(same), rows(same, store="nslabels.db"), strict=True):
        assert ours == theirs and here == pytest.approx(there, abs=1e-2)
    assert len(nslabels.similar(f"{bucket}/our data/pool/red/00.png", limit=3).images) == 3

    # A machine is pre-empted, and another carries on from the store alone.
    manifest = nslabels.query("conf > 0.3", balance=20, out=None).path
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "CHECKPOINT_SECONDS", 0)
        patch.setattr(checkpoint, "REPORT_SECONDS", 0)
        nslabels.train(manifest, progress=stop_at(16), **QUICK)
    student = nslabels.train(manifest, **QUICK)
    assert "Resuming after step 2 of 4." in student.notes and student.path == f"{bucket}/our store/models/student-1"
    next(Path("cache").rglob("model.safetensors")).write_bytes(b"a damaged copy")
    assert nslabels.eval("student-1", student.path).comparisons[0].difference == 0

    assert nslabels.run(teacher="student-1", relabels=2, name="best", **QUICK).path.startswith(bucket)
    Path("fixes.csv").write_text(f"path,label\n{bucket}/our data/pool/red/00.png,blue\n")
    assert nslabels.correct("fixes.csv").labeled == 1
    assert "data:image/webp" in nslabels.report().html
    nslabels.gc(1, manifests=True, idle=0, yes=True)
    assert not fs.items(f"{bucket}/our store/labels_1.lance") and nslabels.verify(images=True).ok

    monkeypatch.setattr(sys, "argv", ["nslabels", "status"])
    with pytest.raises(SystemExit, match="0"):
        main()
    said = "".join(capsys.readouterr())
    assert f"Store {bucket}/our store (format 3)" in said
    stored = [fs.read(f"{bucket}/our store/{item.name}") for item in fs.items(f"{bucket}/our store")]
    assert not any(word.encode() in data for word in (KEY, SECRET) for data in [*stored, said.encode()])


def test_a_local_store_follows_images_on_s3(bucket, monkeypatch):
    monkeypatch.setenv("NSLABELS_STORE", "new.db")
    Path("list.csv").write_text("path,label\nred/00.png,red\n./blue/00.png,blue\n")
    assert nslabels.add("list.csv", root=f"{bucket}/our data/val", as_="val").added == 2
    assert nslabels.add(f"{bucket}/our data/pool").added == 30
    fs.write(f"{bucket}/our data/pool/red/00.png", write("x.png", picture(7, (30, 30))).read_bytes())
    fs.remove_file(f"{bucket}/our data/pool/red/01.png")
    assert nslabels.infer(teacher="nslabels.db/models/teacher").failed == 2
    again = nslabels.add(f"{bucket}/our data/pool")
    assert (again.changed, again.gone) == (1, 1)
    shutil.move("new.db", "moved.db")
    assert nslabels.verify(images=True, store="moved.db").ok

    # An outage is not the images' fault.
    def outage(*_):
        raise OSError("AWS Error SLOW_DOWN")

    with monkeypatch.context() as patch, pytest.raises(NslabelsError, match=r"SLOW_DOWN.*again"):
        patch.setattr(s3, "read", outage)
        nslabels.infer(teacher="nslabels.db/models/teacher", store="moved.db")
    assert rows("FROM failures", store="moved.db") == []


def test_an_image_takes_one_request_and_throttling_is_waited_out(bucket, monkeypatch):
    requests = Counter()
    serve = DomainDispatcherApplication.__call__

    def throttling(app, request, respond):
        if request["PATH_INFO"].endswith(".png"):
            requests[request["PATH_INFO"]] += 1
            if request["PATH_INFO"].endswith("/03.png") and requests[request["PATH_INFO"]] <= 5:
                respond("503 Slow Down", [])
                return [b"<Error><Code>SlowDown</Code></Error>"]
        return serve(app, request, respond)

    if os.environ.get("NSLABELS_TEST_S3"):
        pytest.skip("it watches moto's server")
    monkeypatch.setattr(DomainDispatcherApplication, "__call__", throttling)
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "7")  # so that the listing has several pages
    assert nslabels.add(f"{bucket}/our data/val", as_="val", store="new.db").added == 30
    assert Counter(requests.values()) == {1: 27, 6: 3}
    requests.clear()
    assert nslabels.verify(images=True, store="new.db").ok and Counter(requests.values()) == {1: 27, 6: 3}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (lambda _: nslabels.status(store="s3://no-such-bucket/x"), "no bucket no-such-bucket"),
        (lambda _: nslabels.status(), "no store at s3://"),
        (lambda _: nslabels.status(store=f"s3://{KEY}:{SECRET}@bucket/x"), "no credentials"),
        (lambda _: nslabels.add(f"s3://bucket/x?secret={SECRET}"), "no credentials"),
        (lambda _: nslabels.add(f"https://me:{SECRET}@example.invalid/x"), "not https://"),
        (lambda _: nslabels.add(write("list.csv", f"path\ns3://me:{SECRET}@bucket/a.png".encode())), "no credentials"),
        (lambda bucket: nslabels.add(f"{bucket}/nothing"), "no image files"),
        (lambda bucket: nslabels.add("pool", store=f"{bucket}/our data"), "holds other files"),
        (lambda bucket: nslabels.query(store="nslabels.db", out=f"{bucket}/m.lance"), "on this machine"),
        (lambda bucket: nslabels.sql(f"FROM '{bucket}/x.csv'", store="nslabels.db"), "failed"),
    ],
)
def test_bad_addresses_get_a_message_without_the_secret(bucket, command, message):
    with pytest.raises(NslabelsError, match=message) as refusal:
        command(bucket)
    assert SECRET not in str(refusal.value)


def test_a_servers_reply_is_not_repeated(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    reply = '<?xml version="1.0"?>\n<Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>token:abc</Error>'
    assert errors.redacted(f"{SECRET} got 403: {reply}") == "$AWS_SECRET_ACCESS_KEY got 403: SignatureDoesNotMatch"
