"""A second device, on PyTorch's PrivateUse1 backend, that refuses what a GPU refuses.

Its tensors are ordinary ones whose memory lies in a CPU storage, and each of its kernels calls the
CPU's on that memory. It shows where tensors are, and nothing of a GPU's speed or rounding.
"""

import functools
import gc
import multiprocessing
import sys
import traceback
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.utils import backend_registration

from cuecheck.engine import devices

NAME = "sim"
_SETUP = getattr(backend_registration, "_setup_privateuseone_for_python_backend", None)
POSSIBLE = sys.platform == "linux" and _SETUP is not None
needed = pytest.mark.skipif(
    not POSSIBLE,
    reason="the simulated device needs fork, and a torch with backends in Python",
)

aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = aten.set_.source_Storage_storage_offset
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_COMPUTING = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")

operations = 0  # that the device has run
_generator = torch.Generator()


class Backend:
    """What torch looks for in `torch.cuda` and its like."""

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    synchronize = staticmethod(lambda device=None: None)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    get_rng_state = staticmethod(lambda device=None: _generator.get_state())
    set_rng_state = staticmethod(lambda state, device=None: _generator.set_state(state))
    # As on a GPU, a seed does not give the CPU's draws.
    manual_seed = manual_seed_all = staticmethod(lambda seed: _generator.manual_seed(seed ^ 1))


@functools.cache
def _device():
    return torch.device(NAME, 0)


def _point_at(tensor, host):
    """Make `tensor` a view of the memory of `host`."""
    if host.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"{NAME} has no float64, as MPS has none.")
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), _device(), memory.nbytes()
    )
    storage.host = memory
    return _SET.redispatch(
        _CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )


def _on_device(host):
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _on_host(tensor):
    memory = tensor.untyped_storage().host
    host = torch.empty(0, dtype=tensor.dtype)
    host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return host.conj() if tensor.is_conj() else host._neg_view() if tensor.is_neg() else host


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return [_mapped(change, one) for one in value]
    return change(value) if isinstance(value, Tensor) else value


def _check(name, given, written):
    def check(argument, tensor):
        if not tensor.is_cpu or name == "copy_":
            return
        is_scalar = tensor.ndim == 0 and argument not in written
        if not is_scalar and not (name in _INDEXING and argument == "indices"):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} has its "
                f"`{argument}` on cpu and others on {NAME}."
            )

    for argument, value in given.items():
        _mapped(functools.partial(check, argument), value)
    if given.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'.")


def _drawing(op, /, *args, **kwargs):
    """Call `op` with the device's generator in the place of the CPU's."""
    before = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(before)


def _kernel(op):
    name, arguments = op._opname, op._schema.arguments
    names = [argument.name for argument in arguments]
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    call = functools.partial(_drawing, op) if is_random else op

    def kernel(*args, **kwargs):
        global operations
        operations += 1
        given = dict(zip(names, args, strict=False)) | kwargs
        target = given.get("device")
        if target is None:
            _check(name, given, written)
        else:  # a factory, or a move
            _check(name, {"generator": given.get("generator")}, written)
            kwargs["device"] = _CPU
        pairs = {}

        def unwrap(tensor):
            host = tensor if tensor.is_cpu else _on_host(tensor)
            pairs[id(host)] = host, tensor
            return host

        def wrap(host):
            if id(host) not in pairs:
                return host if target == _CPU else _on_device(host)
            tensor = pairs[id(host)][1]
            moved = host.shape != tensor.shape or host.data_ptr() != tensor.data_ptr()
            return _point_at(tensor, host) if moved else tensor  # `out=` may resize

        result = call(*_mapped(unwrap, args), **{k: _mapped(unwrap, v) for k, v in kwargs.items()})
        return tuple(_mapped(wrap, result)) if isinstance(result, tuple) else _mapped(wrap, result)

    return kernel


@functools.cache
def _kernels():
    """They are registered for as long as the result is kept, and do nothing without the device."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    library = torch.library.Library("aten", "IMPL")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # `Module.to` keeps a GPU's parameters
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    for full in torch._C._dispatch_get_all_op_names():
        if not full.startswith("aten::") or has(full, "CompositeImplicitAutograd"):
            continue
        if not any(has(full, key) for key in _COMPUTING) or has(full, "PrivateUse1"):
            continue
        name, _, overload = full.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, name), overload or "default")
        if not (op.is_view or torch.Tag.inplace_view in op.tags) or name.startswith("resize"):
            library.impl(op, _kernel(op), "PrivateUse1")
        elif has(full, "CPU"):  # it changes only sizes and strides
            library.impl(op, functools.partial(op.redispatch, _CPU_KERNEL), "PrivateUse1")
    return library


def _install():
    _SETUP(NAME, backend_module=Backend())
    for name in ("backward", "grad"):  # autograd starts its threads once, and the device came later
        on_this_thread = torch.autograd.set_multithreading_enabled(False)
        setattr(torch.autograd, name, on_this_thread(getattr(torch.autograd, name)))
    device, clone = _device(), torch.UntypedStorage.clone

    def cloned(storage):
        """For `deepcopy`, which would ask for an allocator."""
        if storage.device != device:
            return clone(storage)
        host = torch.empty(0, dtype=torch.uint8).set_(storage.host.clone())
        return _on_device(host).untyped_storage()

    torch.UntypedStorage.clone = cloned
    pick, make = devices.pick_device, devices.make_fabric
    devices.pick_device = lambda name, *place: device if name == NAME else pick(name, *place)
    devices.make_fabric = lambda chosen, precision: (
        SimpleNamespace(device=device) if chosen == device else make(chosen, precision)
    )


def run(work):
    """Return `work("sim")` from a fork that has the device, since no process can be rid of it."""
    _kernels()
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        gc.freeze()
        torch.set_num_threads(1)
        try:
            _install()
            sender.send((work(NAME), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        result, failure = receiver.recv() if receiver.poll(600) else (None, "The work hung.")
    finally:
        process.kill()
        process.join()
    if failure:
        pytest.fail(f"On the simulated device:\n{failure}", pytrace=False)
    return result
