"""Two pretend CUDA devices. Torch takes their tensors for real ones, and the values are computed on the CPU.

They refuse what a real GPU would refuse or get wrong by chance: tensors on mixed devices, memory that another stream
is still writing or may reuse, and TF32 in place of fp32. A copy to the host holds NaN until it is waited for. They
count each time that the host waits. They can't show speed, real compilation, NCCL or nvJPEG's own arithmetic.

Torch's private hooks are patched for good, so use this only in a process of its own.
"""

import itertools
import math
import sys
import threading
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.utils._device import _device_constructors

aten = torch.ops.aten
HOST = torch.device("cpu")
GPUS = 2
MEMORY = 8 << 30


class Ledger:
    """What has happened on the devices."""

    def __init__(self):
        self.clear()

    def clear(self):
        self.faults = []
        self.syncs = Counter()  # by the function of nslabels that made the host wait
        self.gpus = set()  # that have been given memory
        self.tuned_batches = set()  # the sizes that cuDNN would have searched for kernels for
        self.decoded = 0  # images, by nvJPEG
        self.resized = 0  # by the kernel
        self.replays = 0


ledger = Ledger()


class Fault(AssertionError):
    """It is also in the ledger, since a fallback may catch it."""

    def __init__(self, what):
        super().__init__(f"{what}, in {_caller()}")
        ledger.faults.append(str(self))


def _caller():
    frame = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("nslabels") and module != "nslabels.vision.hardware":
            return f"{module.rpartition('.')[2]}.{frame.f_code.co_name}"
        frame = frame.f_back
    return "no code of nslabels"


# Streams. Each write to memory gets a time, and a stream knows up to which time the host has waited for it.


class _ThreadState(threading.local):
    def __init__(self):
        self.gpu = 0
        self.streams = {}
        self.in_backward = False


_thread = _ThreadState()
_now = itertools.count(1).__next__


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _thread.gpu if index is None else index


class Stream:
    def __init__(self, device=None, priority=0):
        self.gpu = _index(device)
        self.finished = 0
        self.downloads = []  # (time, the host's tensor, its values)

    def synchronize(self, until=None):
        ledger.syncs[_caller()] += 1
        self.finish(until or _now())

    def finish(self, until):
        self.finished = max(self.finished, until)
        while self.downloads and self.downloads[0][0] <= until:
            _, target, values = self.downloads.pop(0)
            target.copy_(values)

    def record_event(self):
        time = _now()
        return SimpleNamespace(synchronize=lambda: self.synchronize(time))


_default_streams = [Stream(gpu) for gpu in range(GPUS)]


def current_stream(device=None):
    return _thread.streams.get(_index(device)) or _default_streams[_index(device)]


@contextmanager
def use_stream(stream):
    gpu, streams = _thread.gpu, _thread.streams
    _thread.gpu, _thread.streams = stream.gpu, streams | {stream.gpu: stream}
    try:
        yield
    finally:
        _thread.gpu, _thread.streams = gpu, streams


class _Memory:
    """What is known of one allocation."""

    def __init__(self, stream):
        self.streams = {stream}  # the allocator waits for these before it reuses the memory
        self.written_by(stream)

    def written_by(self, stream):
        self.writer, self.time = stream, _now()

    def read_by(self, stream):
        if stream is not self.writer and self.time > self.writer.finished:
            raise Fault("Missing stream sync: another stream may still be writing this tensor")
        if stream not in self.streams:
            raise Fault("Missing record_stream: this tensor's memory may be reused while it is read")


# Tensors

_COPIES = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
_NEED_VALUES = (aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default, aten.equal.default)
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_PRODUCTS = (*_CONVOLUTIONS, aten.mm.default, aten.addmm.default, aten.bmm.default)


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        gpu = torch.device("cuda", _index(device))
        if gpu.index >= GPUS:
            raise RuntimeError("CUDA error: invalid device ordinal")
        layout = values.shape, values.stride(), values.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=gpu, dispatch_device=True)
        self.values_on_host, self.gpu = values, gpu
        storage = values.untyped_storage()
        if not hasattr(storage, "pretend"):
            storage.pretend = _Memory(current_stream(gpu))
            ledger.gpus.add(gpu.index)
        return self

    @property
    def memory(self):
        return self.values_on_host.untyped_storage().pretend

    def record_stream(self, stream):
        self.memory.streams.add(stream)

    def data_ptr(self):
        return self.values_on_host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"GpuTensor({self.values_on_host}, {self.gpu})"

    def __deepcopy__(self, memo):
        copy = GpuTensor(self.values_on_host.clone(), self.gpu)
        is_parameter = isinstance(self, torch.nn.Parameter)
        memo[id(self)] = torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy
        return memo[id(self)]

    def __reduce_ex__(self, protocol):
        return self.values_on_host.detach().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.prim.device.default:
            # The autograd engine would ask the CUDA driver for the streams of a tensor that admits to being on a GPU.
            return HOST if _thread.in_backward else args[0].gpu
        return _run(op, args, dict(kwargs or {}))


def _map_tensors(function, value):
    """Torch's own `tree_map` would take most of the time of a test."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([_map_tensors(function, item) for item in value])
    return value


def _tensors_in(value):
    found = []
    _map_tensors(found.append, value)
    return found


def _run(op, args, kwargs):
    tensors = _tensors_in((args, list(kwargs.values())))
    on_gpu = [tensor for tensor in tensors if isinstance(tensor, GpuTensor)]
    stream = current_stream(on_gpu[0].gpu)
    if not op.is_view:
        _check(op, args, kwargs, tensors, on_gpu, stream)

    target = on_gpu[0].gpu
    if kwargs.get("device") is not None:
        target = target if _thread.in_backward else kwargs["device"]
        kwargs["device"] = HOST
    kwargs.pop("pin_memory", None)
    with torch.autocast("cpu", enabled=False):
        result = _compute(op, _map_tensors(_unwrap, args), {k: _map_tensors(_unwrap, v) for k, v in kwargs.items()})

    crosses = target.type == "cpu" or (op is aten.copy_.default and len(on_gpu) == 1)
    non_blocking = kwargs.get("non_blocking") or (op is aten.copy_.default and args[2:] == (True,))
    if op in _NEED_VALUES or (op in _COPIES and crosses and not non_blocking):
        stream.synchronize()
    elif op is aten._to_copy.default and crosses and result.is_floating_point():
        stream.downloads.append((_now(), result, result.clone()))
        result.fill_(math.nan)
    if target.type == "cpu":
        return result
    if op._schema.is_mutable:
        _note_writes(op, args, kwargs, stream)
    originals = {id(_unwrap(tensor)): tensor for tensor in tensors} if op._schema.is_mutable else {}
    return _map_tensors(lambda made: originals[id(made)] if id(made) in originals else GpuTensor(made, target), result)


def _compute(op, args, kwargs):
    half = args[0].dtype if op in _PRODUCTS and args[0].dtype in (torch.float16, torch.bfloat16) else None
    if half is None:
        return op(*args, **kwargs)
    # As tensor cores do it, with sums in fp32. A CPU's own half precision can be a hundred times slower.
    result = op(*_map_tensors(torch.Tensor.float, args), **kwargs)
    return _map_tensors(lambda tensor: tensor.to(half), result)


def _unwrap(value):
    return value.values_on_host if isinstance(value, GpuTensor) else value


def _check(op, args, kwargs, tensors, on_gpu, stream):
    exempt = []
    if op in _INDEXING and isinstance(args[0], GpuTensor):
        exempt = [index for index in args[1] if index is not None]
        if any(not isinstance(index, GpuTensor) or index.dtype == torch.bool for index in exempt):
            stream.synchronize()  # to copy the index, or to count the mask
    on_host = [t for t in tensors if not isinstance(t, GpuTensor) and t.ndim and not any(t is e for e in exempt)]
    mixed = on_host or len({tensor.gpu for tensor in on_gpu}) > 1
    if mixed and op not in _COPIES and not _thread.in_backward:
        raise Fault(f"Mixed devices in {op}")
    if kwargs.get("generator") is not None and kwargs["generator"].device.type != "cuda":
        raise Fault(f"A generator of the host in {op}")
    if op in _CONVOLUTIONS:
        if args[0].dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32":
            raise Fault("TF32 in place of fp32")
        if torch.backends.cudnn.benchmark:
            ledger.tuned_batches.add(len(args[0]))
    for tensor in on_gpu:
        tensor.memory.read_by(stream)


def _note_writes(op, args, kwargs, stream):
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    for argument in op._schema.arguments:
        if argument.alias_info and argument.alias_info.is_write:
            for tensor in _tensors_in(given.get(argument.name)):
                if not isinstance(tensor, GpuTensor):
                    continue
                tensor.memory.written_by(stream)
                values = tensor.values_on_host
                if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):  # as after `resize_`
                    with torch._C._DisableTorchDispatch(), torch.no_grad():
                        tensor.data = GpuTensor(values, tensor.gpu)


# nvJPEG, the resize kernel's launch, and torch.compile

_decoded = weakref.WeakValueDictionary()  # by address


def decode_jpegs(encoded, mode, device):
    """Stand in for nvJPEG: one bad file fails all, the images are planar, and the stream is waited for."""
    images = [GpuTensor(torch.ops.torchcodec_ns.decode_jpeg(data, mode).contiguous(), device) for data in encoded]
    _decoded.update({image.data_ptr(): image for image in images})
    ledger.decoded += len(images)
    current_stream(device).synchronize()
    return images


def launch_resize(plans, out, height, width, cubic, block):
    """Do what the kernel does with its plans. Triton's interpreter, which tests the kernel itself, is too slow here."""
    if out.gpu.index != _thread.gpu:
        raise Fault("A Triton launch for another GPU than the current one")
    stream = current_stream()
    for plan in plans.values_on_host.view(-1, 12).tolist():
        address, row, *layout, resized_height, resized_width, top, left = plan
        if address not in _decoded:
            raise Fault("The kernel reads an image that has been freed")
        _decoded[address].memory.read_by(stream)
        image = _decoded[address].values_on_host.as_strided(layout[:3], layout[3:])[None].float()
        mode = "bicubic" if cubic else "bilinear"
        resized = functional.interpolate(image, (resized_height, resized_width), mode=mode, antialias=True)[0]
        crop = resized[:, top : top + height, left : left + width]
        out.values_on_host[row] = crop.permute(1, 2, 0).round().clamp(0, 255)
        ledger.resized += 1
    out.memory.written_by(stream)


class _Kernel:
    def __getitem__(self, grid):
        return launch_resize


def compile_as_graph(network, **options):
    """Stand in for a CUDA graph in inference, whose output each call overwrites."""
    outputs = {}

    def replay(x):
        result = network(x)
        if result.requires_grad or options.get("mode") != "reduce-overhead":
            return result
        ledger.replays += 1
        return outputs.setdefault(result.shape, result).copy_(result)

    return replay


def _install_libraries():
    from torchcodec.decoders import _image_decoders

    from nslabels.vision import hardware, resize_kernel

    _image_decoders._decode_jpegs_cuda = lambda *arguments: decode_jpegs(*arguments)
    resize_kernel._crop = _Kernel()
    torch.compile = compile_as_graph
    hardware.Cuda.max_batch = 16  # or a CPU would have to compute a GPU's worth of padding


# Making torch believe it

_library = torch.library.Library("aten", "IMPL")


def _install_dispatch():
    torch._C._ensureCUDADeviceGuardSet()
    # Autograd sets up streams for the machine's accelerator, so that must be something other than CUDA.
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("stand_in", torch.cuda)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.backends.cudnn.enabled = False
    run_backward = torch.autograd._engine_run_backward

    def backward(*args, **kwargs):
        _thread.in_backward = True
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        finally:
            _thread.in_backward = False

    torch.autograd._engine_run_backward = backward

    def allocator(op):
        return lambda *args, device=None, pin_memory=None, **rest: GpuTensor(op(*args, device=HOST, **rest), device)

    with warnings.catch_warnings(action="ignore"):  # of replacing CUDA's kernels
        for op in (aten.empty.memory_format, aten.empty_strided.default):
            _library.impl(op, allocator(op), "CUDA")
        _library.impl("copy_", lambda *args: _run(aten.copy_.default, args, {}), "CUDA")

    def pin(tensor):
        ledger.gpus.add(_thread.gpu)
        return tensor.clone()

    def empty(*args, pin_memory=False, _empty=torch.empty, **rest):
        return pin(_empty(*args, **rest)) if pin_memory else _empty(*args, **rest)

    _device_constructors()  # which remembers the real `empty`, for `with torch.device(..)`
    torch.empty = empty
    torch.Tensor.pin_memory = pin


def _install_cuda_module():
    card = SimpleNamespace(name="Pretend GPU", major=9, minor=0, total_memory=MEMORY)
    replacements = {
        "Stream": Stream,
        "_lazy_init": lambda: None,
        "current_device": lambda: _thread.gpu,
        "current_stream": current_stream,
        "default_generators": (torch.default_generator,) * GPUS,
        "device_count": lambda: GPUS,
        "get_device_capability": lambda device=None: (card.major, card.minor),
        "get_device_properties": lambda device=None: card,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "is_available": lambda: True,
        "is_bf16_supported": lambda *args, **kwargs: True,
        "is_current_stream_capturing": lambda: False,
        "is_initialized": lambda: True,
        "manual_seed_all": lambda seed: None,
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "set_device": lambda device: setattr(_thread, "gpu", _index(device)),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "stream": use_stream,
    }
    for name, value in replacements.items():
        setattr(torch.cuda, name, value)


def install():
    _install_libraries()  # first, since they ask torch about CUDA as they are imported
    _install_dispatch()
    _install_cuda_module()
