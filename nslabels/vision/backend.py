"""The forms in which a network runs: plain, folded, in half precision, compiled, in OpenVINO. And which of them pay."""

import copy
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from nslabels.errors import require
from nslabels.progress import Reporter
from nslabels.vision import cpu_runtime
from nslabels.vision.device import DTYPES, autocast, forked_rng
from nslabels.vision.fast_paths import (
    FP32_LIMIT,
    HALF_LIMIT,
    Candidates,
    FastPath,
    Paths,
    compare,
    failure_reason,
    note_once,
    report_dropped,
)
from nslabels.vision.fuse_conv_bn import folded
from nslabels.vision.hardware import hardware, is_out_of_memory, power_of_two_below
from nslabels.vision.loader import workers
from nslabels.vision.preprocessing import Normalize, Preprocessing

Forward = Callable[[Tensor], Tensor]
COMPILING = "Compiling the model, which this job is long enough to repay."
CALLS_TO_REPLAY = 3  # torch runs a CUDA graph's code once, records it in the second call, and then replays it
_ONE_SHAPE_PATHS = frozenset({FastPath.COMPILED, FastPath.OPENVINO})
_NETWORK_PATHS = _ONE_SHAPE_PATHS | {FastPath.FOLDING, FastPath.HALF, FastPath.INT8}
_NEVER_COMPILE_BELOW = 500  # images
# Converting to OpenVINO takes two or three seconds, and saves a third to a half of torch's time on this many FLOPs.
_OPENVINO_FROM = 2e12
_MIN_FLOPS_A_PIXEL = 2e4  # a smaller network is no faster, since its time goes on moving memory


class Backend:
    """Runs a network for inference on one device, with any set of fast paths.

    Another way to run networks is one more `FastPath`, offered in `candidates` and built in `_build`. Unless the
    backend is `frozen`, torch reuses its compiled code for any later network of the same architecture, and a
    conversion to OpenVINO is not cached, since those weights will not come again.
    """

    def __init__(
        self,
        network: nn.Module,
        view: Preprocessing,
        device: torch.device,
        precision: str,
        reporter: Reporter,
        *,
        name: str,
        batch_size: int,
        head: Iterable[nn.Module] = (),
        frozen: bool = True,
    ) -> None:
        self._plain = nn.Sequential(Normalize(view).eval(), network)
        self._plain.training = False  # `eval` would change the caller's network
        self._network = network
        self._view = view
        self._device = device
        self._precision = precision
        self._reporter = reporter
        self._name = name
        self._batch_size = batch_size  # lower once the device has run out of memory
        self._frozen = frozen
        self._threads = torch.get_num_threads()  # asked for now, since a worker thread would give only its share
        self._workers = workers()
        in_head = {module for part in head for module in part.modules()}
        self._head_names = {name for name, module in self._plain.named_modules() if module in in_head}
        self._built: dict[Paths, Forward] = {}

    def candidates(self) -> Candidates:
        """Return the paths that cost next to nothing to set up, which are all but the `compiler`."""
        has_norms = any(isinstance(module, nn.BatchNorm2d) for module in self._plain.modules())
        (other_compiler,) = _ONE_SHAPE_PATHS - {self.compiler}
        return {
            FastPath.FOLDING: None if has_norms else "the model has no batch norm",
            FastPath.HALF: None if self._precision != "fp32" else "the precision is fp32",
            other_compiler: f"it is not used on {self._device.type}",
        }

    @property
    def compiler(self) -> FastPath:
        """The fastest way to run a network on this device, which takes time to set up."""
        return FastPath.OPENVINO if self._device.type == "cpu" else FastPath.COMPILED

    def repays_compiling(self, precision: str, total: int, remaining: int) -> bool:
        """Return whether the `compiler` pays for a job of `total` images, of which `remaining` are still to do."""
        if self.compiler is FastPath.OPENVINO:
            # It is quick to set up, so a resumed job goes on as it began.
            return total * max(self.rough_flops, _MIN_FLOPS_A_PIXEL * math.prod(self._view.size)) > _OPENVINO_FROM
        if remaining < _NEVER_COMPILE_BELOW:
            return False
        return worth_compiling(self._device, precision, self._flops * remaining, training=False)

    def why_not_int8(self, paths: Paths) -> str | None:
        """Return why int8 would not be faster than these paths are, if that is so."""
        if self._device.type != "cpu":
            return "it is only used on a CPU"
        return cpu_runtime.why_not_int8(self._network) or (None if FastPath.OPENVINO in paths else "it needs OpenVINO")

    @cached_property
    def rough_flops(self) -> float:
        """One image's FLOPs, within a factor of three for the usual networks. Counting them would cost a pass."""
        return sum(map(torch.numel, self._network.parameters())) * math.prod(self._view.size) / 100

    @cached_property
    def _flops(self) -> int:
        return count_flops(self._network, self._view.input_size)

    def run(self, paths: Paths, pixels: Tensor) -> Tensor:
        """Return the float32 outputs for (n, 3, h, w) pixels on the device, on the 0 to 255 scale."""
        while True:
            size = self._batch_size
            try:
                return torch.cat([self._run_batch(paths, some, size) for some in pixels.split(size)])
            except RuntimeError as error:  # leaving the handler frees what the attempt held
                if not is_out_of_memory(error):
                    raise
            require(size > 1, f"{self._device} has no room for {self._name} and even one image. Free some.")
            self._batch_size = size // 2
            note_once(self._reporter, f"{self._device} ran out of memory, so the batch is now {size // 2:,}.")

    def eager(self, paths: Paths) -> nn.Module:
        """Return a copy of the network on the device, which takes pixels on the 0 to 255 scale."""
        result: Any = folded(self._plain, self._view.size) if FastPath.FOLDING in paths else copy.deepcopy(self._plain)
        result.eval().requires_grad_(False)
        if FastPath.HALF in paths:
            for name, module in list(result.named_modules()):
                if name in self._head_names and isinstance(module, nn.Conv2d | nn.Linear):
                    result.set_submodule(name, _FullPrecision(module))
                elif type(module) in (nn.Conv2d, nn.Linear):
                    module.to(DTYPES[self._precision])  # or autocast converts the weights again for every batch
        on_device: nn.Module = result.to(self._device, memory_format=torch.channels_last)
        return on_device

    def _run_batch(self, paths: Paths, pixels: Tensor, size: int) -> Tensor:
        # A new shape would be compiled or tuned for again, so a short batch is filled up.
        count = len(pixels)
        if paths & _ONE_SHAPE_PATHS:
            wanted = size
        elif hardware(self._device).tunes_each_shape:
            wanted = size if count > size // 8 else size // 8  # two shapes, so that a few images stay cheap
        else:
            wanted = count
        if count < wanted:
            pixels = torch.cat([pixels, pixels.new_zeros(wanted - count, *pixels.shape[1:])])
        if FastPath.OPENVINO in paths:
            paths -= {FastPath.FOLDING}  # which it always does
        forward = self._forward(paths & _NETWORK_PATHS)
        with autocast(self._device, self._precision if FastPath.HALF in paths else "fp32"):
            outputs = forward(pixels.contiguous(memory_format=torch.channels_last))
        return outputs[:count].to(torch.float32, copy=True)  # a CUDA graph reuses its output

    def _forward(self, paths: Paths) -> Forward:
        """Return the network as built for these paths. Each holds a copy of the weights, so only two are kept."""
        forward = self._built.get(paths)
        if forward is None:
            forward = self._build(paths)
            self._built = dict(list(self._built.items())[-1:]) | {paths: forward}
        return forward

    @cached_property
    def _graph(self) -> Any:
        shape = self._batch_size, 3, *self._view.size
        return cpu_runtime.convert(_for_trial(self._plain), shape, keep=self._frozen)

    def _build(self, paths: Paths) -> Forward:
        if FastPath.OPENVINO in paths:
            precision = self._precision if FastPath.HALF in paths else "fp32"
            graph = cpu_runtime.quantized(self._graph) if FastPath.INT8 in paths else self._graph
            return cpu_runtime.Runner(graph, precision, self._threads, self._workers)
        if FastPath.COMPILED in paths:
            return _compile(self.eager(paths), frozen=self._frozen, graphs=True)
        if not paths and self._device.type == "cpu":
            return _for_trial(self._plain)
        return self.eager(paths)


class _FullPrecision(nn.Module):
    """Keeps the head out of half precision, whose few digits would make confidences tie."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            logits: Tensor = self.inner(x.float())
        return logits


def _for_trial(network: nn.Module) -> nn.Module:
    """Return the network, or a copy of it if a pass would change its statistics."""
    return copy.deepcopy(network).eval() if any(module.training for module in network.modules()) else network


def count_flops(network: nn.Module, shape: tuple[int, int, int]) -> int:
    """Return the cost of one image's forward pass."""
    counter = FlopCounterMode(display=False)
    with torch.enable_grad(), counter:
        _for_trial(network)(torch.zeros(1, *shape))
    return counter.get_total_flops()


def max_training_batch(network: nn.Module, shape: tuple[int, int, int], device: torch.device, precision: str) -> int:
    """Return the largest power of two of images whose activations fit in half of a device's own memory."""
    saved: dict[int, int] = {}

    def measure(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    network = _for_trial(network)
    weights = {parameter.data_ptr() for parameter in network.parameters()}
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
        network(torch.zeros(1, *shape))
    each_image = sum(size for address, size in saved.items() if address not in weights)
    if precision != "fp32":
        each_image //= 2
    # Besides each weight there are its gradient, AdamW's two moments and the moving average.
    fixed = 5 * sum(parameter.nbytes for parameter in network.parameters())
    memory = hardware(device).memory
    assert memory, "the host's memory is not the device's own"
    return power_of_two_below(max(0, memory - fixed) / 2 / max(1, each_image))


def worth_compiling(device: torch.device, precision: str, flops: float, *, training: bool) -> bool:
    """Return whether a job with so many forward FLOPs repays compiling. Unlike a clock, they keep runs repeatable."""
    return flops > hardware(device).compile_threshold(precision, training=training)


def _compile(network: nn.Module, *, frozen: bool, graphs: bool) -> Forward:
    """Return the network under torch.compile, which does its work in the first call. Make that on the main thread.

    With `graphs`, a GPU replays it as a CUDA graph, so each call overwrites the output of the one before.
    """
    # These take a second to import.
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    graphs = graphs and any(parameter.is_cuda for parameter in network.parameters())
    compiled: Forward = torch.compile(network, dynamic=False, mode="reduce-overhead" if graphs else None)
    shapes: set[torch.Size] = set()

    def forward(x: Tensor) -> Tensor:
        if graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if x.shape in shapes:
            return compiled(x)
        # Freezing packs the weights once, and fuses what follows a convolution into it. With torch's own random
        # numbers, dropout is the same as in eager code, so that the two can be compared.
        options: Any = inductor_config.patch(freezing=frozen, fallback_random=True)
        # The backward pass is compiled now too, so that it fails where there is a fallback.
        backward_now: Any = autograd_config.patch(force_non_lazy_backward_lowering=True)
        with options, backward_now:
            output = compiled(x)
        shapes.add(x.shape)
        return output

    return forward


class Compiled:
    """A classifier in training that runs compiled, or eagerly if that fails or gives other probabilities.

    The first calls run both ways with the same random numbers. Make them from the main thread.
    """

    def __init__(self, network: nn.Module, reporter: Reporter, *, frozen: bool, graphs: bool) -> None:
        self._network = network
        self._reporter = reporter
        self._forward = _compile(network, frozen=frozen, graphs=graphs)
        self._calls_to_check = CALLS_TO_REPLAY
        note_once(reporter, COMPILING)

    def __call__(self, x: Tensor) -> Tensor:
        if not self._calls_to_check:
            return self._forward(x)
        self._calls_to_check -= 1
        # Under DDP, a pass through the wrapper would be a collective.
        eager = copy.deepcopy(getattr(self._network, "module", self._network))
        with forked_rng(x.device), torch.no_grad():
            expected = _probabilities(eager(x))
        try:
            output = self._forward(x)
        except Exception as error:  # no C++ compiler, no Triton, or a model that can't be traced
            if is_out_of_memory(error):
                raise
            self._drop(failure_reason(error))
            return self._forward(x)
        limit = HALF_LIMIT if torch.is_autocast_enabled(x.device.type) else FP32_LIMIT
        if reason := compare(_probabilities(output), expected, limit).reason:
            self._drop(reason)
            return self._forward(x)
        return output

    def _drop(self, reason: str) -> None:
        report_dropped(self._reporter, FastPath.COMPILED, reason)
        self._forward = self._network
        self._calls_to_check = 0


def _probabilities(logits: Tensor) -> Any:
    return logits.detach().float().softmax(1).cpu().numpy()
