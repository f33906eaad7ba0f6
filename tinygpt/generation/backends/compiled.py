"""The compiled decode step for a CPU."""

import threading
import time

import torch
from torch import Tensor

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.generation.backends.eager import DecodeStep
from tinygpt.kernels.decoding.graph import TOKEN_IDS, Activation, Node, Op
from tinygpt.kernels.decoding.quantization import quantize_graph, quantize_linear
from tinygpt.kernels.decoding.thread_tuner import ThreadTuner
from tinygpt.kernels.decoding.tracing import trace_model
from tinygpt.kernels.self_check import check_result
lazy from tinygpt.kernels.decoding.checksum import compute_checksums
lazy from tinygpt.kernels.decoding.interpreter import Interpreter, Program
lazy from tinygpt.kernels.thread_pool import get_thread_count

MAX_KERNEL_PREFILL_COST = 2**32  # tokens times weights; above it, torch's matmuls are faster than the kernels
PREFILL_CHUNK_TOKEN_COUNT = 256  # so that the activations stay in the CPU cache
CPU_CACHE_BYTES = 2**25  # larger weights are read from main memory
# Approximate costs for `estimate_microseconds`.
STEP_OVERHEAD_MICROSECONDS = 15
TOKEN_OVERHEAD_MICROSECONDS = 10
BYTES_PER_MICROSECOND = {"cache": 80e3, "memory": 52e3}
WEIGHTS_PER_MICROSECOND = {"float32": 160e3, "int8": 250e3}  # for each token of a step after the first
SELF_CHECK_STEP_ENDS = (4, 6, 7)  # steps of 4, 2 and 1 tokens use every tile of the matmul
SELF_CHECK_TOLERANCE = 1e-3

_all_cores_lock = threading.Lock()  # a multithreaded step spins on every core


class CompiledModel:
    """A model's programs. In float32 they read its weights in place; in int8, quantized copies of the matrices.

    The constructor raises if the kernels cannot be compiled, do not support the model, or disagree with torch.
    """

    def __init__(self, model: TinyGPTForCausalLM, weights: str) -> None:
        nodes = trace_model(model)
        self.weights = weights
        linear_inputs = [operand for node in nodes if node.op == Op.LINEAR for operand in node.inputs]
        self.matrices = [operand for operand in linear_inputs if isinstance(operand, Tensor)]
        self.weight_count = sum(matrix.numel() for matrix in self.matrices)
        self.thread_tuner = ThreadTuner()  # shared by all calls of `generate`
        self.prefill_program = self.decode_program = Program(nodes)
        self._check_against_forward(model)
        if weights == "int8":  # the prompt stays in float32, because its errors would affect every later token
            self.checksums = compute_checksums(self.matrices)
            self.decode_program = Program(quantize_graph(model, nodes))
            _check_int8_kernel()

    @torch.no_grad()
    def _check_against_forward(self, model: TinyGPTForCausalLM) -> None:
        """Compare with `forward`. This also detects code that mixes tokens, which a one-token trace cannot see."""
        step_ends = sorted({min(end, model.config.max_position_embeddings) for end in SELF_CHECK_STEP_ENDS})
        ids = torch.arange(1, 1 + step_ends[-1])[None] % self.decode_program.vocab_size
        step = CompiledStep(model, torch.ones_like(ids), self)
        logits = torch.cat([step(ids, end, end - step.cache.length) for end in step_ends])
        expected = model(ids, use_cache=False, return_dict=True).logits
        check_result("the logits", logits.transpose(0, 1), expected, SELF_CHECK_TOLERANCE)

    def is_stale(self) -> bool:
        return self.weights == "int8" and compute_checksums(self.matrices) != self.checksums


def _check_int8_kernel() -> None:
    """Check the int8 matmul on a matrix of integers, for which quantization is exact."""
    token_count = SELF_CHECK_STEP_ENDS[-1]
    width = 75
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(token_count, width, generator=generator, dtype=torch.float32)
    weight = torch.randint(-127, 128, (width, width), generator=generator, dtype=torch.float32).fill_diagonal_(127)
    embedding = Node(Op.EMBEDDING, Activation(width), (TOKEN_IDS, x))
    linear = Node(Op.LINEAR, Activation(width), (embedding.output, weight))
    program = Program([embedding, quantize_linear(linear)])
    ids = torch.arange(token_count)[None]
    empty_cache = x.new_empty(1, 0, 2, 0, token_count, 0)
    for start, end in zip((0, *SELF_CHECK_STEP_ENDS), SELF_CHECK_STEP_ENDS, strict=False):
        result = Interpreter().run_program(program, ids, [0], start, end, empty_cache, ids, end - start, 1)
        check_result("the int8 matmul", result[:, 0], x[start:end] @ weight.T, SELF_CHECK_TOLERANCE)


class CompiledStep(DecodeStep):
    def __init__(self, model: TinyGPTForCausalLM, attention_mask: Tensor, compiled: CompiledModel) -> None:
        super().__init__(model, attention_mask)
        self.compiled = compiled
        self.interpreter = Interpreter()
        self.thread_count = get_thread_count()
        weight_bytes = compiled.weight_count * (1 if compiled.weights == "int8" else 4)
        memory_level = "cache" if weight_bytes < CPU_CACHE_BYTES else "memory"
        self.load_microseconds = weight_bytes / BYTES_PER_MICROSECOND[memory_level]
        self.token_microseconds = compiled.weight_count / WEIGHTS_PER_MICROSECOND[compiled.weights]

    def estimate_microseconds(self, token_count: int = 1) -> float:
        overhead = STEP_OVERHEAD_MICROSECONDS + TOKEN_OVERHEAD_MICROSECONDS * token_count
        return overhead + self.load_microseconds + self.token_microseconds * (token_count - 1)

    def __call__(self, ids: Tensor, end: int, logits_to_keep: int = 1) -> Tensor:
        if not self.cache.length:
            self._prefill_cache(ids, end - logits_to_keep)
        return self._run_with_tuner(self.compiled.decode_program, ids, end, logits_to_keep)

    def _prefill_cache(self, ids: Tensor, end: int) -> None:
        if end * len(ids) * self.compiled.weight_count > MAX_KERNEL_PREFILL_COST:
            super().__call__(ids, end)
        chunk_length = max(1, PREFILL_CHUNK_TOKEN_COUNT // len(ids))
        while self.cache.length < end:
            chunk_end = min(end, self.cache.length + chunk_length)
            self._run_with_tuner(self.compiled.prefill_program, ids, chunk_end, logits_to_keep=0)

    def _run_with_tuner(self, program: Program, ids: Tensor, end: int, logits_to_keep: int) -> Tensor:
        self.cache.reserve(end, torch.float32)
        if self.thread_count == 1:
            return self._run_program(program, ids, end, logits_to_keep, 1)
        tuner = self.compiled.thread_tuner
        estimated_seconds = self.estimate_microseconds((end - self.cache.length) * len(self.rows)) / 1e6
        with _all_cores_lock:
            start_time = time.perf_counter()
            worker_count = self.thread_count if tuner.use_all_threads else 1
            logits = self._run_program(program, ids, end, logits_to_keep, worker_count)
            if logits_to_keep:
                tuner.record_step((time.perf_counter() - start_time) / estimated_seconds)
        return logits

    def _run_program(self, program: Program, ids: Tensor, end: int, logits_to_keep: int, worker_count: int) -> Tensor:
        cache = self.cache
        logits = self.interpreter.run_program(
            program, ids, self.rows, cache.length, end, cache.tensor, cache.positions, logits_to_keep, worker_count
        )
        cache.length = end
        return logits
