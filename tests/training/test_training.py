"""Single-process training runs, the loss, dropout and the optimizer."""

import copy
import itertools
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from support import (
    BLOCK_TINYGPT_IMPORTS,
    TINY_OPTIONS,
    build_flags,
    build_random_model,
    load_run_weights,
    make_random_ids,
    read_directory_files,
    read_run_metrics,
    run_python,
)
from torch.testing import assert_close
from transformers import AutoTokenizer, pipeline

import tinygpt
from tinygpt.storage.model_files import PUBLISHED_FILES, list_published_files
from tinygpt.training.loss import compute_causal_lm_loss
from tinygpt.training.model.cpu_kernels import apply_bmm_attention, compute_bmm_attention
from tinygpt.training.model.dropout import DropoutMasks
from tinygpt.training.optimizer import MuonAdamW, orthogonalize, orthogonalize_in_blocks
from tinygpt.training.prepared_model import PreparedModel


def test_run_directory_is_complete_and_contains_no_local_path(text_run, text_file):
    assert {file.name for file in text_run.iterdir()} == {
        *list_published_files(text_run),
        "metrics.jsonl",
        "checkpoints",
    }
    assert not any(str(text_file.parents[1]).encode() in (text_run / name).read_bytes() for name in PUBLISHED_FILES)
    assert all(name.startswith("model.") for name in load_run_weights(text_run))
    assert json.loads((text_run / "checkpoints/run.json").read_text())["format"] == 3
    scores = [record["val_bits_per_byte"] for record in read_run_metrics(text_run) if "val_loss" in record]
    assert scores[-1] < scores[0] < 6
    card = ModelCard.load(text_run / "README.md")
    assert card.data.pipeline_tag == "text-generation" and f"{min(scores):.3f} bits per byte" in card.text


@pytest.mark.slow
def test_moved_run_directory_loads_with_and_without_the_package(text_run):
    shutil.copytree(text_run, "my model.v1", ignore=shutil.ignore_patterns("checkpoints"))
    expected = pipeline("text-generation", "my model.v1")("The", do_sample=False, max_new_tokens=20)[0][
        "generated_text"
    ]
    assert expected == tinygpt.generate(text_run, "The", greedy=True, max_new_tokens=20)
    program = """
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline
for auto_class in (AutoModel, AutoTokenizer, AutoModelForCausalLM):
    loaded = auto_class.from_pretrained("my model.v1", trust_remote_code=True)
loaded.save_pretrained("resaved")
AutoModelForCausalLM.from_pretrained("resaved", trust_remote_code=True)
generator = pipeline("text-generation", "my model.v1", trust_remote_code=True)
print(generator("The", do_sample=False, max_new_tokens=20)[0]["generated_text"], end="")
"""
    assert run_python("-c", BLOCK_TINYGPT_IMPORTS + program)[0] == expected


def test_loading_never_executes_code_in_the_run_directory(text_run):
    shutil.copytree(text_run, "copy")
    for file in Path("copy").glob("*.py"):
        file.write_text("raise SystemExit('it ran')")
    assert tinygpt.generate("copy", "The", greedy=True) == tinygpt.generate(text_run, "The", greedy=True)


def test_seed_determines_the_weights_and_the_global_rng_state_is_preserved(text_file):
    rng_state = torch.get_rng_state()
    first, same_seed, other_seed = (
        tinygpt.train(text_file, out=name, seed=seed, **TINY_OPTIONS)
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert_close(load_run_weights(first), load_run_weights(same_seed), atol=0, rtol=0)
    assert first.loss != other_seed.loss
    assert torch.get_rng_state().equal(rng_state)


@pytest.mark.parametrize("data_fixture", ["text_file", "chat_file"])
@pytest.mark.parametrize("memory_options", [{"micro_batch_size": 3}, {"gradient_checkpointing": True}])
def test_micro_batches_and_gradient_checkpointing_preserve_the_result(request, data_fixture, memory_options):
    file, options = request.getfixturevalue(data_fixture), TINY_OPTIONS | {"dropout": 0.1}
    expected, actual = (
        tinygpt.train(file, out="a", **options),
        tinygpt.train(file, out="b", **options, **memory_options),
    )
    assert_close(load_run_weights(actual), load_run_weights(expected), atol=2e-3, rtol=0)
    assert read_run_metrics(actual)[0]["train_loss"] == pytest.approx(
        read_run_metrics(expected)[0]["train_loss"], rel=1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16"},
        {"optimizer": "adamw", "tie_embeddings": False, "kv_heads": 1},
        {"positions": "learned", "norm": "layernorm", "activation": "gelu", "bias": True, "qk_norm": False},
        {"positions": "sinusoidal", "activation": "relu", "documents": "line"},
    ],
)
def test_other_configurations_learn_and_the_saved_model_has_the_reported_loss(text_file, options):
    Path("val.txt").write_text("An assignment binds the name of the object to a value.\n" * 5)
    result = tinygpt.train(text_file, val="val.txt", **TINY_OPTIONS | {"steps": 40} | options)
    assert result.loss < read_run_metrics(result)[0]["train_loss"] - 0.5
    evaluation = tinygpt.eval(result, "val.txt", documents=options.get("documents", "file"))
    assert evaluation["loss"] == pytest.approx(result.loss, rel=0.01)


@pytest.mark.slow
def test_overfitted_run_saves_the_best_model(text_file):
    text = text_file.read_text()
    Path("small.txt").write_text(text[:1500])
    Path("val.txt").write_text(text[20_000:21_000])
    result = tinygpt.train("small.txt", val="val.txt", dropout=0, weight_decay=0, **TINY_OPTIONS | {"steps": 200})
    losses = [record["val_loss"] for record in read_run_metrics(result) if "val_loss" in record]
    assert tinygpt.eval(result, "val.txt")["loss"] == pytest.approx(min(losses), rel=1e-4)
    assert min(losses) < losses[-1] - 0.3


def test_divergence_is_reported_and_never_overwrites_the_best_model(text_file, text_run):
    with pytest.raises(tinygpt.TinyGPTError, match="diverged"):
        tinygpt.train(text_file, from_=text_run, out="diverged", steps=20, learning_rate=1e30, save_every=1)
    assert_close(load_run_weights("diverged"), load_run_weights(text_run), atol=0, rtol=0)


def test_run_from_a_finished_run_extends_the_context_and_leaves_the_source_unchanged(text_file, text_run):
    source_files = read_directory_files(text_run)
    result = tinygpt.train(text_file, from_=text_run, out="longer", steps=60, context=64)
    assert result.loss < read_run_metrics(result)[0]["val_loss"] and read_run_metrics(result)[0]["step"] == 0
    assert tinygpt.load(result).config.max_position_embeddings == 64
    assert read_directory_files(text_run) == source_files


@pytest.mark.parametrize("name", ["", "tokenizer.json"])
def test_a_tokenizer_is_reused(chat_file, text_run, name):
    result = tinygpt.train(chat_file, column="response", tokenizer=text_run / name, steps=2)
    assert AutoTokenizer.from_pretrained(result).get_vocab() == AutoTokenizer.from_pretrained(text_run).get_vocab()


def test_insufficient_time_budget_warns_and_saves_a_model(text_file, capsys):
    result = tinygpt.train(text_file, minutes=0.001)
    assert "too short" in capsys.readouterr().err
    assert tinygpt.load(result).config.max_position_embeddings >= 256


@pytest.mark.slow
def test_short_list_of_names_is_learned():
    names = [
        "".join(parts) for parts in itertools.product(("Ka", "Mi", "Ro", "Su", "Te"), "lmnrs", "aeiou", ("n", "ra"))
    ]
    random.Random(0).shuffle(names)
    Path("names.txt").write_text("\n".join(names))
    samples = tinygpt.generate(tinygpt.train("names.txt", documents="line", precision="fp32"), samples=20, seed=0)
    assert sum(sample in names for sample in samples) >= 12


def test_dry_run_returns_the_plan_and_writes_nothing(text_file):
    plan = tinygpt.train(text_file, dry_run=True, size="4m", learning_rate=0.007, batch_size=3, dropout=0.25)
    assert all(part in plan for part in ("layers 4, width 256", "rate 0.007", "batch 3", "dropout 0.25", "5 min"))
    assert not Path("runs").exists()


def test_metrics_are_logged_to_tensorboard(text_file):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = tinygpt.train(text_file, report_to="tensorboard", **TINY_OPTIONS)
    logged = EventAccumulator(str(result.folder / "logs/tinygpt")).Reload().Scalars("val_loss")
    assert {event.step: event.value for event in logged} == pytest.approx(
        {record["step"]: record["val_loss"] for record in read_run_metrics(result) if "val_loss" in record}
    )


def test_bmm_attention_matches_sdpa_in_bf16():
    inputs = [torch.randn(2, head_count, 9, 8, requires_grad=True) for head_count in (4, 2, 2)]
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    module = torch.nn.Module()
    module.is_causal = True
    actual, _ = compute_bmm_attention(module, *(tensor.bfloat16() for tensor in inputs), None)
    outputs = actual.transpose(1, 2).float(), expected
    results = [(output, torch.autograd.grad(output.sin().sum(), inputs)) for output in outputs]
    assert_close(*results, atol=0.05, rtol=0.05)


def test_cpu_kernels_match_the_reference_loss_and_gradients():
    reference, ids = build_random_model(num_key_value_heads=2).train(), make_random_ids(3, 9)
    optimized = copy.deepcopy(reference)
    apply_bmm_attention(optimized)
    optimized.loss_function = compute_causal_lm_loss
    expected = reference(ids, labels=ids).loss
    loss = optimized(
        ids[:, :-1], labels=ids[:, 1:], shift_labels=ids[:, 1:], use_cache=False, num_items_in_batch=24
    ).loss
    (expected + loss).backward()
    assert_close(loss, expected)
    assert_close(
        [parameter.grad for parameter in optimized.parameters()],
        [parameter.grad for parameter in reference.parameters()],
        atol=1e-5,
        rtol=1e-3,
    )


def test_dropout_masks_preserve_the_mean_and_are_independent_between_layers():
    masks, hidden_states = DropoutMasks(0.25, width=64, seed=0, device=torch.device("cpu")), torch.ones(8, 100, 64)
    masks.token_indices = torch.arange(800)
    first, second = masks.get_mask(hidden_states, 1) == 0, masks.get_mask(hidden_states, 2) == 0
    assert masks.get_mask(hidden_states, 1).mean().item() == pytest.approx(1, abs=0.02)
    assert (first & second).float().mean().item() == pytest.approx(0.25**2, abs=0.01)


@pytest.mark.parametrize("shape", [(32, 64), (64, 32)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_orthogonalization_preserves_singular_vectors_and_equalizes_singular_values(shape, dtype, tolerance):
    matrix = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0)) * 1e-6
    left, _, right = torch.linalg.svd(matrix[0], full_matrices=False)
    projected = left.T @ orthogonalize(matrix.to(dtype))[0].float() @ right.T
    assert_close(projected, projected.diag().diag(), atol=tolerance, rtol=0)
    assert projected.diag().min() > 0.6 and projected.diag().max() < 1.3


@pytest.mark.parametrize("rank", [0, 1, 4, 200])
def test_orthogonalization_in_bf16_has_a_bounded_spectral_norm(rank):
    generator = torch.Generator().manual_seed(rank)
    matrix = torch.randn(1, 256, rank, generator=generator) @ torch.randn(1, rank, 704, generator=generator)
    assert torch.linalg.matrix_norm(orthogonalize(matrix.bfloat16()).float(), ord=2) < 1.4


@pytest.mark.parametrize(
    ("shape", "block_count", "dim"), [((32, 48), 4, 1), ((48, 16), 2, 2), ((8, 48), 1, 1), ((18, 48), 2, 1)]
)
def test_large_matrix_is_orthogonalized_in_blocks(shape, block_count, dim):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    expected = torch.cat([orthogonalize(block) for block in matrices.chunk(block_count, dim)], dim)
    assert_close(orthogonalize_in_blocks(matrices, 8), expected, atol=1e-4, rtol=0)


def test_optimizer_without_muon_matches_torch_adamw():
    model, reference_model, ids = build_random_model(), build_random_model(), make_random_ids(2, 8)
    optimizer = MuonAdamW(
        model, muon=False, matrix_lr=0.01, embedding_lr=0.01, weight_decay=0.0, dtype=torch.float32, batch_tokens=16
    )
    optimizer.set_schedule(1.0, 0.85)
    reference_optimizer = torch.optim.AdamW(
        reference_model.parameters(), 0.01, betas=(0.9, 0.99), eps=1e-10, weight_decay=0
    )
    for current_model, current_optimizer in [(model, optimizer), (reference_model, reference_optimizer)] * 3:
        current_model(ids, labels=ids).loss.backward()
        current_optimizer.step()
        current_optimizer.zero_grad()
    assert_close(model.state_dict(), reference_model.state_dict(), atol=1e-4, rtol=0)


def compute_reference_muon_weight(weight, gradients, lr, weight_decay):
    """Apply Keller Jordan's Muon after equilibration, in float64, with Newton-Schulz on the singular values."""
    weight = weight.double()
    velocity = 0
    for step, gradient in enumerate(gradient.double() for gradient in gradients):
        momentum = 0.85 + 0.1 * step / 200
        velocity = momentum * velocity + (1 - momentum) * gradient
        update = momentum * velocity + (1 - momentum) * gradient
        update /= torch.outer(update.norm(dim=1), update.norm(dim=0)).sqrt()
        left, values, right = torch.linalg.svd(update, full_matrices=False)
        values = values / (values**4).sum() ** 0.25
        for _ in range(3):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        scale = max(1, weight.shape[0] / weight.shape[1]) ** 0.5
        weight = weight * (1 - lr * weight_decay) - lr * scale * left @ values.diag() @ right
    return weight.float()


def test_muon_matches_the_reference_algorithm():
    model = build_random_model(num_key_value_heads=2)
    settings = {"matrix_lr": 0.05, "embedding_lr": 0, "weight_decay": 0.3, "dtype": torch.float32, "batch_tokens": 16}
    optimizer, initial_weights = MuonAdamW(model, muon=True, **settings), copy.deepcopy(model.state_dict())
    gradients = {name: torch.randn(4, *parameter.shape) for name, parameter in model.named_parameters()}
    for step in range(4):
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name][step].clone()
        optimizer.set_schedule(1.0, 0.85 + 0.1 * step / 200)
        optimizer.step()
    for name, parameter in model.named_parameters():
        expected = (
            compute_reference_muon_weight(initial_weights[name], gradients[name], 0.05, 0.3)
            if "_proj" in name
            else initial_weights[name]
        )
        assert_close(parameter.data, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_existing_accelerator_keeps_its_state(text_file):
    program = f"""
import accelerate, tinygpt
accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
tinygpt.train({str(text_file)!r}, report_to="tensorboard", **{TINY_OPTIONS})
assert accelerator.mixed_precision == accelerate.state.AcceleratorState().mixed_precision == "bf16"
"""
    run_python("-c", program)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")])
def test_micro_batch_size_is_reduced_after_out_of_memory(text_file, monkeypatch, error):
    expected, compute_loss = (
        load_run_weights(tinygpt.train(text_file, out="reference", **TINY_OPTIONS)),
        PreparedModel.compute_loss,
    )

    def compute_loss_with_memory_limit(self, batch, *arguments):
        if len(batch.input_ids) > 1 or self.memory.checkpointing_threshold:
            raise error
        return compute_loss(self, batch, *arguments)

    monkeypatch.setattr(PreparedModel, "compute_loss", compute_loss_with_memory_limit)
    assert_close(load_run_weights(tinygpt.train(text_file, **TINY_OPTIONS)), expected, atol=2e-3, rtol=0)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's MPS")
def test_mps_is_selected_when_available(text_file):
    assert "mps" in (tinygpt.train(text_file, steps=5).folder / "README.md").read_text()


@pytest.mark.ecosystem
@pytest.mark.skipif("OLD_PYTHON" not in os.environ, reason="needs the old environment that .ci/run makes")
def test_model_code_runs_on_the_oldest_supported_python_torch_and_transformers(text_run):
    program = f"""
import json, sys, torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained({str(text_run)!r}, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained({str(text_run)!r}, trust_remote_code=True)
inputs = tokenizer("The", return_tensors="pt")
model(**inputs, labels=inputs.input_ids.clone()).loss.backward()
model.save_pretrained("resaved")
outputs = [model.generate(**inputs, do_sample=False, max_new_tokens=20, num_beams=beams) for beams in (1, 2)]
texts = [tokenizer.decode(ids[0]) for ids in outputs]
print(json.dumps([sys.version[:4], torch.__version__[:4], transformers.__version__[:4], *texts]))
"""
    process = subprocess.run([os.environ["OLD_PYTHON"], "-I", "-c", program], capture_output=True, text=True)
    texts = [tinygpt.generate(text_run, "The", temperature=0, beams=beams, max_new_tokens=20) for beams in (1, 2)]
    assert process.returncode == 0 and "max_length" not in process.stderr, process.stderr
    assert json.loads(process.stdout) == ["3.11", "2.13", "5.17", *texts]
    assert tinygpt.generate("resaved", "The", tokenizer=text_run, greedy=True, max_new_tokens=20) == texts[0]


@pytest.mark.slow
def test_compiled_run_matches_eager_run(text_file, capsys):
    eager, compiled = (
        tinygpt.train(text_file, out=str(is_compiled), compile=is_compiled, dropout=0.1, **TINY_OPTIONS)
        for is_compiled in (False, True)
    )
    assert "Cannot compile" not in capsys.readouterr().err
    assert_close(load_run_weights(compiled), load_run_weights(eager), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_run_without_a_compiler_warns_and_continues(text_file):
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": os.path.abspath("empty")}
    assert (
        "Cannot compile"
        in run_python("-m", "tinygpt", "train", text_file, "--compile", *build_flags(**TINY_OPTIONS), env=env)[1]
    )
