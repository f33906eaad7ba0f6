"""The fused training kernels, against torch."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS, build_random_model, make_random_ids
from torch import nn
from torch.testing import assert_close

import modeling_tinygpt
import tinygpt
from tinygpt.kernels import jit, thread_pool
from tinygpt.kernels.self_check import KernelMismatchError
from tinygpt.kernels.training import modules
from tinygpt.kernels.training.attention import Attention
from tinygpt.kernels.training.matmul import has_kernel, multiply_matrices
from tinygpt.kernels.training.modules import FusedAttention, FusedLinear, FusedMLP, check_fused_kernels, fuse_modules
from tinygpt.kernels.training.rowwise import CrossEntropy, RMSNorm, SwiGLU
from tinygpt.storage.atomic import compute_checksum
from tinygpt.training.model import cpu_kernels

MATMUL_TOLERANCES = {torch.float32: 2e-6, torch.int16: 1e-3, torch.bfloat16: 1.2e-2}  # relative, by matmul dtype
STORAGE_DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
SEEDS = st.integers(0, 2**16)


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


def assert_same_function(fused, reference, *inputs):
    """Compare the output and the gradients with those of the reference function in float64."""
    tolerance = 1e-2 if inputs[0].dtype == torch.bfloat16 else 2e-5
    fused_inputs = [x.requires_grad_() for x in inputs]
    reference_inputs = [x.double().requires_grad_() for x in inputs]
    output = fused(*(x.clone() for x in fused_inputs))
    expected_output = reference(*reference_inputs)
    grad_output = torch.randn_like(output)
    results = [output, *torch.autograd.grad(output, fused_inputs, grad_output)]
    expected_results = [expected_output, *torch.autograd.grad(expected_output, reference_inputs, grad_output.double())]
    for actual, expected in zip(results, expected_results, strict=True):
        assert_close(actual.double(), expected, rtol=0, atol=tolerance * max(expected.abs().max().item(), 1))


@pytest.mark.parametrize("dtype", MATMUL_TOLERANCES)
@given(st.integers(1, 210), st.integers(1, 40) | st.integers(250, 1100), st.integers(1, 140), st.integers(0, 3), SEEDS)
def test_matmul_is_accurate_at_any_size_scale_and_layout(dtype, m, k, n, layout, seed):
    torch.manual_seed(seed)
    a = torch.randn(m, k) * 10 ** (6 * torch.rand(m, 1) - 6)
    b = torch.randn(k, n) * 10 ** (6 * torch.rand(n) - 3)
    if layout & 1:  # column-major
        a = a.T.contiguous().T
    if layout & 2:
        b = b.T.contiguous().T
    error = multiply_matrices(a, b, dtype) - a.double() @ b.double()
    assert (error.abs() <= MATMUL_TOLERANCES[dtype] * a.norm(dim=1, keepdim=True) * b.norm(dim=0)).all()


@pytest.mark.parametrize("dtype", MATMUL_TOLERANCES)
def test_matmul_does_not_overflow_and_preserves_zero_and_nan(dtype):
    a = torch.tensor([3.0, -3.0, 0.0, 1.0])[:, None].repeat(1, 5000)
    a[3, 7] = torch.nan
    expected = torch.tensor([[45e3], [-45e3], [0], [torch.nan]])
    assert_close(multiply_matrices(a, a[:1].T, dtype), expected, rtol=MATMUL_TOLERANCES[dtype], atol=0, equal_nan=True)


@pytest.mark.skipif(not has_kernel(torch.float32), reason="needs x86")
def test_matmul_flushes_denormals_without_affecting_torch():
    tiny, large = torch.full((300, 300), 1e-40), torch.full((300, 300), 1e20)
    assert not multiply_matrices(tiny, large, torch.float32).any()
    assert (tiny * large).all()


@given(st.integers(1, 70), st.integers(2, 70), SEEDS)
def test_rms_norm(row_count, width, seed):
    torch.manual_seed(seed)
    x, gain = torch.randn(2, row_count, width), torch.randn(width)
    assert_same_function(
        lambda x, gain: RMSNorm.apply(x, gain, 0.01), lambda x, gain: F.rms_norm(x, (width,), gain, 0.01), x, gain
    )


@given(st.integers(1, 70), st.integers(1, 70), STORAGE_DTYPES, st.sampled_from([1, 100]), SEEDS)
def test_swiglu(row_count, width, dtype, scale, seed):
    torch.manual_seed(seed)
    x = (scale * torch.randn(row_count, 2 * width)).to(dtype)
    assert_same_function(SwiGLU.apply, lambda x: F.silu(x[:, :width]) * x[:, width:], x)


@given(st.integers(1, 70), st.integers(1, 90), STORAGE_DTYPES, st.sampled_from([0.0, 0.1]), SEEDS)
def test_cross_entropy(row_count, vocab_size, dtype, smoothing, seed):
    torch.manual_seed(seed)
    targets = torch.randint(vocab_size, (row_count,))
    targets[torch.rand(row_count) < 0.2] = -100
    weights = torch.rand(row_count)

    def reference(logits):
        return (F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing) * weights).sum()

    logits = (torch.randn(row_count, vocab_size) * 30 ** torch.rand(row_count, 1)).to(dtype)
    assert_same_function(lambda logits: CrossEntropy.apply(logits, targets, weights, smoothing), reference, logits)


@pytest.mark.parametrize(
    ("targets", "error"), [([0, 5], IndexError), ([0], ValueError), ([[0, 1], [2, 3]], ValueError)]
)
def test_cross_entropy_requires_one_valid_target_per_row(targets, error):
    targets = torch.tensor(targets)
    with pytest.raises(error):
        CrossEntropy.apply(torch.randn(2, 5), targets, torch.ones(targets.shape), 0.0)


@pytest.mark.parametrize(
    ("width", "has_norm", "dtype"), [(32, True, torch.float32), (64, False, torch.float32), (32, True, torch.bfloat16)]
)
@given(st.integers(1, 3), st.integers(1, 100), st.integers(1, 2), st.integers(1, 3), SEEDS)
def test_attention(width, has_norm, dtype, batch_size, length, kv_head_count, group_size, seed):
    torch.manual_seed(seed)
    angles = 6 * torch.rand(length, width // 2)
    cos, sin = angles.cos().repeat(1, 2), torch.cat((-angles.sin(), angles.sin()), dim=1)

    def reference(qkv, gains=None):
        q, k, v = (
            qkv.unflatten(2, (-1, width))
            .transpose(1, 2)
            .split([kv_head_count * group_size, kv_head_count, kv_head_count], dim=1)
        )
        if has_norm:
            q, k = F.rms_norm(q, (width,), gains[0], 0.01), F.rms_norm(k, (width,), gains[1], 0.01)
        q, k = (modeling_tinygpt.apply_rope(x, (cos.double(), sin.double())) for x in (q, k))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)

    inputs = [torch.randn(batch_size, length, kv_head_count * (group_size + 2) * width).to(dtype)]
    if has_norm:
        inputs.append(torch.randn(2, width))
    assert_same_function(
        lambda qkv, gains=None: Attention.apply(qkv, gains, cos, sin, group_size, 0.01), reference, *inputs
    )


def compute_gradients(model, **inputs):
    model.zero_grad()
    ids = make_random_ids(3, 9)
    model(ids, labels=ids, use_cache=False, **inputs).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_fusion_preserves_gradients(reference, **inputs):
    fused = copy.deepcopy(reference)
    fuse_modules(fused, torch.float32)
    assert list(fused.state_dict()) == list(reference.state_dict())
    torch.manual_seed(0)
    expected = compute_gradients(reference, **inputs)
    torch.manual_seed(0)
    assert_close(compute_gradients(fused, **inputs), expected, atol=1e-4, rtol=1e-3)
    return fused


@pytest.mark.parametrize(
    "config_fields",
    [
        {"num_key_value_heads": 2, "attention_bias": True, "mlp_bias": True},
        {"head_dim": 12, "hidden_act": "gelu"},
        {"norm_type": "layernorm", "tie_word_embeddings": False},
        {"position_embedding_type": "learned"},
        {"attention_dropout": 0.5},
    ],
)
def test_fused_model_has_the_reference_names_and_gradients(config_fields):
    assert_fusion_preserves_gradients(build_random_model(**{"head_dim": 32} | config_fields).train())


def test_fused_model_supports_masks_frozen_weights_and_gradient_checkpointing():
    reference = build_random_model(head_dim=32).train()
    assert_fusion_preserves_gradients(reference, attention_mask=(torch.arange(9) != 3).long().repeat(3, 1))
    reference.activation_checkpointing_enable()
    for name, parameter in reference.named_parameters():
        parameter.requires_grad = "norm" not in name and "k_proj" not in name
    block = assert_fusion_preserves_gradients(reference).model.layers[0]
    assert (type(block.self_attn), type(block.mlp), type(block.mlp.up_proj)) == (FusedAttention, FusedMLP, FusedLinear)


@pytest.mark.parametrize(
    "edit",
    [
        lambda block, patch: setattr(block.mlp, "act_fn", nn.Tanh()),
        lambda block, patch: setattr(block.mlp, "up_proj", nn.Sequential(block.mlp.up_proj, nn.Tanh())),
        lambda block, patch: setattr(block.self_attn, "scaling", 1.0),
        lambda block, patch: setattr(block.self_attn, "k_norm", nn.Identity()),
        lambda block, patch: block.self_attn.v_proj.register_forward_hook(lambda _, __, y: 2 * y),
        lambda block, patch: block.self_attn.q_norm.register_forward_hook(lambda _, __, y: 2 * y),
        lambda block, patch: patch(modeling_tinygpt, "apply_rope", lambda x, rotation: x),
        lambda block, patch: patch(type(block.mlp), "forward", lambda self, x: self.down_proj(self.up_proj(x))),
    ],
)
def test_edited_model_keeps_its_behaviour(edit, monkeypatch):
    reference = build_random_model(head_dim=32).train()
    edit(reference.model.layers[0], monkeypatch.setattr)
    assert_fusion_preserves_gradients(reference)


def test_gradients_are_independent_of_the_thread_count(set_thread_count, monkeypatch):
    results = []
    for thread_count, has_openmp in ((1, True), (3, True), (2, False)):
        set_thread_count(thread_count)
        if not has_openmp:
            monkeypatch.setattr(thread_pool, "_openmp_parallel", None)
        torch.manual_seed(0)
        model = build_random_model(head_dim=32).train()
        fuse_modules(model, torch.int16)
        results.append(compute_gradients(model))
    assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", MATMUL_TOLERANCES)
def test_self_check_passes_and_detects_a_wrong_kernel(dtype, monkeypatch):
    config = build_random_model(head_dim=32).config
    check_fused_kernels(config, dtype)
    monkeypatch.setattr(modules.SwiGLU, "apply", lambda x: x.chunk(2, dim=-1)[0] * x.chunk(2, dim=-1)[1])
    with pytest.raises(KernelMismatchError):
        check_fused_kernels(config, dtype)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fused_run_matches_the_reference_and_falls_back_without_llvm(precision, text_file, monkeypatch, capsys):
    def train(output_directory):
        options = TINY_OPTIONS | {"steps": 20, "head_dim": 32, "precision": precision}
        return tinygpt.train(text_file, out=output_directory, **options)

    def compute_weights_checksum(run):
        return compute_checksum(run.folder / "model.safetensors")

    reference = train("plain")
    monkeypatch.setattr(cpu_kernels, "MIN_FUSED_FLOPS", 0)
    fused = train("fused")
    assert fused.loss == pytest.approx(reference.loss, rel=0.01)
    # The weights show that the kernels ran. The two losses may round to the same value.
    assert compute_weights_checksum(fused) != compute_weights_checksum(reference)
    monkeypatch.setattr(jit, "_compile_kernel", lambda *_, **__: __import__("no_llvm"))
    assert compute_weights_checksum(train("without")) == compute_weights_checksum(reference)
    assert "without the fused kernels" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("level", ["avx2", "default"])
def test_kernels_with_narrower_instruction_sets(level):
    command = [sys.executable, "-m", "pytest", "-q", "-x", __file__, "-m", "not slow", "-k", "not run"]
    subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": level}, check=True)
