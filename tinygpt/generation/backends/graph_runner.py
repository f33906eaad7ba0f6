"""Run a decode step as a CUDA graph, so that one call launches all its kernels.

A graph repeats fixed kernels on fixed addresses, so each combination of input shapes has its own graph and its own
input tensors. A graph is used only after its first replay has matched the eager result.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.console import log_message
from tinygpt.cuda_graphs import capture_graph
from tinygpt.errors import summarize_error
from tinygpt.kernels.self_check import check_result

FLOAT32_TOLERANCE = 1e-3  # relative error of the logits
HALF_PRECISION_TOLERANCE = 5e-2

_capture_lock = threading.Lock()  # a process can run only one capture at a time
_models_without_graphs: WeakSet[TinyGPTForCausalLM] = WeakSet()


def are_graphs_enabled(model: TinyGPTForCausalLM) -> bool:
    """Return False once a capture or a self-check has failed for `model`."""
    return model not in _models_without_graphs


def disable_graphs(model: TinyGPTForCausalLM, error: Exception) -> None:
    if are_graphs_enabled(model):
        _models_without_graphs.add(model)
        log_message(f"Decoding continues without CUDA graphs, and therefore more slowly: {summarize_error(error)}")


def check_logits(actual: Tensor, expected: Tensor) -> None:
    """Raise if `actual` differs from `expected` by more than rounding explains."""
    tolerance = HALF_PRECISION_TOLERANCE if expected.dtype.itemsize == 2 else FLOAT32_TOLERANCE
    check_result("the logits", actual.float(), expected.float(), tolerance)


class CaptureStream:
    """A CUDA stream for capturing, and the memory pool that its graphs share."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self.first_replay: Callable[[], Tensor] | None = None  # its graph keeps `pool` valid

    @contextmanager
    def activate(self) -> Iterator[None]:
        caller_stream = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(caller_stream)
        try:
            with _capture_lock, torch.cuda.stream(self.stream):
                yield
        finally:
            caller_stream.wait_stream(self.stream)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        try:
            replay = capture_graph(function, self.pool)
        except BaseException:
            self.pool = torch.cuda.graph_pool_handle()  # the allocator may still be recording to the old pool
            self.first_replay = None
            raise
        self.first_replay = self.first_replay or replay
        return replay


class _ThreadStreams(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, CaptureStream] = {}


_thread_streams = _ThreadStreams()


def get_thread_stream(device: torch.device) -> CaptureStream:
    """Return this thread's stream. With a pool for each call of `generate`, reserved memory would keep growing."""
    if device not in _thread_streams.by_device:
        _thread_streams.by_device[device] = CaptureStream(device)
    return _thread_streams.by_device[device]


class GraphRunner:
    """The graphs of one model and one KV cache tensor. Without `stream`, their memory is released with them."""

    def __init__(self, model: TinyGPTForCausalLM, stream: CaptureStream | None = None) -> None:
        self.model = model
        self.stream = stream or CaptureStream(model.device)
        self.graphs: dict[Hashable, tuple[list[Tensor], Callable[[], Tensor]]] = {}

    def run_step(
        self, function: Callable[..., Tensor], inputs: list[Tensor], run_eagerly: Callable[[], Tensor]
    ) -> Tensor:
        """Return the logits `function(*inputs)`, which must equal `run_eagerly()`.

        The shapes of `inputs` identify the graph, so `function` may depend on nothing else that changes between calls.
        It must be idempotent, because the first call with each shape runs the step twice.
        """
        if not are_graphs_enabled(self.model):
            return run_eagerly()
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes in self.graphs:
            static_inputs, replay = self.graphs[shapes]
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            return replay()

        static_inputs = [tensor.clone() for tensor in inputs]
        with self.stream.activate():
            expected = run_eagerly()  # also initializes the libraries on this stream
            try:
                replay = self.stream.capture(partial(function, *static_inputs))
                check_logits(replay(), expected)
            except Exception as error:  # for example, a module that reads a tensor's value on the host
                disable_graphs(self.model, error)
                return run_eagerly()  # the failed replay may have written incorrect keys and values
        self.graphs[shapes] = static_inputs, replay
        return expected
