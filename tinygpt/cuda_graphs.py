"""CUDA graph capture, shared by training and decoding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def capture_graph(function: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    """Record the kernels of `function` without running them. Return a function that runs them.

    The current stream must not be the default stream, and similar kernels must already have run on it, because
    libraries cannot initialize during a capture. `pool` is a `torch.cuda.graph_pool_handle()`. It is valid only while
    one of its graphs is alive.
    """
    graph = _begin_capture(pool)
    try:
        output = function()
    finally:
        _end_capture(graph)

    def replay() -> Tensor:
        graph.replay()
        return output.clone()  # the graphs of a pool share memory, so the next replay may overwrite `output`

    return replay


@torch.inference_mode(False)  # this allocates the random generator's graph state, which all later captures update
def _begin_capture(pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # `torch.cuda.graph` would also empty the allocator
    return graph


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # An invalidated capture leaves the random generator in capture mode, in which eager sampling raises.
        # A successful capture resets it.
        reset_graph = _begin_capture(None)
        torch.zeros(1, device="cuda")
        reset_graph.capture_end()
        raise
