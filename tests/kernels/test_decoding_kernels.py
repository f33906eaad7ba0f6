"""Each decoding kernel against torch, in shapes that are not multiples of the vector width."""

import ctypes
import mmap
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tinygpt.kernels.decoding.checksum import compute_checksums
from tinygpt.kernels.decoding.graph import TOKEN_IDS, Activation, Node, Op
from tinygpt.kernels.decoding.interpreter import Interpreter, Program
from tinygpt.kernels.decoding.quantization import quantize_linear
from tinygpt.kernels.decoding.thread_tuner import ThreadTuner

UNARY_REFERENCES = {
    Op.SILU: F.silu,
    Op.GELU: F.gelu,
    Op.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Op.RELU: F.relu,
    Op.COS: torch.cos,
    Op.SIN: torch.sin,
}
ROW_COUNTS = st.integers(1, 9)
WIDTHS = st.integers(1, 70)
PROT_NONE = 0


def add_guards(tensor):
    """Copy `tensor` to memory that follows NaNs and, except on Windows, ends at an inaccessible page."""
    accessible_bytes = (tensor.nbytes // mmap.PAGESIZE + 2) * mmap.PAGESIZE
    buffer = torch.frombuffer(mmap.mmap(-1, accessible_bytes + mmap.PAGESIZE), dtype=torch.uint8).fill_(0xFF)
    if sys.platform != "win32":
        guard_page = ctypes.c_void_p(buffer.data_ptr() + accessible_bytes)
        assert ctypes.CDLL(None).mprotect(guard_page, ctypes.c_size_t(mmap.PAGESIZE), PROT_NONE) == 0
    guarded = buffer[accessible_bytes - tensor.nbytes : accessible_bytes]
    return guarded.view(tensor.dtype).view(tensor.shape).copy_(tensor)


class GuardedInterpreter(Interpreter):
    def allocate_floats(self, *shape):
        return add_guards(torch.full(shape, torch.nan))


def make_input(x):
    """Return a node whose output, for the token id i, is x[i]."""
    return Node(Op.EMBEDDING, Activation(x.shape[1]), (TOKEN_IDS, x))


def build_program(nodes):
    for node in nodes:
        node.inputs = tuple(add_guards(x) if isinstance(x, torch.Tensor) else x for x in node.inputs)
    return Program(nodes)


def run_nodes(nodes, ids, worker_count=1):
    """Run one sequence through a graph without attention, and return the last node's output."""
    length = len(ids)
    cache = torch.empty(1, 0, 2, 0, length, 0)
    positions = torch.arange(length)[None]
    arguments = (ids[None], [0], 0, length, cache, positions, length, worker_count)
    return GuardedInterpreter().run_program(build_program(nodes), *arguments)[:, 0]


def run_operation(op, x, *weights, output_width=None, scalar=0.0):
    source = make_input(x)
    node = Node(op, Activation(output_width or x.shape[1]), (source.output, *weights), scalar)
    return run_nodes([source, node], torch.arange(len(x)))


def run_linear(x, weight, is_int8, worker_count=1):
    source = make_input(x)
    node = Node(Op.LINEAR, Activation(len(weight)), (source.output, weight))
    return run_nodes([source, quantize_linear(node) if is_int8 else node], torch.arange(len(x)), worker_count)


@pytest.mark.parametrize(("is_int8", "tolerance"), [(False, 0.01), (True, 0.5)])
@given(ROW_COUNTS, st.integers(1, 300), st.integers(1, 700), st.integers(2, 5))
def test_matmul_is_correct_and_independent_of_partitions_and_other_rows(
    is_int8, tolerance, row_count, width, output_count, worker_count
):
    x = torch.randn(row_count, width)
    weight = torch.randint(-127, 128, (output_count, width)).float()
    weight[:, 0] = 127  # makes the quantization exact
    result = run_linear(x, weight, is_int8)
    assert_close(result, x @ weight.T, atol=tolerance, rtol=0)
    assert run_linear(x, weight, is_int8, worker_count).equal(result)
    assert run_linear(x[:1], weight, is_int8).equal(result[:1])


def test_int8_matmul_does_not_overflow_and_preserves_zero_and_nan():
    x = torch.tensor([[1.0], [0.0], [1.0]]).repeat(1, 16384)
    x[2, 7] = torch.nan
    result = run_linear(x, torch.full((1, 16384), 127.0), is_int8=True)
    assert_close(result, torch.tensor([[127.0 * 16384], [0], [torch.nan]]), equal_nan=True)


def test_int8_offsets_cancel_the_rounding_error_for_the_typical_input():
    x = torch.randn(1, 70)
    weight = torch.randn(21, 70)
    source = make_input(x)
    node = quantize_linear(Node(Op.LINEAR, Activation(21), (source.output, weight)), typical_input=x[0])
    assert_close(run_nodes([source, node], torch.arange(1)), x @ weight.T, atol=2e-3, rtol=0)


@pytest.mark.parametrize("op", UNARY_REFERENCES)
def test_unary_kernel_matches_torch_at_extreme_values(op):
    extremes = torch.tensor([-1e30, -200, -87, -20, -1e-9, 0, 0.3, 20, 87, 200, 1e30, torch.nan])
    x = torch.cat((extremes, 3 * torch.randn(27))).view(3, 13)
    assert_close(run_operation(op, x), UNARY_REFERENCES[op](x.double()).float(), equal_nan=True)


@given(ROW_COUNTS, WIDTHS, st.integers(1, 4))
def test_binary_and_norm_kernels_repeat_a_narrow_weight(row_count, width, repetition_count):
    x = torch.randn(row_count, repetition_count, width)
    weight = torch.randn(width)
    expected_results = {
        Op.ADD: x + weight,
        Op.MUL: x * weight,
        Op.RMS_NORM: F.rms_norm(x, [width], weight, 0.01),
        Op.LAYER_NORM: F.layer_norm(x, [width], weight, eps=0.01),
    }
    for op, expected in expected_results.items():
        assert_close(run_operation(op, x.flatten(1), weight, scalar=0.01), expected.flatten(1))


@given(ROW_COUNTS, WIDTHS)
def test_gather_selects_from_both_inputs(row_count, width):
    x, y = torch.randn(2, row_count, width)
    indices = torch.randperm(2 * width)
    sources = [make_input(x), make_input(y)]
    node = Node(Op.GATHER, Activation(2 * width), (sources[0].output, sources[1].output, indices))
    assert run_nodes([*sources, node], torch.arange(row_count)).equal(torch.cat((x, y), dim=1)[:, indices])


@pytest.mark.parametrize("token_id", [-1, 3, 2**62])
def test_embedding_rejects_an_id_out_of_range(token_id):
    with pytest.raises(IndexError):
        run_nodes([make_input(torch.randn(3, 5))], torch.tensor([0, token_id]))


@given(*[st.integers(1, 3)] * 4, st.integers(1, 37), st.integers(0, 40))
def test_attention_updates_the_cache_and_skips_padding(batch_size, length, kv_head_count, group_size, head_dim, start):
    end = start + length
    q = torch.randn(batch_size, kv_head_count * group_size, length, head_dim)
    k, v = torch.randn(2, batch_size, kv_head_count, length, head_dim)
    sources = [make_input(x.transpose(1, 2).reshape(batch_size * length, -1)) for x in (q, k, v)]
    inputs = tuple(source.output for source in sources)
    program = build_program([*sources, Node(Op.ATTENTION, Activation(inputs[0].width), inputs, head_dim**-0.5)])
    ids = F.pad(torch.arange(batch_size * length).view(batch_size, length), (start, 0))
    cache = add_guards(torch.randn(batch_size, 1, 2, kv_head_count, end, head_dim))
    unclamped_positions = torch.arange(end) - torch.arange(batch_size)[:, None] % (start + 1)
    positions = add_guards(unclamped_positions.clamp_min(0))

    rows = list(range(batch_size))
    result = GuardedInterpreter().run_program(program, ids, rows, start, end, cache, positions, length, 1)

    keys, values = cache[:, 0].unbind(1)
    assert keys[:, :, start:].equal(k)
    assert values[:, :, start:].equal(v)
    mask = torch.ones(length, end).tril(start).bool() & (unclamped_positions >= 0)[:, None, None]
    expected = F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
    assert_close(result, expected.permute(2, 0, 1, 3).flatten(2))


@given(st.integers(2, 200), st.data())
def test_checksum_detects_swapped_and_negated_elements(element_count, data):
    original = torch.randn(element_count)
    indices = data.draw(st.lists(st.integers(0, element_count - 1), min_size=2, max_size=2, unique=True))
    swapped = original.clone()
    swapped[indices] = original[indices[::-1]]
    negated = original.clone()
    negated[indices] *= -1
    expected, unchanged, *changed = compute_checksums([original, add_guards(original), swapped, negated])
    assert unchanged == expected
    assert expected not in changed


def test_thread_tuner_follows_a_changing_load():
    tuner = ThreadTuner()
    for all_threads_time, one_thread_time in ((1, 1.5), (20, 2), (2, 4), (2, 1), (1, 2)):
        choices = []
        for _ in range(2000):
            choices.append(tuner.use_all_threads)
            tuner.record_step(all_threads_time if tuner.use_all_threads else one_thread_time)
        assert choices[1000:].count(all_threads_time < one_thread_time) > 900
