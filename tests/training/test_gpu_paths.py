"""CUDA graphs of the training step, and packed rows. Without a GPU, capture and the attention kernel are mocked."""

import copy
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS, load_run_weights, read_run_metrics
from torch.testing import assert_close
from training_support import train_until_interrupted

import tinygpt
from tinygpt.data.batches import IGNORE_INDEX, balance_by_length, pack_rows, pad_rows
from tinygpt.data.token_store import Tokens
from tinygpt.training import run
from tinygpt.training.model import packed_attention
from tinygpt.training.planning import step_timer
from tinygpt.training.planning.shape import Budget
from tinygpt.training.runtime import step_graphs
from tinygpt.training.runtime.hardware import Hardware
from tinygpt.training.trainer import Trainer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class MockGraphStream:
    """A replay calls the captured function again, so it too reads only the static inputs."""

    activate = staticmethod(nullcontext)

    def capture(self, function):
        return function

    def limit_pending_steps(self):
        pass


def compute_varlen_attention(query, key, value, boundaries, _, max_length, __, *, scale, window_size, enable_gqa):
    assert window_size == (-1, 0) and boundaries[-1] == len(query) and boundaries.diff().max() <= max_length
    outputs = [
        F.scaled_dot_product_attention(
            *(tensor[start:end].transpose(0, 1) for tensor in (query, key, value)),
            is_causal=True,
            scale=scale,
            enable_gqa=enable_gqa,
        )
        for start, end in pairwise(boundaries.tolist())
        if end > start
    ]
    return torch.cat(outputs, dim=1).transpose(0, 1)


@pytest.fixture(params=DEVICES)
def options(request, monkeypatch):
    """Options for a run that takes the GPU paths."""
    if request.param == "cpu":
        monkeypatch.setattr(step_graphs, "GraphStream", MockGraphStream)
        monkeypatch.setattr(packed_attention, "varlen_attn", compute_varlen_attention)
        monkeypatch.setattr(
            "tinygpt.training.planning.formulas.can_pack_rows", lambda budget: budget.precision == "bf16"
        )
        monkeypatch.setattr(run, "can_capture_steps", lambda *_: True)
        monkeypatch.setattr(packed_attention, "DEVICE_TYPES", ("cpu",))
    return TINY_OPTIONS | {"device": request.param, "context": 64}


@pytest.fixture
def trainers(monkeypatch):
    created, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self, *arguments: (created.append(self), train(self, *arguments)))
    return created


def disable_gpu_paths(monkeypatch):
    monkeypatch.setattr(run, "can_capture_steps", lambda *_: False)
    monkeypatch.setattr(packed_attention, "DEVICE_TYPES", ())


def read_training_losses(result):
    return [record["train_loss"] for record in read_run_metrics(result) if "train_loss" in record]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_replayed_steps_equal_eager_steps(text_file, options, trainers, monkeypatch, optimizer):
    options |= {"context": 128, "dropout": 0.1, "optimizer": optimizer}
    replayed = tinygpt.train(text_file, out="replayed", **options)
    # One graph is for short windows, and one for the whole context.
    assert [graph.is_verified for graph in trainers[0].run_step.graphs.values()] == [True, True]
    disable_gpu_paths(monkeypatch)
    eager = tinygpt.train(text_file, out="eager", **options)
    assert read_training_losses(replayed) == pytest.approx(read_training_losses(eager), rel=1e-3)
    assert replayed.loss == pytest.approx(eager.loss, rel=1e-3)


@pytest.mark.parametrize("kind", ["chat", "task", "lora"])
def test_packed_rows_train_like_padded_rows(chat_file, task_file, text_run, options, trainers, monkeypatch, kind):
    options |= {"precision": "bf16", "dropout": 0.1}
    if kind == "lora":
        options = {name: options[name] for name in ("steps", "batch_size", "precision", "device")}
        options |= {"from_": text_run, "lora": True, "context": 64}
    data = task_file if kind == "task" else chat_file
    packed = tinygpt.train(data, out="packed", **options)
    assert trainers[0].model.packs_rows and 0 < len(trainers[0].run_step.graphs) < 6
    disable_gpu_paths(monkeypatch)
    padded = tinygpt.train(data, out="padded", **options)
    assert read_training_losses(packed) == pytest.approx(read_training_losses(padded), rel=0.02)


def test_a_run_with_graphs_and_packed_rows_resumes_exactly(task_file, options):
    options |= {"precision": "bf16"}
    uninterrupted = tinygpt.train(task_file, out="uninterrupted", **options)
    train_until_interrupted(task_file, 7, **options)
    assert_close(
        load_run_weights(tinygpt.train(task_file, out="run", **options)),
        load_run_weights(uninterrupted),
        atol=0,
        rtol=0,
    )


def test_a_graph_that_skips_the_update_is_rejected(text_file, options, trainers, monkeypatch, capsys):
    expected = tinygpt.train(text_file, out="expected", **options)
    second_loss = torch.tensor(read_training_losses(expected)[1], device=options["device"])
    monkeypatch.setattr(step_graphs.GraphStream, "capture", lambda *_: lambda: second_loss)
    actual = tinygpt.train(text_file, out="actual", **options)
    assert "without CUDA graphs, and therefore more slowly: the gradient averages differ" in capsys.readouterr().err
    assert not trainers[1].run_step.graphs and actual.loss == pytest.approx(expected.loss, rel=1e-3)


def test_a_graph_that_ignores_its_new_inputs_is_rejected(text_file, options, monkeypatch, capsys):
    def capture_with_frozen_inputs(_, function):
        return partial(function.func, *copy.deepcopy(function.args))

    monkeypatch.setattr(step_graphs.GraphStream, "capture", capture_with_frozen_inputs)
    result = tinygpt.train(text_file, **options)
    assert "without CUDA graphs" in capsys.readouterr().err
    assert "CUDA graphs" not in (result.folder / "README.md").read_text()


@pytest.mark.gpu
def test_a_step_that_cannot_be_captured_runs_eagerly(text_file, monkeypatch, capsys):
    options = TINY_OPTIONS | {"device": "cuda"}
    expected, train_step = tinygpt.train(text_file, out="expected", **options), Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda *arguments: train_step(*arguments).cpu().cuda())
    assert tinygpt.train(text_file, out="actual", **options).loss == pytest.approx(expected.loss, rel=1e-3)
    assert "without CUDA graphs" in capsys.readouterr().err
    assert torch.randn(2, device="cuda").isfinite().all()  # a failed capture can leave the generator unusable


def test_a_model_that_ignores_sequence_boundaries_trains_on_padded_rows(
    chat_file, text_run, options, trainers, monkeypatch
):
    def drop_boundaries(*arguments, cu_seq_lens_q=None, **keywords):
        return packed_attention.compute_packed_attention(*arguments, **keywords)

    packed_attention.AttentionInterface.register("without_boundaries", drop_boundaries)
    monkeypatch.setattr(packed_attention, "IMPLEMENTATION_NAME", "without_boundaries")
    tinygpt.train(
        chat_file, from_=text_run, steps=2, context=64, batch_size=8, precision="bf16", device=options["device"]
    )
    assert trainers[0].plan.packs_rows and not trainers[0].model.packs_rows


@given(st.lists(st.tuples(st.integers(1, 15), st.integers(1, 15)), min_size=1, max_size=40))
def test_a_packed_row_holds_the_inputs_and_targets_of_padded_rows(row_lengths):
    is_answer = np.concatenate([np.arange(prompt + answer) >= prompt for prompt, answer in row_lengths])
    ends = np.cumsum([sum(lengths) for lengths in row_lengths])
    spans = np.column_stack((np.r_[0, ends[:-1]], ends, ends))
    tokens = Tokens(np.arange(1, ends[-1] + 1), spans, (), is_answer)

    def get_examples(batch):
        is_target = batch.targets[0] != IGNORE_INDEX
        indices = batch.logit_positions[is_target]
        return batch.input_ids.flatten()[indices], batch.token_indices[indices], batch.targets[0, is_target]

    packed, padded = (build(tokens, spans, 32, 32 * np.arange(len(spans))) for build in (pack_rows, pad_rows))
    assert_close(get_examples(packed), get_examples(padded))
    lengths = packed.sequence_boundaries.diff()
    assert (
        packed.token_count == padded.token_count and lengths.max() <= 32 and lengths.sum() == packed.input_ids.numel()
    )
    assert packed.position_ids[0, : packed.token_count].tolist() == [
        i for row in row_lengths for i in range(sum(row) - 1)
    ]


@given(st.lists(st.integers(2, 500), min_size=8, max_size=100), st.integers(1, 8))
def test_balanced_groups_differ_by_less_than_the_longest_row(lengths, group_count):
    lengths = np.array(lengths)
    groups = balance_by_length(lengths, group_count)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert np.ptp([len(group) for group in groups]) <= 1
    assert np.ptp([lengths[group].sum() for group in groups]) <= lengths.max()


@pytest.mark.parametrize("device", DEVICES)
def test_the_planned_speed_is_that_of_the_timed_steps(monkeypatch, device):
    monkeypatch.setattr(step_timer, "PROBE_SHAPES", ((2, 32), (4, 64), (8, 4096)))
    monkeypatch.setattr(step_timer, "GPU_BATCH_TOKENS", 512)
    ticks = iter([0, 3, 0, 0.3, 0, 30, 0, 0.3])  # three steps of 1 s, then of 10 s at half of the depth
    monkeypatch.setattr(step_timer, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    rng_state = torch.get_rng_state()
    budget = Budget(device, "fp32", seconds=1000, training_seconds=1000)
    budget = step_timer.measure_step_speed(budget, Hardware(torch.device(device), "fp32", 1))
    small, large = (timing.parameter_count for timing in budget.step_timings)  # the third is beyond the budget
    assert budget.estimate_run_tokens(small) == pytest.approx(1000 * 512)
    assert budget.estimate_run_tokens(large) == pytest.approx(1000 * 512 / 20)
    assert 1000 * 512 / 20 < budget.estimate_run_tokens((small + large) // 2) < 1000 * 512
    assert torch.get_rng_state().equal(rng_state)
