"""The configuration matrix: each case trains, resumes, loads in stock transformers and generates."""

import functools
import json
import shutil
import sys
from contextlib import chdir
from itertools import combinations, product
from pathlib import Path

import pytest
import torch
from families import save_stock_model
from matrix_cases import AXES, CASES, CHECKPOINT_STEP, STEP_COUNT, UNSUPPORTED_PAIRS
from support import (
    BLOCK_TINYGPT_IMPORTS,
    ROOT,
    find_free_port,
    load_run_weights,
    read_run_metrics,
    run_python,
    start_python,
    wait_for_exit,
)
from torch.testing import assert_close

import tinygpt
from tinygpt.kernels.training.matmul import has_kernel

PROMPT = "The value of"
GENERATE_WITH_STOCK_TRANSFORMERS = f"""
import json, pathlib, traceback
from transformers import AutoModelForCausalLM, AutoTokenizer

for run in pathlib.Path().glob(f"*-{{sys.argv[1]}}/resumed"):
    try:
        model, info = AutoModelForCausalLM.from_pretrained(run, trust_remote_code=True, output_loading_info=True)
        assert not any(info.values()), info
        inputs = AutoTokenizer.from_pretrained(run, trust_remote_code=True)({PROMPT!r}, return_tensors="pt")
        ids = model.float().generate(**inputs, do_sample=False, min_new_tokens=4, max_new_tokens=4)
        outcome = {{"ids": ids.tolist(), "logits": model(ids).logits.tolist(), "class": type(model).__name__}}
    except Exception:
        outcome = {{"error": traceback.format_exc()}}
    (run.parent / "stock.json").write_text(json.dumps(outcome))
"""
CLASS_NAMES = {
    "tinygpt": "TinyGPTForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "mistral": "MistralForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
}


@pytest.mark.parametrize(("first_axis", "second_axis"), list(combinations(AXES, 2)))
def test_the_cases_cover_every_pair_of_values(first_axis, second_axis):
    covered = {(getattr(case, first_axis), getattr(case, second_axis)) for case in CASES}
    assert covered == set(product(AXES[first_axis], AXES[second_axis])) - set(UNSUPPORTED_PAIRS)


@pytest.mark.parametrize("family", [family for _, family in UNSUPPORTED_PAIRS])
def test_a_draft_for_an_unsupported_family_is_refused_before_any_work(family, text_file, text_run, monkeypatch):
    verifier, _, _ = save_stock_model(family, text_run, "./verifier")
    monkeypatch.setenv("TINYGPT_CACHE", "cache")
    with pytest.raises(tinygpt.TinyGPTError, match=f"'{family}' model. A draft is for"):
        tinygpt.train(text_file, draft_for=verifier, out="run", steps=2)
    assert not Path("run").exists()
    assert not list(Path("cache").glob("tokens-*"))


@pytest.fixture(scope="module")
def run_launcher(request, tmp_path_factory, text_file, chat_file, task_file, text_run):
    """Return a function that runs a launcher's selected cases, once, and returns their working directory."""
    directory = tmp_path_factory.mktemp("matrix")
    shutil.copytree(text_run, directory / "base_models/tinygpt")
    for family in AXES["family"][1:]:
        save_stock_model(family, text_run, directory / "base_models" / family)
    data_paths = json.dumps({"text": str(text_file), "chat": str(chat_file), "task": str(task_file)})
    selected_names = [item.callspec.id for item in request.session.items if "run_launcher" in item.fixturenames]

    @functools.cache
    def run_once(launcher):
        arguments = [ROOT / "tests/matrix_cases.py", launcher, data_paths, *selected_names]
        env = {}
        if launcher != "single":
            config = ["--config_file", ROOT / f"examples/accelerate/{launcher}.yaml"]
            arguments = [
                "-m",
                "accelerate.commands.launch",
                *config,
                "--main_process_port",
                find_free_port(),
                *arguments,
            ]
            env = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        with chdir(directory):
            _, log = wait_for_exit(start_python(*arguments, env=env), expected_status=None)
            Path(f"{launcher}.log").write_text(log)
            run_python("-c", BLOCK_TINYGPT_IMPORTS + GENERATE_WITH_STOCK_TRANSFORMERS, launcher)
        return directory

    return run_once


def read_outcome(path, log_path):
    assert path.exists(), log_path.read_text()[-5000:]
    outcome = json.loads(path.read_text())
    if "error" in outcome:
        pytest.fail(outcome["error"], pytrace=False)
    return outcome


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_configuration_trains_resumes_loads_and_generates(case, run_launcher):
    if case.launcher != "single" and sys.platform != "linux":
        pytest.skip("uses Linux's loopback interface name")
    if case.precision == "int16" and not has_kernel(torch.int16):
        pytest.skip("int16 needs AVX2")
    directory = run_launcher(case.launcher)
    log_path = directory / f"{case.launcher}.log"
    complete = directory / case.name / "complete"
    resumed = directory / case.name / "resumed"
    for rank in range(1 if case.launcher == "single" else 2):
        outcome = read_outcome(directory / f"{case.name}.rank{rank}.json", log_path)
        assert outcome["resumed_steps"] == list(range(CHECKPOINT_STEP + 1, STEP_COUNT + 1))
        if case.kind != "lora":  # its frozen layers have their own autograd function
            assert ("torch.int16" in outcome["fused_matmul_dtypes"]) == (case.precision == "int16")

    plan = json.loads((resumed / "checkpoints/run.json").read_text())["plan"]
    assert plan["precision"] == case.precision
    assert (plan["data_kind"] == "task") == (case.kind == "task")
    assert bool(plan["lora_rank"]) == (case.kind == "lora")
    validation_losses = [row["val_loss"] for row in read_run_metrics(complete) if "val_loss" in row]
    assert min(validation_losses[1:]) < validation_losses[0]
    assert_close(load_run_weights(resumed), load_run_weights(complete), atol=0, rtol=0)

    stock = read_outcome(directory / case.name / "stock.json", log_path)
    assert stock["class"] == CLASS_NAMES["tinygpt" if case.kind == "draft" else case.family]
    ids = torch.tensor(stock["ids"])
    assert_close(tinygpt.load(resumed)(ids).logits, torch.tensor(stock["logits"]), atol=1e-4, rtol=1e-4)
    text = tinygpt.generate(resumed, PROMPT, raw=True, greedy=True, max_new_tokens=4, device=case.device)
    assert text.startswith(PROMPT)
