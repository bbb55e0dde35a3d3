"""A device that is not the CPU, for testing device code on a machine without a GPU.

Importing this module registers the device with torch, which cannot be undone, and makes each run
choose it. So only a child process may import it.

A tensor on the device wraps a tensor on the host, which does the computing. As on a GPU:

- an operation on tensors of both devices is an error;
- the device has its own random generator;
- a copy to pinned memory with `non_blocking` arrives only once the host has waited for the device;
- pinned memory is rounded up to a power of two, and is held while a copy from it may be under way.

Each wait for the device is listed in `waits`. Host memory that holds the device's values comes from
NumPy, so `tracemalloc` counts that memory and not the device's own.

It has no streams and no kernels of its own, and DDP's reducer does not run on it.
"""

import secrets
import sys
import traceback
import types
from pathlib import Path

import numpy as np
import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils, _pytree, backend_registration

from onward.backends.torch import devices, tensors
from onward.checkpoints.snapshot import Snapshots

aten = torch.ops.aten

waits = []  # What made the host wait for the device, and where.
faults = []  # What a GPU would refuse or hang on. The run's checks would swallow a mere error.

_arriving = []  # The target and the values of each copy to the host that is under way.
_leaving = []  # The pinned memory of each copy to the device that is under way.
_pinned = {}  # The size of each pinned block by its address. Like torch, this never unpins one.

_HOLDS_LOCK = "a wait that holds the interpreter's lock"
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def _described(what):
    """With the innermost line that is not torch's or this file's."""
    ours = (str(Path(torch.__file__).parent), __file__)
    frames = [each for each in traceback.extract_stack() if not each.filename.startswith(ours)]
    if not frames:
        return what
    return f"{what} in {frames[-1].name} at {Path(frames[-1].filename).name}:{frames[-1].lineno}"


def _wait(what):
    waits.append(_described(what))
    for target, values in _arriving:
        target.detach().copy_(values)
    _arriving.clear()
    _leaving.clear()


def _refuse(what):
    faults.append(_described(what))
    raise RuntimeError(faults[-1])


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is for a GPU."""

    default_generators = (torch.Generator().manual_seed(secrets.randbits(32)),)

    def init(self):
        """The generator exists from the start."""

    def current_stream(self, device=None):
        return types.SimpleNamespace(synchronize=lambda: _wait("synchronize"))

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("standin", _Module())
DEVICE = torch.device("standin", 0)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        x = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout)
        x.inner = inner
        return x

    # With these two, `Module.to` keeps each parameter's identity, as it does for a GPU.
    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(held, *_):
        return DeviceTensor(held["inner"])

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = isinstance(self, torch.nn.Parameter)
        return copy

    def __repr__(self):
        return f"DeviceTensor({self.inner})"

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        _refuse(_HOLDS_LOCK if force else "`numpy` of a device tensor")

    def item(self):
        """Paddle's `item` holds the lock, so code that serves both frameworks must not call it."""
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.startswith("onward.") and not caller.startswith("onward.backends.torch."):
            _refuse(_HOLDS_LOCK)
        return super().item()

    @classmethod
    def __torch_dispatch__(cls, operation, classes, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if operation is aten.copy_.default:
            return _copy(*arguments, **keywords)
        if keywords.get("device") == torch.device("cpu"):
            return _with_result_on_host(operation, arguments, keywords)
        _check_devices(operation, arguments, keywords)
        if _depends_on_values(operation, arguments):
            _wait(str(operation))
        return _computed(operation, arguments, keywords)


def _inner(x):
    return x.inner if isinstance(x, DeviceTensor) else x


def _is_on_host(x):
    return isinstance(x, torch.Tensor) and not isinstance(x, DeviceTensor)


def _check_devices(operation, arguments, keywords):
    """A GPU takes a single number from the host, and indices, which it copies with a wait."""
    if operation.overloadpacket in _INDEXING and not _is_on_host(arguments[0]):
        if any(map(_is_on_host, arguments[1])):
            _wait("indices from the host")
        arguments = (arguments[0], *arguments[2:])
    written = _pytree.tree_leaves(arguments[0]) if operation._schema.is_mutable else []
    takes_numbers = operation.overloadpacket not in (aten.stack, aten.cat)
    for x in filter(_is_on_host, _pytree.tree_leaves((arguments, keywords))):
        if x.ndim or not takes_numbers or any(x is each for each in written):
            _refuse(f"tensors on two devices in {operation}")


def _depends_on_values(operation, arguments):
    """Whether the host must know the device's values to give the result, or its shape."""
    if operation.overloadpacket in _INDEXING:
        return any(x is not None and x.dtype == torch.bool for x in arguments[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return not tags.isdisjoint(operation.tags)


def _computed(operation, arguments, keywords):
    leaves = _pytree.tree_leaves((arguments, keywords))
    given = {id(x.inner): x for x in leaves if isinstance(x, DeviceTensor)}
    arguments, keywords = _pytree.tree_map(_inner, (arguments, keywords))
    if "device" in keywords:
        keywords["device"] = torch.device("cpu")
    if torch.Tag.nondeterministic_seeded in operation.tags:
        [generator], of_host = torch.standin.default_generators, torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        result = operation(*arguments, **keywords)
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)
    else:
        result = operation(*arguments, **keywords)

    def wrapped(inner):
        if (x := given.get(id(inner))) is None:
            return DeviceTensor(inner)
        if (x.shape, x.stride()) != (inner.shape, inner.stride()):  # As after `resize_`.
            x.data = DeviceTensor(inner)
        return x

    return _pytree.tree_map_only(torch.Tensor, wrapped, result)


def _counted_like(like, *, pinned=False):
    """A new tensor on the host, in memory that `tracemalloc` sees."""
    size = 1 << max(like.nbytes - 1, 0).bit_length() if pinned else like.nbytes
    block = torch.from_numpy(np.empty(max(size, 16), np.uint8))
    if pinned:
        _pinned[block.data_ptr()] = size
    else:
        _pinned.pop(block.data_ptr(), None)
    return block[: like.nbytes].view(like.dtype).as_strided(like.shape, like.stride())


def _is_pinned(x):
    return x.untyped_storage().data_ptr() in _pinned


def _with_result_on_host(operation, arguments, keywords):
    non_blocking = keywords.pop("non_blocking", False)
    result = operation(*map(_inner, arguments), **keywords | {"pin_memory": False})
    if operation is not aten._to_copy.default:  # Such as `empty_like`, which reads no values.
        return result
    return _copy(_counted_like(result, pinned=non_blocking), DeviceTensor(result), non_blocking)


def _copy(target, source, non_blocking=False):
    if _is_on_host(target) and non_blocking and _is_pinned(target):
        _arriving.append((target, source.inner.clone()))
        return target
    if _is_on_host(source) and non_blocking and _is_pinned(source):
        _leaving.append(source.untyped_storage())
    elif _is_on_host(target) or _is_on_host(source):
        _wait("a copy to the host" if _is_on_host(target) else "a copy from pageable memory")
    _inner(target).copy_(_inner(source))
    return target


def _factory(operation):
    def make(*arguments, **keywords):
        return DeviceTensor(operation(*arguments, **keywords | {"device": torch.device("cpu")}))

    return make


def _empty(*size, pin_memory=False, plain=torch.empty, **options):
    if not pin_memory and options.get("device") != "cpu":
        return plain(*size, **options)
    return _counted_like(plain(*size, **options | {"device": "meta"}), pinned=pin_memory)


def _pin_memory(x):
    return x if _is_pinned(x) else _counted_like(torch.empty_like(x), pinned=True).copy_(x)


def _take_snapshot(*arguments, take=Snapshots.take):
    """Another thread may read a snapshot at once, so a later wait for the device is too late."""
    snapshot = take(*arguments)
    if _arriving:
        _refuse("a snapshot whose copies have not arrived")
    return snapshot


def _select_device(wanted, local_rank):
    tensors.use_generator_of(DEVICE)
    return DEVICE


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _factory(aten.empty.memory_format), "PrivateUse1")
_library.impl("empty_strided", _factory(aten.empty_strided.default), "PrivateUse1")
_library.impl(
    "_copy_from", lambda source, target, *rest: _copy(target, source, *rest), "PrivateUse1"
)
# An optimizer then takes the same path as it takes on a GPU.
optimizer._foreach_supported_types.append(DeviceTensor)
_foreach_utils._foreach_supported_types.append(DeviceTensor)
torch.autograd.set_multithreading_enabled(False)
torch.empty, torch.Tensor.pin_memory = _empty, _pin_memory
devices.select_device, Snapshots.take = _select_device, _take_snapshot
