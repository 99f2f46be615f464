"""A simulated accelerator, "sim:0", that computes with the CPU's kernels and is as strict as a real device.

Its tensors are plain `torch.Tensor`s whose memory belongs to a CPU tensor, so results can be compared with the CPU's.
It holds code to three rules:

- An operation that mixes it with the CPU raises a RuntimeError, as on CUDA.
- Within `no_waits()`, whatever would make the host wait for a CUDA device fails the test and is named by its line.
- A float64 tensor on it raises a TypeError, as on Apple's MPS, except within `with_float64()`.

The backward pass runs on a device thread. An error in the backward of a custom `autograd.Function` aborts the process.
There are no streams, no autocast and no `torch.compile`. Registering a backend changes the whole process, so only
tests/device/conftest.py calls `register`.
"""

import contextlib
import functools
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree, backend_registration

from fgr_accel._core import devices

NAME = "sim"
DEVICE = f"{NAME}:0"

_aten = torch.ops.aten
_ROOT = str(Path(__file__).parents[2])
_CPU_KERNEL = torch._C.DispatchKey.CPU
# These only describe memory, so the CPU's kernels work on the device's tensors as they are.
_DESCRIBE_MEMORY = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_"}
# These have no kernel of the CPU's own. Their generic one would ask the backend for something else.
_ALSO_REGISTERED = {"aten::_to_copy", "aten::copy_", "aten::convolution", "aten::convolution_backward"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_READ_A_RESULT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_libraries = []  # the kernels last as long as these
_wait_logs = []
_float64 = mock.Mock(allowed=False)


@contextlib.contextmanager
def record_waits():
    """Yields a list that gets "file:line: operation" for each wait within the block."""
    _wait_logs.append(waits := [])
    try:
        yield waits
    finally:
        _wait_logs.pop()


@contextlib.contextmanager
def no_waits():
    with record_waits() as waits:
        yield
    assert not waits, "The host waited for the device at:\n" + "\n".join(dict.fromkeys(waits))


@contextlib.contextmanager
def with_float64():
    """Within the block the device has float64, as CUDA has, and the library knows that."""
    known = devices._TYPES_WITH_FLOAT64 | {NAME}
    with mock.patch.object(_float64, "allowed", True), mock.patch.object(devices, "_TYPES_WITH_FLOAT64", known):
        yield


def register():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name in torch._C._dispatch_get_all_op_names():
        if name in _ALSO_REGISTERED or (name.startswith("aten::") and _needs_a_kernel(name)):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operation = getattr(getattr(_aten, packet), overload or "default")
            kernel = functools.partial(operation._op_dk, _CPU_KERNEL) if packet in _DESCRIBE_MEMORY else None
            library.impl(operation, kernel or functools.partial(_run, operation), "PrivateUse1")
    # A backend in Python has no allocator, which loading, deep copies, pinning and emptying a cache would need.
    torch.serialization.register_package(0, lambda _: None, _restore_storage)
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: _device_storage(self.host.clone()) if _is_ours(self) else clone(self)
    to_cpu = torch.UntypedStorage.cpu
    torch.UntypedStorage.cpu = lambda self: self.host.clone() if _is_ours(self) else to_cpu(self)
    Tensor.pin_memory = lambda self, device=None: self
    torch.accelerator.empty_cache = lambda: None
    if hasattr(torch.accelerator, "random"):  # it has no generator either
        torch.accelerator.random.get_rng_state = torch.get_rng_state
    _postpone_errors_of_hooks()


def _postpone_errors_of_hooks():
    """An error that leaves Python code on the device thread aborts the process. Raise a hook's after the pass."""
    register_hook, backward, errors = Tensor.register_hook, torch.autograd.backward, []

    def guarded(hook, gradient):
        try:
            return hook(gradient)
        except Exception as error:
            errors.append(error)

    def checked_backward(*args, **kwargs):
        errors.clear()
        backward(*args, **kwargs)
        if errors:
            raise errors[0]

    Tensor.register_hook = lambda self, hook: register_hook(self, functools.partial(guarded, hook))
    torch.autograd.backward = checked_backward


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.sim`, which stands where `torch.cuda` does."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    get_rng_state, set_rng_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)

    def synchronize(self, device=None):
        _note_wait("synchronize")


def _needs_a_kernel(name):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return has_kernel("CPU") and not has_kernel("CompositeImplicitAutograd")


def _is_ours(value):
    return value.device.type == NAME


def _run(operation, *args, **kwargs):
    """Check the rules, and run the operation on CPU tensors that share the memory of the device's."""
    name = operation.overloadpacket.__name__
    names = [argument.name for argument in operation._schema.arguments]
    named = dict(zip(names, args, strict=False)) | kwargs
    if name in ("copy_", "_to_copy"):
        _check_copy(named)
    else:
        _check_devices(operation, named)
        if _waits(operation, named):
            _note_wait(name)

    pairs = []

    def to_host(tensor):
        pairs.append((tensor, _host_view(tensor) if _is_ours(tensor) else tensor))
        return pairs[-1][1]

    args, kwargs = pytree.tree_map_only(Tensor, to_host, (_with_numbers_wrapped(operation, args), kwargs))
    stays = kwargs.get("device") is None or kwargs["device"].type == NAME
    if stays and "device" in names:
        kwargs["device"] = "cpu"
    result = operation(*args, **kwargs)

    def to_device(host):
        given = next((tensor for tensor, view in pairs if view is host), None)
        if given is None:
            return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host) if stays else host
        resized = _is_ours(given) and _layout(given) != _layout(host)
        return _point_at(given, host) if resized else given

    return pytree.tree_map_only(Tensor, to_device, result)


def _with_numbers_wrapped(operation, args):
    """The 2 of `x % 2` is a tensor to the dispatcher, but reaches Python as a number."""
    if torch._C._should_allow_numbers_as_tensors(operation.overloadpacket.__name__):
        return args
    exact = any(isinstance(value, Tensor) and value.dtype == torch.float64 for value in args)
    return [
        torch.tensor(value, dtype=torch.float64 if exact else None)
        if isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
        else value
        for argument, value in zip(operation._schema.arguments, args, strict=False)
    ]


def _layout(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _host_view(tensor):
    storage = tensor.untyped_storage().host
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(DEVICE), host.nbytes())
    storage.host = host
    return storage


def _restore_storage(host, location):
    return _device_storage(host) if location.startswith(NAME) else None


def _point_at(tensor, host):
    """Make a tensor of the device share the memory of `host`."""
    if host.dtype == torch.float64 and not _float64.allowed:
        raise TypeError("The simulated device has no float64, like Apple's MPS.")
    layout = _device_storage(host.untyped_storage()), host.storage_offset(), host.shape, host.stride()
    _aten.set_.source_Storage_storage_offset._op_dk(_CPU_KERNEL, tensor, *layout)
    return tensor


def _check_copy(named):
    """A copy to the host waits. One from the host does too, unless it is asked not to."""
    if "src" in named:
        source, target = named["src"].device, named["self"].device
    else:
        source, target = named["self"].device, named.get("device") or named["self"].device
    if source.type == NAME and target.type != NAME:
        _note_wait("a copy to the host")
    elif source.type != NAME and not named.get("non_blocking"):
        _note_wait("a blocking copy from the host")


def _check_devices(operation, named):
    """As on CUDA, the host may supply indices, and tensors of no dimensions that are only read."""
    if named.get("generator") is not None:
        raise RuntimeError(f"{operation} on {DEVICE} got a generator of the CPU.")
    indexes = operation.overloadpacket.__name__ in _INDEXING
    for argument in operation._schema.arguments:
        for value in pytree.tree_leaves(named.get(argument.name)):
            if not isinstance(value, Tensor) or _is_ours(value):
                continue
            is_scalar = not value.ndim and not (argument.alias_info and argument.alias_info.is_write)
            if not is_scalar and not (indexes and argument.name == "indices"):
                raise RuntimeError(
                    f"Expected all tensors on one device, but {operation} got {argument.name} on the CPU."
                )


def _waits(operation, named):
    name = operation.overloadpacket.__name__
    if name in _INDEXING:  # a mask must be counted, and indices on the host must be copied
        return any(index.dtype == torch.bool or not _is_ours(index) for index in named["indices"] if index is not None)
    if name == "repeat_interleave":
        return named.get("output_size") is None
    if name in ("masked_fill_", "index_fill_"):
        return isinstance(named["value"], Tensor) and _is_ours(named["value"])
    return not _READ_A_RESULT.isdisjoint(operation.tags)


def _note_wait(what):
    if not _wait_logs:
        return
    frame = sys._getframe()
    while frame is not None and not _is_in_the_project(frame.f_code.co_filename):
        frame = frame.f_back
    place = "the backward pass" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
    for waits in _wait_logs:
        waits.append(f"{place.removeprefix(_ROOT + '/')}: {what}")


def _is_in_the_project(file):
    return file.startswith(_ROOT) and file != __file__ and "site-packages" not in file
