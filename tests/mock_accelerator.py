"""A mock accelerator: torch's PrivateUse1 backend, implemented in Python on host memory.

Its tensors are plain tensors with real values, and each operator runs torch's CPU kernel. As on CUDA, an operator
raises if its arguments are on different devices, `.numpy()` raises, and autocast is separate from that of the CPU.

Registration is permanent and changes `torch.accelerator`, so call `register_mock_accelerator` in a separate process.
"""

from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

DEVICE_TYPE = "mock"
CPU_KEYS = DispatchKeySet(DispatchKey.CPU)
aten = torch.ops.aten
# These change only a tensor's metadata, so the CPU kernel accepts a tensor of any device.
METADATA_OPERATORS = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.set_.source_Storage_storage_offset,
)
# Their composite kernels would call backend-specific operators that have no CPU kernel.
COMPOSITE_OPERATORS = (aten.convolution.default, aten.convolution_backward.default, aten.native_layer_norm.default)
COPY_OPERATORS = {aten.copy_, aten._to_copy}
INDEXING_OPERATORS = {aten.index, aten.index_put_, aten._index_put_impl_}  # CUDA accepts indices on the CPU
# The part of CUDA's autocast policy that language models reach.
LOW_PRECISION_OPERATORS = "linear matmul mm bmm addmm baddbmm einsum conv1d scaled_dot_product_attention".split()  # noqa: SIM905
FLOAT32_OPERATORS = "layer_norm nll_loss rsqrt exp log pow.Tensor_Scalar softmax.int log_softmax.int".split()  # noqa: SIM905

_libraries = []  # a Library unregisters its kernels when it is garbage-collected


class _DeviceModule(_DummyBackendModule):
    """`torch.mock`. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


class MockCaptureStream:
    """Replaces `graph_runner.CaptureStream`. A replay calls the captured function again."""

    activate = staticmethod(nullcontext)

    def __init__(self, device):
        self.device = device

    def capture(self, function):
        return function


def _wrap_storage(host_storage):
    """Return a device storage at the address of `host_storage`, which it keeps alive."""
    address = host_storage.data_ptr()
    device = torch.device(DEVICE_TYPE, 0)
    storage = torch._C._construct_storage_from_data_pointer(address, device, host_storage.nbytes())
    storage.host_storage = host_storage
    return storage


def _set_storage(tensor, storage, layout):
    """Make `tensor` a view of `storage` with the offset, shape and strides of the tensor `layout`."""
    arguments = (storage, layout.storage_offset(), layout.shape, layout.stride())
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, *arguments)
    return tensor


def _create_device_view(host_tensor):
    tensor = torch._C._acc.create_empty_tensor((0,), host_tensor.dtype)
    return _set_storage(tensor, _wrap_storage(host_tensor.untyped_storage()), host_tensor)


def _create_host_view(tensor):
    return _set_storage(torch.empty(0, dtype=tensor.dtype), tensor.untyped_storage().host_storage, tensor)


def _check_host_argument(operator, tensor, is_first_argument):
    """Raise for a CPU tensor that a CUDA kernel would reject."""
    if operator.overloadpacket in COPY_OPERATORS:
        return
    is_scalar = tensor.ndim == 0 and not (is_first_argument and operator._schema.is_mutable)
    is_index = operator.overloadpacket in INDEXING_OPERATORS and not is_first_argument
    if not is_scalar and not (is_index and not tensor.is_floating_point()):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} got {DEVICE_TYPE}:0 and cpu."
        )


@cache
def _find_tensor_parameters(operator):
    parameters = enumerate(operator._schema.arguments)
    return [index for index, parameter in parameters if str(parameter.type) == "Tensor" and not parameter.kwarg_only]


def _run_on_host(operator, *args, **kwargs):
    """Run the CPU kernel of `operator` on host views of the same memory."""
    originals = {}  # by the id of the host view: the view, and the argument that it replaces

    def unwrap_argument(value):
        if isinstance(value, list | tuple):
            return [unwrap_argument(item) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{DEVICE_TYPE}' device type for generator but found 'cpu'.")
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu:
            _check_host_argument(operator, value, is_first_argument=value is args[0])
        view = value if value.is_cpu else _create_host_view(value)
        originals[id(view)] = view, value
        return view

    def wrap_result(value):
        if isinstance(value, list | tuple):
            return type(value)(map(wrap_result, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in originals:
            return _create_device_view(value)
        original = originals[id(value)][1]
        if original.shape != value.shape:  # `resize_`, or an `out` argument
            _set_storage(original, _wrap_storage(value.untyped_storage()), value)
        return original

    host_args = unwrap_argument(args)
    for index in _find_tensor_parameters(operator):
        if isinstance(host_args[index], int | float):  # the dispatcher passes a scalar operand as a Python number
            host_args[index] = torch.tensor(host_args[index])
    host_kwargs = {name: unwrap_argument(value) for name, value in kwargs.items()}
    with torch._C._DisableAutocast():
        return wrap_result(operator(*host_args, **host_kwargs))


def _copy_from(source, destination, non_blocking=False):
    _run_on_host(aten.copy_.default, destination, source)
    return destination


def _run_with_autocast(operator, dtype, *args, **kwargs):
    def cast_tensor(tensor):
        is_eligible = tensor.is_floating_point() and not tensor.is_cpu and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(DEVICE_TYPE)) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        args, kwargs = tree_map_only(Tensor, cast_tensor, (args, kwargs))
        return operator(*args, **kwargs)


def _clone_storage(clone_host_storage, storage):
    """Clone `storage` for `copy.deepcopy`, since a Python backend has no allocator."""
    if storage.device.type == DEVICE_TYPE:
        return _wrap_storage(clone_host_storage(storage.host_storage))
    return clone_host_storage(storage)


def _set_data(tensor, value):
    """Implement `tensor.data = value`, which can change the device for CUDA and MPS but not for PrivateUse1.

    `Module.to` depends on that to preserve the identity of each parameter, and therefore weight tying.
    """
    if tensor.device.type == value.device.type:
        torch._C.TensorBase.data.__set__(tensor, value)
        return
    gradient = tensor.grad
    torch._C._swap_tensor_impl(tensor, value.data.requires_grad_(tensor.requires_grad))
    if gradient is not None:
        tensor.grad = gradient.to(value)


def register_mock_accelerator():
    """Make `torch.device("mock")` usable in this process. It must precede the first backward pass."""
    _setup_privateuseone_for_python_backend(DEVICE_TYPE, _DeviceModule())
    fallbacks = torch.library.Library("_", "IMPL")
    kernels = torch.library.Library("aten", "IMPL")
    _libraries.extend((fallbacks, kernels))

    fallbacks.fallback(_run_on_host, "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    for operator in METADATA_OPERATORS:
        kernels.impl(operator, partial(operator.redispatch, CPU_KEYS), "PrivateUse1")
    for operator in COMPOSITE_OPERATORS:
        kernels.impl(operator, partial(_run_on_host, operator), "PrivateUse1")

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((LOW_PRECISION_OPERATORS, None), (FLOAT32_OPERATORS, torch.float32)):
        for name in names:
            operator = getattr(aten, name.partition(".")[0])
            kernels.impl(name, partial(_run_with_autocast, operator, dtype), "AutocastPrivateUse1")

    torch._has_compatible_shallow_copy_type = lambda *_: True
    Tensor.data = property(torch._C.TensorBase.data.__get__, _set_data)
    clone_host_storage = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: _clone_storage(clone_host_storage, storage)
