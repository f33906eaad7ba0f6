import math
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS
from training_support import train_until_interrupted
from transformers import AutoTokenizer

import tinygpt
from tinygpt.data.corpus import CorpusStats
from tinygpt.data.token_store import Tokens
from tinygpt.options import TrainOptions
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training.model import cpu_kernels
from tinygpt.training.planning.formulas import PlanInputs
from tinygpt.training.planning.shape import (
    Budget,
    choose_context,
    choose_shape,
    count_parameters,
    count_skipped_parameters,
)
from tinygpt.training.recipes.finetune import FinetuneRecipe
from tinygpt.training.recipes.pretrain import PretrainRecipe
from tinygpt.training.runtime import hardware
from tinygpt.training.runtime.hardware import Hardware

TWO_CORES, ONE_GPU = ("cpu", 1.5e11), ("cuda", 2.5e14)
BYTES = st.floats(4.3, 10).map(lambda power: int(10**power))
SECONDS = st.floats(1, 5).map(lambda power: 10**power)
MACHINES = st.sampled_from([("cpu", 2e10), TWO_CORES, ("mps", 2e12), ONE_GPU, ("cuda", 2e15)])


def build_plan(size, seconds, machine, workers=1, precision="bf16", recipe=PretrainRecipe, **options):
    options = TrainOptions(**options)
    budget = Budget(machine[0], precision, options.steps, seconds, seconds, machine[1], worker_count=workers)
    config = choose_shape(options, budget, CorpusStats("", size, size, 1, False), None)
    if budget.device == "cpu":
        budget = replace(budget, skipped_parameters=count_skipped_parameters(config))
    data = tuple(
        Tokens(np.zeros(0), np.array([[0, count, count]]), ()) for count in (size // 3, min(size // 100, 10**6))
    )
    model = SimpleNamespace(config=config, num_parameters=lambda: count_parameters(config))
    context = choose_context(options, budget, config, None, math.inf)
    inputs = PlanInputs(options, budget, model, None, CorpusStats("", size, size, 1, False), *data, context, 1, size)
    return config, recipe(SimpleNamespace(options=options), None).create_plan(inputs), budget


@given(BYTES, SECONDS, MACHINES)
def test_plans_are_sane_from_20_kb_and_ten_seconds_to_10_gb_and_eight_gpus(size, seconds, machine):
    config, plan, budget = build_plan(size, seconds, machine)
    tokens = min(budget.estimate_run_tokens(count_parameters(config)), plan.steps * plan.batch_tokens)
    assert 0.1 < tokens / count_parameters(config) < 300
    assert tokens / plan.batch_tokens >= 20 and plan.context >= 256
    assert 1e-3 <= plan.learning_rate <= 0.03 and plan.learning_rate * plan.weight_decay < 0.03
    assert 512 <= config.vocab_size <= 2**16
    epochs = tokens / (size / 3)
    assert epochs < 43 and ((plan.dropout > 0) == (epochs > 4) or 3 < epochs < 5)


@given(BYTES, SECONDS, MACHINES)
def test_more_time_never_gives_a_smaller_model(size, seconds, machine):
    smaller, larger = (count_parameters(build_plan(size, duration, machine)[0]) for duration in (seconds, 2 * seconds))
    assert larger >= smaller


def test_with_plenty_of_text_a_gpu_run_is_near_chinchilla():
    config, _, budget = build_plan(10**10, 3600, ONE_GPU)
    assert 10 < budget.estimate_run_tokens(count_parameters(config)) / count_parameters(config) < 40


def test_a_plan_for_steps_does_not_depend_on_the_speed():
    slow, fast = (build_plan(10**7, None, ("cpu", flops), steps=500)[:2] for flops in (1e9, 1e15))
    assert slow == fast


@pytest.mark.parametrize(
    ("seconds", "machine", "compiles"), [(300, TWO_CORES, False), (3600, TWO_CORES, False), (600, ONE_GPU, True)]
)
def test_only_a_run_that_is_long_enough_is_compiled(seconds, machine, compiles):
    assert build_plan(10**10, seconds, machine)[1].compile == compiles
    assert not build_plan(10**5, seconds, machine)[1].compile  # it stops early


def test_a_t4_does_not_compile_for_five_minutes():
    assert not build_plan(10**10, 300, ("cuda", 4e13), precision="fp16")[1].compile


@pytest.mark.parametrize(("machine", "worker_count"), [(TWO_CORES, 64), (ONE_GPU, 8)])
def test_the_batch_grows_with_the_workers_under_minutes_but_not_under_steps(machine, worker_count):
    one_worker, many_workers = (build_plan(10**9, 20, machine, count)[1] for count in (1, worker_count))
    assert many_workers.batch_tokens > one_worker.batch_tokens
    assert (
        build_plan(10**9, None, machine, 1, steps=500)[:2]
        == build_plan(10**9, None, machine, worker_count, steps=500)[:2]
    )


def test_a_dry_run_reports_the_expected_steps(text_file, monkeypatch):
    report = tinygpt.train(
        text_file, dry_run=True, minutes=0.1, layers=12, width=1024, positions="learned", device="cpu"
    )
    assert "too few" in report and "155." in report
    assert "It will stop there" in tinygpt.train(text_file, dry_run=True, minutes=1000, device="cpu")
    monkeypatch.setattr("tinygpt.training.runtime.memory.HOST_BYTES_PER_PARAMETER", {"other": 10**9})
    with pytest.raises(tinygpt.TinyGPTError, match="of memory"):
        tinygpt.train(text_file, dry_run=True, device="cpu")


def test_a_model_saved_in_mid_run_has_trained_on_its_whole_context():
    plan = build_plan(10**7, 300, TWO_CORES)[1]
    assert {plan.get_window_length(step, 0.1) for step in range(10)} == {plan.context // 4, plan.context}
    assert {plan.get_window_length(step, 0.9) for step in range(10)} == {plan.context}


def test_a_dry_run_reports_the_run_in_the_output_directory(text_file, text_run, capsys):
    for steps, expected_message in ((150, "has finished"), (151, "would be refused")):
        assert f"{steps} steps" in tinygpt.train(
            text_file, out=text_run, dry_run=True, **TINY_OPTIONS | {"steps": steps}
        )
        assert expected_message in capsys.readouterr().err


def test_with_steps_the_model_is_sized_for_the_batch_that_was_given(text_file):
    def get_parameter_count(**options):
        return re.search(r"Model +(\S+)", tinygpt.train(text_file, dry_run=True, device="cpu", **options))[1]

    assert (
        get_parameter_count(steps=8, batch_size=64)
        == get_parameter_count(steps=64, batch_size=8)
        != get_parameter_count(steps=8, batch_size=1)
    )


def test_a_dry_run_reports_bad_data_once(run_cli):
    Path("a.txt").write_text("short")
    assert run_cli("train", "a.txt", "--dry-run")[2].count("holds 5 bytes") == 1


def test_a_load_at_start_up_does_not_shrink_the_plan(monkeypatch):
    def create_timer(slow_count):
        """A repetition takes 1 ms, or 50 ms under load."""
        return lambda *_, repeat, **__: [0.05] * slow_count + [0.001] * (repeat - slow_count)

    speeds = []
    for slow_count in (0, 20):
        monkeypatch.setattr("timeit.repeat", create_timer(slow_count))
        speeds.append(Hardware(torch.device("cpu"), "fp32", 1).measure_flops())
    assert speeds[0] == speeds[1]


@given(BYTES, SECONDS, MACHINES)
def test_planned_heads_suit_the_fused_attention(size, seconds, machine):
    budget = Budget(machine[0], "bf16", None, seconds, seconds, machine[1])
    assert choose_shape(TrainOptions(), budget, CorpusStats("", size, size, 1, False), None).head_dim in (32, 64)


@pytest.mark.parametrize(
    ("device", "precision", "seconds", "expected"),
    [
        ("cuda", "bf16", 600, True),
        ("cuda", "bf16", 60, False),
        ("cuda", "fp16", 600, False),
        ("cpu", "bf16", 600, False),
    ],
)
def test_full_fine_tuning_compiles_when_pretraining_does(device, precision, seconds, expected):
    for recipe in (PretrainRecipe, FinetuneRecipe):
        assert build_plan(10**10, seconds, (device, 2.5e14), precision=precision, recipe=recipe)[1].compile == expected


@pytest.fixture
def int16_by_default(monkeypatch):
    if not hardware.supports_int16(torch.device("cpu")):
        pytest.skip("int16 needs AVX2 and llvmlite")
    monkeypatch.setattr(hardware, "choose_precision", lambda device: "int16")


def test_a_short_run_that_skips_the_int16_kernels_reports_fp32(text_file, int16_by_default, capsys):
    result = tinygpt.train(text_file, **TINY_OPTIONS | {"steps": 2, "precision": None})
    for report in (capsys.readouterr().err, (result.folder / "README.md").read_text()):
        assert "), fp32" in report and "int16" not in report


@pytest.mark.parametrize("cause", ["--compile", "exceeds the tolerance"])
def test_int16_without_its_kernels_is_refused_if_requested_and_otherwise_becomes_fp32(
    text_file, int16_by_default, monkeypatch, cause
):
    monkeypatch.setattr(cpu_kernels, "MIN_FUSED_FLOPS", 0)
    monkeypatch.setattr("tinygpt.kernels.training.modules.TOLERANCES", {torch.int16: 0})
    options = TINY_OPTIONS | {"compile": cause == "--compile", "out": "run"}
    with pytest.raises(tinygpt.TinyGPTError, match=f"--precision int16 .*{cause}"):
        tinygpt.train(text_file, **options | {"precision": "int16"})
    assert not Path("run").exists()
    assert "), fp32" in tinygpt.train(text_file, dry_run=True, **options | {"precision": None})


def test_int16_is_refused_on_a_gpu(text_file, monkeypatch):
    monkeypatch.setattr(hardware, "select_device", lambda _: torch.device("cuda"))
    with pytest.raises(tinygpt.TinyGPTError, match=r"--precision int16 .* the device is cuda"):
        tinygpt.train(text_file, out="run", precision="int16")
    assert not Path("run").exists()


@pytest.mark.parametrize(("context", "expects_message"), [(32, False), (512, True), (None, True)])
def test_a_context_beyond_the_trained_length_is_reported(text_file, text_run, capsys, context, expects_message):
    tinygpt.train(text_file, from_=text_run, context=context, steps=2, dry_run=True)
    assert ("exceeds the 32 that" in capsys.readouterr().err) == expects_message


@pytest.mark.parametrize(
    ("learning_rate", "lora", "expected_context"), [(5, False, 32), (5, True, 32), (0.005, False, 128)]
)
def test_a_longer_context_is_saved_only_with_weights_trained_on_it(
    text_file, text_run, capsys, learning_rate, lora, expected_context
):
    options = {"steps": 8, "batch_size": 4, "precision": "fp32", "device": "cpu"}
    result = tinygpt.train(text_file, from_=text_run, context=128, learning_rate=learning_rate, lora=lora, **options)
    assert ("unchanged" in capsys.readouterr().err) == (expected_context == 32)
    model = tinygpt.load(result)
    assert model.config.max_position_embeddings == expected_context
    assert model.generation_config.max_length == expected_context
    assert AutoTokenizer.from_pretrained(result).model_max_length == expected_context
    if expected_context == 32:
        assert result.loss == pytest.approx(RunDirectory(text_run).read_best_score()["loss"], rel=1e-3)


@pytest.mark.slow
def test_an_int16_run_that_resumes_without_the_kernels_reports_fp32(text_file, int16_by_default, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "MIN_FUSED_FLOPS", 0)
    options = TINY_OPTIONS | {"steps": 3, "precision": None}
    train_until_interrupted(text_file, 1, **options)
    assert "int16" in Path("run/README.md").read_text()
    monkeypatch.setattr(cpu_kernels, "supports_int16", lambda device: False)
    tinygpt.train(text_file, out="run", **options)
    assert "int16" not in Path("run/README.md").read_text()
