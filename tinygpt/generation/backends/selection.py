"""The backends of the decode loop, and the one function that selects among them."""

import threading

import torch
from torch import Tensor

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.generation.backends.eager import DecodeStep
from tinygpt.generation.backends.fast_forward import create_fast_forward, is_cpu_float32, is_plain_float32
lazy from tinygpt.generation.backends.compiled import CompiledModel, CompiledStep
lazy from tinygpt.generation.backends.cuda_graph import CUDAGraphStep
lazy from tinygpt.generation.backends.graph_runner import (
    GraphRunner,
    are_graphs_enabled,
    disable_graphs,
)
lazy from tinygpt.generation.backends.paged import PAGED_ATTENTION, PagedStep, allocate_pool, count_required_slots
lazy from tinygpt.generation.backends.paged_graph import PagedGraphStep, check_against_eager

GRAPH_DEVICE_TYPES = ("cuda",)
MAX_BATCH_ROWS = 1024
SMALL_BATCH_ROWS = 64
MAX_CACHE_BYTES = 2**30  # of one batch
MIN_PROMPTS_TO_PACK = 64  # fewer do not amortize a copy of the weights in oneDNN's layout
MAX_REUSED_BYTES = 31 * 2**20  # glibc reuses blocks up to this size; it maps and pages in a larger one each time
MAX_GPU_BATCH_ROWS = 4096
MAX_GPU_LOGITS_BYTES = 2**28
GPU_CACHE_FRACTION = 1 / 16  # of the device's memory, for one batch
GPU_EOS_CHECK_INTERVAL = 4


class EagerBackend:
    """Runs the model's own modules, on any device and in any dtype. The other backends extend it."""

    def __init__(self, model: TinyGPTForCausalLM) -> None:
        self.model = model
        self.max_batch_rows = MAX_BATCH_ROWS
        self.max_cache_bytes = MAX_CACHE_BYTES
        self.eos_check_interval = 1  # steps between two checks for finished rows of a batch

    def prepare_batches(self, batch_shapes: list[tuple[int, int]], max_new_tokens: int) -> None:
        """Prepare to decode batches, given the row count and the prompt length of each."""

    def create_step(self, attention_mask: Tensor) -> DecodeStep:
        """Return the decode step, with an empty KV cache, for one batch of left-padded prompts."""
        return DecodeStep(self.model, attention_mask)


class CUDAGraphBackend(EagerBackend):
    """Replays each step as a CUDA graph."""

    def create_step(self, attention_mask: Tensor) -> DecodeStep:
        return CUDAGraphStep(self.model, attention_mask)


class CompiledBackend(EagerBackend):
    """Runs each step in the CPU kernels of kernels/decoding/."""

    def __init__(self, model: TinyGPTForCausalLM, compiled: CompiledModel) -> None:
        super().__init__(model)
        self.compiled = compiled
        self.max_batch_rows = SMALL_BATCH_ROWS  # the kernels' throughput does not grow beyond this

    def create_step(self, attention_mask: Tensor) -> DecodeStep:
        return CompiledStep(self.model, attention_mask, self.compiled)


class PagedBackend(EagerBackend):
    """For batches in float32 on a CPU, with a paged KV cache. It requires `prepare_batches`, and supports no draft."""

    def __init__(self, model: TinyGPTForCausalLM) -> None:
        super().__init__(model)
        self.max_batch_rows = _limit_rows_by_logits(model, MAX_REUSED_BYTES, MAX_BATCH_ROWS)
        self.is_packed = False
        self.thread_state = threading.local()

    def prepare_batches(self, batch_shapes: list[tuple[int, int]], max_new_tokens: int) -> None:
        if not self.is_packed:
            self.is_packed = sum(row_count for row_count, _ in batch_shapes) >= MIN_PROMPTS_TO_PACK
            self.forward = create_fast_forward(self.model, PAGED_ATTENTION, pack_now=self.is_packed)
            torch.empty(MAX_REUSED_BYTES, dtype=torch.uint8)  # freeing this block makes glibc keep all smaller ones
        self.max_new_tokens = max_new_tokens
        self.slot_count = _count_pool_slots(batch_shapes, max_new_tokens)
        self.thread_state = threading.local()

    def create_step(self, attention_mask: Tensor) -> DecodeStep:
        if not hasattr(self.thread_state, "pool"):  # a thread reuses one pool, since page faults make new memory slow
            self.thread_state.pool = allocate_pool(self.model.config, self.slot_count, self.model.device)
        return PagedStep(self.forward, self.thread_state.pool, self.max_new_tokens, self.model, attention_mask)


class PagedGraphBackend(EagerBackend):
    """For batches in float32 on a GPU, decoded one at a time. They all share one pool and its CUDA graphs.

    It requires `prepare_batches`, and supports no draft. If its self-check fails, it creates eager steps.
    """

    def __init__(self, model: TinyGPTForCausalLM) -> None:
        super().__init__(model)
        self.max_batch_rows = _limit_rows_by_logits(model, MAX_GPU_LOGITS_BYTES, MAX_GPU_BATCH_ROWS)
        if model.device.type == "cuda":
            total_bytes = torch.cuda.get_device_properties(model.device).total_memory
            self.max_cache_bytes = max(MAX_CACHE_BYTES, int(GPU_CACHE_FRACTION * total_bytes))
        self.eos_check_interval = GPU_EOS_CHECK_INTERVAL
        self.forward = create_fast_forward(model, PAGED_ATTENTION)
        self.runner = GraphRunner(model)
        self.pool = allocate_pool(model.config, 0, model.device)
        try:
            self._run_self_check()
        except Exception as error:
            disable_graphs(model, error)

    @torch.inference_mode()
    def _run_self_check(self) -> None:
        attention_mask = torch.tensor([[1, 1, 1], [1, 1, 1], [0, 1, 1]], device=self.model.device)
        row_count, prompt_length = attention_mask.shape
        self.prepare_batches([(row_count, prompt_length)], max_new_tokens=2)
        check_against_eager(self._create_graph_step(attention_mask), attention_mask)

    def prepare_batches(self, batch_shapes: list[tuple[int, int]], max_new_tokens: int) -> None:
        self.max_new_tokens = max_new_tokens
        self.max_row_count = max(row_count for row_count, _ in batch_shapes)
        slot_count = _count_pool_slots(batch_shapes, max_new_tokens) + 1  # the last one is the scratch slot
        if slot_count > self.pool.shape[3] and are_graphs_enabled(self.model):
            self.runner.graphs.clear()  # they refer to the old pool
            del self.pool
            self.pool = allocate_pool(self.model.config, slot_count, self.model.device)

    def create_step(self, attention_mask: Tensor) -> DecodeStep:
        if are_graphs_enabled(self.model):
            return self._create_graph_step(attention_mask)
        return super().create_step(attention_mask)

    def _create_graph_step(self, attention_mask: Tensor) -> PagedGraphStep:
        return PagedGraphStep(
            self.forward, self.pool, self.max_new_tokens, self.model, attention_mask, self.runner, self.max_row_count
        )


def _limit_rows_by_logits(model: TinyGPTForCausalLM, max_logits_bytes: int, max_rows: int) -> int:
    row_count = max_logits_bytes // (torch.float32.itemsize * model.config.vocab_size)
    return min(max(row_count, SMALL_BATCH_ROWS), max_rows)


def _count_pool_slots(batch_shapes: list[tuple[int, int]], max_new_tokens: int) -> int:
    return max(count_required_slots(row_count, length + max_new_tokens) for row_count, length in batch_shapes)


def select_backend(model: TinyGPTForCausalLM, is_batched: bool = False) -> EagerBackend:
    """Return the backend for one call of `generate` or, with `is_batched`, for all batches of a list of prompts."""
    compilation_cache = vars(model).get("compilation_cache")  # set by `tinygpt.optimize`
    device_type = model.device.type
    can_page = is_batched and not torch.is_autocast_enabled(device_type)
    if device_type in GRAPH_DEVICE_TYPES:
        if can_page and all(map(is_plain_float32, model.parameters())):
            return PagedGraphBackend(model) if are_graphs_enabled(model) else EagerBackend(model)
        return CUDAGraphBackend(model) if compilation_cache and are_graphs_enabled(model) else EagerBackend(model)
    if compilation_cache and (compiled := compilation_cache.compile_model(model)):
        return CompiledBackend(model, compiled)
    if can_page and all(map(is_cpu_float32, model.parameters())):
        return PagedBackend(model)
    return EagerBackend(model)
