"""`export MODEL FILE.onnx`: one file that classifies images, checked against the stored model before it is written."""

import io
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

import nslabels
from nslabels import fs, thresholds
from nslabels.errors import NslabelsError, first_line, require
from nslabels.exchange.export import ExportedModel, Int8
from nslabels.io.decode import decode
from nslabels.limits import BadImage
from nslabels.options.exchange import ExportOptions
from nslabels.progress import Reporter
from nslabels.sources.entries import Entry
from nslabels.sources.entry_reader import EntryReader
from nslabels.store import Store
from nslabels.store.failures import Failure
from nslabels.store.images import Images
from nslabels.store.model_files import white_levels
from nslabels.store.reader import File, ImageReader, Reader
from nslabels.store.tables import Ids
from nslabels.vision import eval_sets, models, onnx_graph, onnx_int8, scoring
from nslabels.vision.eval_sets import EvalSet
from nslabels.vision.fast_paths import FP32_LIMIT, Rows, compare
from nslabels.vision.loaded_model import load_classifier
from nslabels.vision.loader import in_parallel
from nslabels.vision.models import Classifier
from nslabels.vision.preprocessing import Normalize

_CHECKED = 48  # images, for an fp32 file
_CALIBRATION = 64  # images, and then for the check of an int8 file:
_CHECKED_INT8 = 512
_FEWEST_FOR_INT8 = 100
_MAX_VAL = 5000
_CONFIDENT = 0.5
_FEWEST_CONFIDENT = 50  # with fewer, every label counts
_MAX_CHANGED = 0.02  # of the confident labels
_MAX_COST = 0.01  # of val accuracy


@dataclass(frozen=True)
class _Sample:
    """Images for the file to run on. They are decoded again for each pass, since they may be large."""

    files: Reader
    ids: Ids

    def __getitem__(self, part: slice) -> "_Sample":
        return _Sample(self.files, self.ids[part])

    def decoded(self, index: int) -> tuple[File, Image.Image] | Failure:
        (file,) = self.files.read(self.ids[index : index + 1])
        if isinstance(file, Failure):
            return file
        try:
            return file, decode(file.data, file.whites)
        except BadImage as error:
            return Failure(file.path, str(error), file.id)

    def readable(self) -> Iterator[tuple[File, Image.Image]]:
        found = map(self.decoded, range(len(self.ids)))
        return (each for each in found if not isinstance(each, Failure))


@dataclass(frozen=True)
class _Version:
    """A finished graph, with its answers and those that it should give."""

    model: onnx.ModelProto
    session: Any
    probs: Rows
    expected: Rows
    on_val: scoring.Predictions | None = None
    int8: Int8 | None = None


def export_model(options: ExportOptions, name: str | None, path: Path, draft: Path) -> ExportedModel:
    """Write a model to `draft`, which is to become `path`."""
    store = Store(options.store)
    reporter = Reporter(options.progress)
    classifier = load_classifier(store, name)
    whites = white_levels(store, name)
    val = None
    if options.int8 or options.min_precision or options.val_data is not None:
        val = eval_sets.validation(store, classifier, options.val_data, whites, reporter)
        val = val.take(np.sort(_shuffled(np.arange(len(val.ids)), _MAX_VAL)))
        if options.min_precision:
            thresholds.require_enough(len(val.ids), options.min_precision)
    sample = _own_images(store, val)
    require(
        not options.int8 or (sample and len(sample.ids) >= _FEWEST_FOR_INT8),
        f"--int8 needs at least {_FEWEST_FOR_INT8} of your images, to calibrate the file and check it, and there are "
        f"{len(sample.ids) if sample else 0}. Add some to the store, or name a labelled folder with --val-data.",
    )
    if sample is None:
        reporter.note(
            "None of your images is at hand, so the file is checked on generated ones. --val-data names some."
        )
        sample = _generated_images()

    job = _Export(classifier, sample, val, reporter)
    version = job.int8() if options.int8 else job.fp32
    threshold = None
    if val and options.min_precision:
        found = version.on_val or job.on_val(version.session)
        threshold = scoring.threshold_of(val, found, options.min_precision, reporter)

    record = models.record_of(store, classifier)
    metadata = {
        "classes": classifier.classes,
        "preprocessing": asdict(classifier.preprocessing),
        "white_levels": whites,
        "threshold": threshold and asdict(threshold),
    }
    properties = {key: json.dumps(value) for key, value in metadata.items() if value}
    # Any other model's name may be a local path.
    onnx.helper.set_model_props(version.model, properties | ({"name": record.name} if record else {}))
    version.model.producer_name = "nslabels"
    version.model.producer_version = nslabels.__version__
    version.model.doc_string = (
        f"An image classifier. `{onnx_graph.INPUT}` is uint8 RGB of shape (n, h, w, 3) and of any size. "
        f"`{onnx_graph.OUTPUT}` has a probability for each name in the metadata's JSON list `classes`."
    )
    fs.write(str(draft), version.model.SerializeToString())
    return ExportedModel(
        path=str(path),
        model=classifier.name,
        classes=len(classifier.classes),
        bytes=draft.stat().st_size,
        images=len(version.probs),
        agreement=float(np.mean(version.probs.argmax(1) == version.expected.argmax(1))),
        total_variation=compare(version.probs, version.expected, 1).distance or 0.0,
        latency_ms=job.latency_ms(version.session),
        int8=version.int8,
        threshold=threshold,
        usage=_usage(os.path.expanduser(options.destination), job.example.path),
        notes=reporter.notes,
    )


class _Export:
    """One model's conversion. `fp32` has passed its check by the time that this is made."""

    def __init__(self, classifier: Classifier, sample: _Sample, val: EvalSet | None, reporter: Reporter) -> None:
        self._classifier = classifier
        self._view = classifier.preprocessing
        self._sample = sample
        self._val = val
        self._reporter = reporter
        self.example, self._example_image = next(sample.readable())
        reporter.advance("Converting to ONNX", 0, None)
        self._network = onnx_graph.network_graph(classifier)
        self.fp32 = self._checked_fp32()

    def int8(self) -> _Version:
        """Return the fastest quantised version that stays within the limits."""
        count = min(_CALIBRATION, len(self._sample.ids) // 3)
        crops = [self._view.crop_one(image).numpy() for _, image in self._sample[:count].readable()]
        unseen = self._sample[count:]
        expected, _ = self._answers(self.fp32.session, unseen, "Running in fp32")
        readable = np.isfinite(expected).all(1)
        require(
            crops and len(crops) + readable.sum() >= _FEWEST_FOR_INT8,
            f"--int8 needs at least {_FEWEST_FOR_INT8} images that can be read. `nslabels verify` lists the others.",
        )
        expected = expected[readable]
        confident = expected.max(1) >= _CONFIDENT
        confident |= confident.sum() < _FEWEST_CONFIDENT
        has_val = bool(self._val and len(self._val.ids))
        if not has_val:
            self._reporter.note("There are no val images, so the int8 file is checked only by the labels it changes.")
        hits_before, val_images = self._hits(self.on_val(self.fp32.session)) if has_val else (0, 0)

        for quantised in onnx_int8.versions(self._network, np.stack(crops), self._reporter):
            model = onnx_graph.with_crop(quantised.network, self._view)
            session = onnx_graph.open_session(model)
            where = f"{quantised.int8_share:.0%} of the layers" if quantised.int8_share else "the weights alone"
            probs = self._answers(session, unseen, f"Trying int8 in {where}")[0][readable]
            differs = (probs.argmax(1) != expected.argmax(1)) | ~np.isfinite(probs).all(1)
            changed = int(differs[confident].sum())
            if changed > _MAX_CHANGED * confident.sum():
                self._reporter.note(
                    f"Int8 in {where} changes {changed:,} of {confident.sum():,} confident labels, and the limit is "
                    f"{_MAX_CHANGED:.0%}."
                )
                continue
            on_val = self.on_val(session) if has_val else None
            hits = self._hits(on_val)[0] if on_val else 0
            if hits_before - hits > _MAX_COST * val_images:
                self._reporter.note(
                    f"Int8 in {where} costs {100 * (hits_before - hits) / val_images:.1f} points on val "
                    f"({hits_before - hits:,} of {val_images:,} images), and the limit is {100 * _MAX_COST:g}."
                )
                continue
            figures = Int8(
                layers=quantised.int8_share,
                confident=int(confident.sum()),
                changed=changed,
                val_images=val_images,
                val_accuracy=hits / val_images if val_images else None,
                fp32_val_accuracy=hits_before / val_images if val_images else None,
                fp32_bytes=self.fp32.model.ByteSize(),
                fp32_latency_ms=self.latency_ms(self.fp32.session),
            )
            return _Version(model, session, probs, expected, on_val, figures)
        raise NslabelsError(
            f"{self._classifier.name} loses too much in int8, so nothing was written. {self._reporter.notes[-1]} "
            "Leave out --int8, or get a smaller model with `nslabels run --student`."
        )

    def on_val(self, session: Any) -> scoring.Predictions:
        assert self._val
        probs, failures = self._answers(session, _Sample(self._val.files, self._val.ids), "Scoring on val")
        return scoring.Predictions(np.array(self._classifier.classes, object)[probs.argmax(1)], probs.max(1), failures)

    def latency_ms(self, session: Any) -> float:
        return onnx_graph.latency_ms(session, np.asarray(self._example_image)[None])

    def _hits(self, found: scoring.Predictions) -> tuple[int, int]:
        """Return how many val images are right, and how many could be read."""
        assert self._val
        readable = np.isfinite(found.confs)
        return int((found.labels == self._val.truth)[readable].sum()), int(readable.sum())

    @torch.no_grad()
    def _checked_fp32(self) -> _Version:
        name = self._classifier.name
        model = onnx_graph.with_crop(self._network, self._view)
        stored = torch.nn.Sequential(Normalize(self._view), self._classifier.network, torch.nn.Softmax(1))
        feed = np.asarray(self._example_image)[None]
        try:
            session = onnx_graph.open_session(model)
            # Any batch size must work, and not only the one that was traced.
            batch = session.run(None, {onnx_graph.INPUT: np.concatenate([~feed, feed, feed[:, ::-1]])})[0]
        except Exception as error:  # onnxruntime's errors have no common base
            raise NslabelsError(f"onnxruntime can't run {name} as torch converted it: {first_line(error)}") from error

        found = []
        wanted = []
        unusual = []
        total = min(_CHECKED, len(self._sample.ids))
        for file, image in islice(self._sample.readable(), _CHECKED):
            found.append(session.run(None, {onnx_graph.INPUT: np.asarray(image)[None]})[0][0])
            wanted.append(stored(self._view.crop_one(image)[None]).numpy()[0])
            if not _pillow_suffices(file, image):
                unusual.append(file.path)
            self._reporter.advance("Checking the file", len(found), total)
        probs = np.stack(found)
        expected = np.stack(wanted)
        require(np.isfinite(expected).all(), f"{name} gives NaN or infinite outputs. Its weights are damaged.")
        for check in compare(probs, expected, FP32_LIMIT), compare(batch[1:2], probs[:1], FP32_LIMIT):
            require(not check.reason, f"The ONNX graph differs from {name}, so nothing was written: {check.reason}.")
        if unusual:
            self._reporter.note(
                f"Pillow's convert('RGB') gives another picture than the model trained on for {len(unusual)} of "
                f"{len(found)} images, such as {unusual[0]}. Before you call the file, put transparent images on "
                "white, apply a CMYK image's profile, and scale images deeper than 8 bits by its `white_levels`."
            )
        return _Version(model, session, probs, expected)

    def _answers(self, session: Any, sample: _Sample, task: str) -> tuple[Rows, list[Failure]]:
        """Return the file's probabilities for each image. They are NaN for one that can't be read."""

        def answer(index: int) -> Any:
            found = sample.decoded(index)
            if isinstance(found, Failure):
                return found
            return session.run(None, {onnx_graph.INPUT: np.asarray(found[1])[None]})[0][0]

        count = len(sample.ids)
        probs = np.full((count, len(self._classifier.classes)), np.nan, np.float32)
        failures = []
        for index, row in enumerate(in_parallel(answer, range(count))):
            if isinstance(row, Failure):
                failures.append(row)
            else:
                probs[index] = row
            self._reporter.advance(task, index + 1, count)
        return probs, failures


def _own_images(store: Store, val: EvalSet | None) -> _Sample | None:
    """Return some of the user's images in random order: from the store if it has enough, and never from test."""
    samples = []
    if store.exists and (images := Images(store)).count:
        for splits in ("'unlabeled', 'labeled'", "'unlabeled', 'labeled', 'val'"):
            ids = images.ids(f"split IN ({splits}) AND excluded IS NULL")
            samples.append(_Sample(ImageReader(images), _shuffled(ids, _CALIBRATION + _CHECKED_INT8)))
            if len(ids) >= _FEWEST_FOR_INT8:
                break
    if val:
        samples.append(_Sample(val.files, _shuffled(val.ids, _CALIBRATION + _CHECKED_INT8)))
    usable = [sample for sample in samples if next(sample.readable(), None)]
    return max(usable, key=lambda sample: min(len(sample.ids), _FEWEST_FOR_INT8), default=None)


def _shuffled(ids: Ids, most: int) -> Ids:
    return np.random.default_rng(0).choice(ids, min(most, len(ids)), replace=False)


def _generated_images() -> _Sample:
    """Return smooth random pictures of several shapes."""
    generator = np.random.default_rng(0)
    entries = []
    for width, height in generator.integers(100, 500, (16, 2)).tolist():
        colours: NDArray[np.uint8] = generator.integers(0, 256, (8, 8, 3), np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(colours).resize((width, height)).save(buffer, "BMP")
        entries.append(Entry("", None, buffer.getvalue()))
    return _Sample(EntryReader(entries, {}), np.arange(len(entries)))


def _pillow_suffices(file: File, image: Image.Image) -> bool:
    """Return whether the lines of `_usage` decode a file to this image."""
    try:
        return file.plain or ImageOps.exif_transpose(Image.open(io.BytesIO(file.data))).convert("RGB").tobytes() == (
            image.tobytes()
        )
    except (OSError, ValueError):
        return False


def _usage(model: str, example: str) -> str:
    """Return lines that run as they are, if the `example` image is a file on this machine."""
    photo = example if os.path.isfile(example) else "photo.jpg"
    photo = photo.removeprefix(os.path.join(os.getcwd(), ""))
    return "\n".join(
        [
            "import json, numpy as np, onnxruntime; from PIL import Image, ImageOps",
            f"model = onnxruntime.InferenceSession({model!r})",
            f"image = np.asarray(ImageOps.exif_transpose(Image.open({photo!r})).convert('RGB'))",
            f"probs = model.run(None, {{'{onnx_graph.INPUT}': image[None]}})[0][0]",
            "print(json.loads(model.get_modelmeta().custom_metadata_map['classes'])[probs.argmax()], probs.max())",
        ]
    )
