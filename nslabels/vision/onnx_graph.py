"""A classifier as one ONNX graph: uint8 RGB images of any size go in, and probabilities come out."""

import os
import time
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from nslabels.errors import NslabelsError, first_line, require
from nslabels.vision.libraries import quiet_libraries
from nslabels.vision.models import Classifier
from nslabels.vision.preprocessing import CENTER_FLOOR, LONGEST_RESIZE, Normalize, Preprocessing

INPUT = "images"
OUTPUT = "probs"
PIXELS = "pixels"  # between the crop and the network: float (n, 3, h, w), on the 0 to 255 scale
_OPSET = 18  # the first whose Resize can antialias
_IR_VERSION = 8  # the oldest that has this opset, so that old runtimes load the file too
_MAX_BYTES = 2_000_000_000  # protobuf can't hold more in one file
_TIMED_CALLS = 11


def runtime() -> Any:
    """Return the module `onnxruntime`, which would otherwise send usage data to its maker."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def open_session(model: onnx.ModelProto) -> Any:
    """Return a session that runs each call on the calling thread alone. Several threads may share it."""
    options = runtime().SessionOptions()
    options.intra_op_num_threads = 1
    return runtime().InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def latency_ms(session: Any, batch: np.ndarray) -> float:
    """Return the median time of a call. It is this thread's CPU time, so that a busy machine hardly changes it."""
    feed = {session.get_inputs()[0].name: batch}
    seconds = []
    for _ in range(_TIMED_CALLS):
        start = time.thread_time()
        session.run(None, feed)
        seconds.append(time.thread_time() - start)
    return 1000 * float(np.median(seconds))


def network_graph(classifier: Classifier) -> onnx.ModelProto:
    """Return the graph from `PIXELS` to `OUTPUT`: normalisation, the network and the softmax."""
    size = sum(tensor.nbytes for tensor in classifier.network.state_dict().values())
    require(
        size <= _MAX_BYTES,
        f"{classifier.name} takes {size / 1e9:.1f} GB, and one ONNX file holds 2 GB. "
        "Distil it into a smaller network with `nslabels run --student`.",
    )
    module = nn.Sequential(Normalize(classifier.preprocessing), classifier.network, nn.Softmax(1)).eval()
    example = torch.zeros(2, 3, *classifier.preprocessing.size)  # a batch of one would fix the size
    try:
        with quiet_libraries(), torch.no_grad():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[PIXELS],
                output_names=[OUTPUT],
                dynamic_shapes=[{0: "n"}],
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise NslabelsError(
            f"torch can't convert {classifier.name} to ONNX: {cause.rstrip('.')}. "
            "Distil it into another architecture with `nslabels run --student`."
        ) from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    _remove_annotations(model)
    model.ir_version = _IR_VERSION
    return model


def with_crop(network: onnx.ModelProto, view: Preprocessing) -> onnx.ModelProto:
    """Return the whole graph, from `INPUT` to `OUTPUT`."""
    model = onnx.compose.merge_models(crop_graph(view), network, [(PIXELS, PIXELS)], name="classifier", doc_string="")
    _remove_annotations(model)
    return model


def crop_graph(view: Preprocessing) -> onnx.ModelProto:
    """Return the graph from `INPUT` to `PIXELS`, which does what `Preprocessing.crop` does."""
    op = _Builder()
    size = np.array(view.size, np.float64)
    axes = np.array([1, 2])

    def whole(values: str) -> str:
        return op("Cast", values, to=onnx.TensorProto.INT64)

    def window(images: str, start: str, length: str | np.ndarray) -> str:
        return op("Slice", images, whole(start), whole(op("Add", start, length)), axes)

    images = INPUT
    sides = op("Cast", op("Shape", images, start=1, end=3), to=onnx.TensorProto.DOUBLE)
    if view.crop_mode not in ("squash", "border"):
        # A sliver would be blown up to gigabytes, nearly all of it to be cropped away.
        excess = op("Div", _resized(op, view, sides), size * LONGEST_RESIZE)
        kept = op("Ceil", op("Div", sides, excess))
        kept = op("Where", op("Greater", excess, 2.0), whole(kept), whole(sides))
        kept = op("Cast", kept, to=onnx.TensorProto.DOUBLE)
        images = window(images, op("Div", op("Sub", sides, kept), 2.0), kept)
        sides = kept

    resized = _resized(op, view, sides)
    shape = op("Concat", op("Shape", images, end=1), whole(resized), np.array([3]), axis=0)
    # These are Pillow's filters.
    mode = "cubic" if view.interpolation == "bicubic" else "linear"
    images = op("Resize", images, "", "", shape, mode=mode, antialias=1, cubic_coeff_a=-0.5, exclude_outside=1)
    margin = op("Div", op("Sub", resized, size), 2.0)
    corner = op("Max", op("Floor" if view.crop_mode == CENTER_FLOOR else "Round", margin), 0.0)
    images = op("Cast", window(images, corner, size), to=onnx.TensorProto.FLOAT)

    if view.crop_mode == "border" or view.crop_pct > 1:
        fill = np.array(view.fill, np.float32)  # Pad takes one value for all channels
        lacking = op("Max", op("Neg", margin), 0.0)
        pads = whole(op("Concat", op("Floor", lacking), op("Ceil", lacking), axis=0))
        images = op("Add", op("Pad", op("Sub", images, fill), pads, "", axes), fill)
    images = op("Reshape", images, np.array([0, *view.size, 3]))  # which tells runtimes that the size is fixed
    op.nodes.append(onnx.helper.make_node("Transpose", [images], [PIXELS], perm=[0, 3, 1, 2]))

    graph = onnx.helper.make_graph(
        op.nodes,
        "crop",
        [onnx.helper.make_tensor_value_info(INPUT, onnx.TensorProto.UINT8, ["n", "h", "w", 3])],
        [onnx.helper.make_tensor_value_info(PIXELS, onnx.TensorProto.FLOAT, ["n", 3, *view.size])],
        op.constants,
    )
    return onnx.helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", _OPSET)])


def _resized(op: "_Builder", view: Preprocessing, sides: str) -> str:
    """Return `Preprocessing.resized` of a height and width. They are doubles, so that they round as in Python."""
    target = np.array(view.scale_size, np.float64)
    if view.crop_mode == "squash":
        return op("Identity", target)
    if view.crop_mode != "border" and target[0] == target[1]:
        return op("Floor", op("Div", op("Mul", target, sides), op("ReduceMin", sides)))
    ratio = op("ReduceMax" if view.crop_mode == "border" else "ReduceMin", op("Div", sides, target))
    return op("Max", op("Round", op("Div", sides, ratio)), 1.0)


class _Builder:
    """Collects a graph's nodes. An input is the name of a value, or else a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: str | float | np.ndarray, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"crop_{operator}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [output], output, **attributes))
        return output

    def _constant(self, value: float | np.ndarray) -> str:
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), f"crop_constant_{len(self.constants)}"))
        return self.constants[-1].name


def _remove_annotations(message: Any) -> None:
    """Remove all notes from a part of a model. torch puts stack traces in them, which hold this machine's paths."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _remove_annotations(part)
