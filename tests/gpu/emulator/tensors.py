"""Tensors that say they are on a GPU, and whose bytes are on the CPU, where the emulator is.

Each storage is marked with its device. As on a real one, results are where their inputs were,
mixing devices is an error, and NumPy can't see in. New memory is full of NaN.
"""

import contextlib
import ctypes
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from emulator import build, shaders
from packmul._torch.parameter import PackedParameter

CPU = torch.device("cpu")
_FACTORIES = "empty zeros ones full arange tensor as_tensor rand randn randint eye"
_LIKES = "empty_like zeros_like ones_like full_like"
_MAY_MIX = (torch.ops.aten.copy_, torch.ops.aten.index, torch.ops.aten.index_put_)
_real_to = torch.Tensor.to
_real_wrapper = torch.Tensor._make_wrapper_subclass


def device_of(tensor):
    if isinstance(tensor, PackedParameter):
        return device_of(tensor.packed)
    real = torch._C.TensorBase.device.__get__(tensor)
    return real if real != CPU else getattr(tensor.untyped_storage(), "pretend", CPU)


def _mark(tensor, device):
    tensor.untyped_storage().pretend = device
    return tensor


def _complete(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return (
        torch.device(device.type, device.index or 0) if device.type in ("cuda", "mps") else device
    )


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device):
        ctx.origin = device_of(tensor)
        return _mark(_aligned(tensor.clone()), device)

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, ctx.origin), None


def _aligned(tensor):
    """As on a GPU, on a multiple of 256 bytes. The sanitizer still sees where it ends."""
    if tensor.data_ptr() % 256 == 0:
        return tensor
    address = ctypes.c_void_p()
    assert _C.posix_memalign(ctypes.byref(address), 256, ctypes.c_size_t(tensor.nbytes)) == 0
    memory = (ctypes.c_char * tensor.nbytes).from_address(address.value)
    memory.owner = _Allocation(address)
    flat = torch.frombuffer(memory, dtype=tensor.dtype).untyped_storage()
    return (
        _mark(tensor.new_empty(0), CPU).set_(flat, 0, tensor.shape, tensor.stride()).copy_(tensor)
    )


_C = ctypes.CDLL(None)


class _Allocation:
    def __init__(self, address):
        self._free = functools.partial(_C.free, address)

    def __del__(self):
        self._free()


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (device_of(args[0]), args[0].dtype)
    elif args and isinstance(args[0], int):
        args = (_complete(args[0]), *args[1:])
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    device = device and _complete(device)
    if device == torch.device("meta"):
        return _real_to(tensor, *args, **kwargs)
    moved = _real_to(tensor, dtype=dtype, memory_format=layout or torch.preserve_format, copy=copy)
    if device in (None, device_of(tensor)):
        return moved
    if isinstance(moved, PackedParameter):
        return moved._over(_to(moved.packed, device))
    return _Move.apply(moved, device)


def _wrapper(kind, *args, device, **kwargs):
    return _real_wrapper(kind, *args, device=device if device.type == "meta" else CPU, **kwargs)


def _factory(make):
    @functools.wraps(make)
    def made_there(*args, device=None, **kwargs):
        device = None if device is None else _complete(device)
        if device is None or device.type == "meta":
            return make(*args, device=device, **kwargs)
        kwargs.pop("pin_memory", None)
        wants_gradient = kwargs.pop("requires_grad", False)
        tensor = make(*args, device=CPU, **kwargs)
        return _to(tensor, device).requires_grad_(wants_gradient or tensor.requires_grad)

    return made_there


class _Placement(TorchDispatchMode):
    kept = None  # while a graph is captured, its memory

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(hasattr(kind, "quantized") for kind in types):
            return NotImplemented  # so that what a packed weight calls comes back here
        if func.namespace == "packmul":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = [device_of(t) for t in inputs if t.dim() > 0 or device_of(t) != CPU]
        if len(set(devices)) > 1 and func.overloadpacket not in _MAY_MIX:
            raise RuntimeError(f"{func}: expected all tensors to be on one device, not {devices}")
        if self.kept is not None and func is torch.ops.aten._local_scalar_dense.default:
            assert device_of(inputs[0]) == CPU, "a value was read back during a capture"
        result = func(*args, **kwargs)
        if func.overloadpacket in (torch.ops.aten.empty, torch.ops.aten.new_empty):
            result.untyped_storage().fill_(255)
        if devices and devices[0].type != "meta":
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor):
                    _mark(leaf, devices[0])
        if self.kept is not None:
            self.kept.append(result)
        return result


class _Event:
    """Emulated work is done as soon as it is queued."""

    def __init__(self, **_):
        self.record = self.synchronize = lambda: None


class _Graph:
    def replay(self):
        assert driver().emulator_replay() == 0


@contextlib.contextmanager
def _capture(graph):
    graph.memory = _Placement.kept = []
    driver().emulator_capture(True)
    try:
        yield
    finally:
        driver().emulator_capture(False)
        _Placement.kept = None


@functools.cache
def driver():
    library = ctypes.CDLL(build.runtime())
    library.emulator_last_stream.restype = ctypes.c_void_p
    return library


def stream_of(index):
    return 1000 + index


def _numpy(tensor, **options):
    if device_of(tensor) != CPU:
        raise TypeError(f"can't convert a tensor on {device_of(tensor)} to NumPy")
    return torch._C.TensorBase.numpy(tensor, **options)


@contextlib.contextmanager
def pretending(kind):
    """Within this, PyTorch has two devices of `kind` "cuda", or one of "mps"."""
    with pytest.MonkeyPatch.context() as patch:
        members = {
            "device": property(device_of),
            "is_cpu": property(lambda tensor: device_of(tensor) == CPU),
            "is_cuda": property(lambda tensor: device_of(tensor).type == "cuda"),
            "is_mps": property(lambda tensor: device_of(tensor).type == "mps"),
            "get_device": lambda tensor: -1 if tensor.is_cpu else device_of(tensor).index,
            "to": _to,
            "cpu": lambda tensor: _to(tensor, CPU),
            "numpy": _numpy,
            "_make_wrapper_subclass": staticmethod(_wrapper),
        }
        for name in ("new_empty", "new_zeros", "new_ones", "new_full"):
            members[name] = _factory(getattr(torch.Tensor, name))
        for name, member in members.items():
            patch.setattr(torch.Tensor, name, member)
        for name in f"{_FACTORIES} {_LIKES}".split():
            patch.setattr(torch, name, _factory(getattr(torch, name)))
        patch.setattr(getattr(torch, kind), "is_available", lambda: True)
        patch.setattr(getattr(torch, kind), "synchronize", lambda *_: None)
        patch.setattr(torch.mps, "compile_shader", shaders.compile_shader)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", stream_of, raising=False)
        patch.setattr(torch, "Event", _Event)
        patch.setattr(torch.cuda, "CUDAGraph", _Graph)
        patch.setattr(torch.cuda, "graph", _capture)
        with _Placement():
            yield
