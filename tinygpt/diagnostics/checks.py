"""The checks of `tinygpt check`. Each compares a result with that of another implementation or device."""

import copy
import itertools
import json
import math
import random
import shutil
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, cast

import torch
from torch import Tensor
from transformers import AutoTokenizer, MistralConfig, MistralForCausalLM, PreTrainedModel

from modeling_tinygpt import TinyGPTConfig, TinyGPTForCausalLM
from tinygpt.commands.eval import eval
from tinygpt.commands.load import load, optimize
from tinygpt.console import format_quantity, silence_transformers
from tinygpt.devices import select_device
from tinygpt.diagnostics.report import CheckFailedError, Report, describe_machine
from tinygpt.generation.backends.compiled import CompiledModel
from tinygpt.models.layouts import convert_to_stock
from tinygpt.models.loading import load_tinygpt_config
from tinygpt.options import RunOptions, TrainOptions
from tinygpt.resources import limit_threads_to_cpu_quota
from tinygpt.storage.atomic import compute_checksum
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training.job import Job, Result
from tinygpt.training.model.cpu_kernels import fuses_short_runs
from tinygpt.training.run import run_training
from tinygpt.training.runtime.clock import Clock
from tinygpt.training.runtime.hardware import MATMUL_DTYPES, choose_precision
lazy from tinygpt.kernels.training.modules import check_fused_kernels

STEP_COUNT = 24
SAVE_STEP = 12
UNTIMED_STEP_COUNT = 2
TRAINING_OPTIONS: dict[str, Any] = {"layers": 2, "width": 128, "vocab_size": 512, "context": 64, "batch_size": 16}
MIN_LOSS_DECREASE = 0.15  # relative, over STEP_COUNT steps
LOSS_TOLERANCE = 0.02  # relative; 16-bit rounding changes the loss by about a tenth of this
LORA_OPTIONS: dict[str, Any] = {"lora": True, "steps": 10, "context": 64, "batch_size": 4, "learning_rate": 0.01}
TASK_OPTIONS: dict[str, Any] = {"steps": 40, "layers": 1, "width": 64, "batch_size": 32}
TASK_LABELS = {"apple": "fruit", "horse": "animal", "piano": "music"}  # by the keyword in the prompt
MIN_TASK_ACCURACY = 0.9  # random guessing gives 1 / 3
NEW_TOKEN_COUNT = 100
OPTIMIZED_WEIGHT_DTYPES = {"cpu": ("float32", "int8"), "cuda": ("float32",)}
LOGIT_TOLERANCE = {"float32": 0.002, "int8": 0.25}  # in standard deviations of the logits


def run_checks(report: Report, requested_device: str | None) -> None:
    limit_threads_to_cpu_quota()
    devices = list(dict.fromkeys([torch.device("cpu"), select_device(requested_device)]))
    for line in (*describe_machine(devices), ""):
        report.add_line(line)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory_name, torch.random.fork_rng(devices=[]):
        directory = Path(directory_name)
        reference = TrainingCheck(directory, "cpu", "fp32")
        reference.run_and_report(report, None)
        for device in devices:
            precision = choose_precision(device)
            is_fused = device.type == "cpu" and bool(find_spec("llvmlite"))
            if is_fused or (device.type, precision) != ("cpu", "fp32"):
                TrainingCheck(directory, device.type, precision, is_fused).run_and_report(report, reference)
            report.run_check(f"{device.type} LoRA", partial(check_lora, reference, device))
            report.run_check(f"{device.type} task", partial(check_task, directory, device))
            _run_decoding_checks(report, device)
    report.add_line("")
    report.add_line("Every check passed." if report.passed else f"Failed: {', '.join(report.failures)}.")


class _SnapshotRunDirectory(RunDirectory):
    """A run directory that copies itself after the checkpoint at SAVE_STEP, to simulate a process killed then."""

    def save_files(self, *args: Any, **kwargs: Any) -> None:
        super().save_files(*args, **kwargs)
        snapshot_path = self.path.with_name(f"{self.path.name}-copy")
        if not snapshot_path.exists() and any(self.checkpoint_directory.glob(f"step-{SAVE_STEP:010}-*")):
            shutil.copytree(self.path, snapshot_path, ignore=shutil.ignore_patterns("*.lock"))


class TrainingCheck:
    """A short run of the real trainer on the language reference that is bundled with Python."""

    def __init__(self, directory: Path, device: Any, precision: Any, is_fused: bool = False) -> None:
        self.device = device
        self.precision = precision
        self.is_fused = is_fused
        self.name = f"{device} {precision} fused" if is_fused else f"{device} {precision}"
        self.run_path = directory / self.name
        self.training_path = directory / "train.txt"
        self.validation_path = directory / "val.txt"
        self.training_path.write_text("\n\n".join(topics[name] for name in ("compound", "specialnames")))
        self.validation_path.write_text(topics["formatstrings"][:4000])
        self.losses: list[float] = []

    def run_and_report(self, report: Report, reference: TrainingCheck | None) -> None:
        if report.run_check(f"{self.name} training", partial(self._check_training, reference)):
            report.run_check(f"{self.name} resuming", self._check_resuming)

    def _train_model(self, run_directory: RunDirectory) -> list[dict[str, float]]:
        """Train in `run_directory`, and return the logged metrics, one record per step."""
        options = TrainOptions(steps=STEP_COUNT, val=self.validation_path, precision=self.precision, **TRAINING_OPTIONS)
        run_options = RunOptions(out=run_directory.path, device=self.device, save_every=SAVE_STEP)
        job = Job(self.training_path, options, run_options)
        job.run_directory = run_directory
        with fuses_short_runs.set(self.is_fused):
            _run_job(job)
        return [json.loads(line) for line in run_directory.metrics_path.read_text().splitlines()]

    def _check_training(self, reference: TrainingCheck | None) -> str:
        records = self._train_model(_SnapshotRunDirectory(self.run_path))
        self.losses = _get_metric_values(records, "train_loss")
        if self.is_fused:
            check_fused_kernels(load_tinygpt_config(str(self.run_path)), MATMUL_DTYPES[self.precision])
        if reference and reference.losses:
            reference_name = "unfused CPU fp32"
            error = _compute_max_relative_error(self.losses, reference.losses)
        else:
            reference_name = "the stock model"
            stock_model = convert_to_stock(load(self.run_path))
            stock_loss = eval(stock_model, self.validation_path, tokenizer=self.run_path, device="cpu")["loss"]
            error = _compute_max_relative_error([min(_get_metric_values(records, "val_loss"))], [stock_loss])
        summary = f"loss {self.losses[0]:.3f} to {self.losses[-1]:.3f}, {error:.3%} error against {reference_name}"
        if not (error <= LOSS_TOLERANCE and self.losses[-1] < self.losses[0] * (1 - MIN_LOSS_DECREASE)):
            raise CheckFailedError(summary)
        return f"{summary}; {format_quantity(_compute_tokens_per_second(records))} tokens/s"

    def _check_resuming(self) -> str:
        snapshot = RunDirectory(Path(f"{self.run_path}-copy"))
        start_time = time.perf_counter()
        if not snapshot.list_checkpoints():
            raise CheckFailedError("the run saved no checkpoint")
        error = _compute_max_relative_error(_get_metric_values(self._train_model(snapshot), "train_loss"), self.losses)
        duration = f"{time.perf_counter() - start_time:.1f} s"
        if compute_checksum(snapshot.weights_path) == compute_checksum(RunDirectory(self.run_path).weights_path):
            return f"from step {SAVE_STEP} of {STEP_COUNT}, identical weights; {duration}"
        summary = f"from step {SAVE_STEP} of {STEP_COUNT}, different weights, {error:.3%} loss error"
        if self.device != "mps" or not error <= LOSS_TOLERANCE:  # torch has no deterministic mode for MPS
            raise CheckFailedError(summary)
        return f"{summary}; {duration}"


def _run_job(job: Job) -> Result:
    with ExitStack() as stack:
        run_training(job, stack, stack.enter_context(closing(Clock())), None)
        return job.get_result()


def _compare_with_cpu_loss(result: Result, validation_path: Path) -> float:
    """Return the saved model's fp32 validation loss on the CPU. Raise if the run reported a different loss."""
    expected = eval(result.folder, validation_path, device="cpu")["loss"]
    if result.loss is None or not math.isclose(result.loss, expected, rel_tol=LOSS_TOLERANCE, abs_tol=0.01):
        raise CheckFailedError(f"the run reports loss {result.loss}, but its saved model has {expected:.3f} on the CPU")
    return expected


def check_lora(reference: TrainingCheck, device: torch.device) -> str:
    """Train LoRA in the device's default precision, on an architecture that keeps its transformers class."""
    directory = reference.run_path.with_name(f"{device.type} lora")
    base_directory = directory / "base"
    tokenizer = AutoTokenizer.from_pretrained(reference.run_path)
    config = MistralConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,  # with the default of 0.02, the loss decrease is below bf16 rounding error
        max_position_embeddings=LORA_OPTIONS["context"],
    )
    torch.default_generator.manual_seed(0)
    with silence_transformers():
        MistralForCausalLM(config).save_pretrained(base_directory)
    tokenizer.save_pretrained(base_directory)

    options = TrainOptions(from_=base_directory, val=reference.validation_path, **LORA_OPTIONS)
    result = _run_job(
        Job(reference.training_path, options, RunOptions(out=directory / "run", device=cast(Any, device.type)))
    )
    loss = _compare_with_cpu_loss(result, reference.validation_path)
    base_loss = eval(base_directory, reference.validation_path, device="cpu")["loss"]
    summary = f"loss {base_loss:.3f} to {loss:.3f}"
    if not loss < base_loss:
        raise CheckFailedError(summary)
    return f"{summary}, confirmed by the merged model on the CPU"


def _write_task_rows(path: Path, row_count: int, seed: int) -> Path:
    """Write a classification table in which each prompt has one keyword among random numbers."""
    rng = random.Random(seed)
    lines = []
    for keyword, label in itertools.islice(itertools.cycle(TASK_LABELS.items()), row_count):
        prompt = f"{rng.randrange(1000)} {keyword} {rng.randrange(1000)}"
        lines.append(json.dumps({"prompt": prompt, "completion": label}))
    path.write_text("\n".join(lines))
    return path


def check_task(directory: Path, device: torch.device) -> str:
    """Train a task model, and measure its validation accuracy with batched decoding on the same device."""
    training_path = _write_task_rows(directory / "task-train.jsonl", row_count=300, seed=0)
    validation_path = _write_task_rows(directory / "task-val.jsonl", row_count=60, seed=1)
    run_options = RunOptions(out=directory / f"{device.type} task", device=cast(Any, device.type))
    result = _run_job(Job(training_path, TrainOptions(val=validation_path, **TASK_OPTIONS), run_options))
    loss = _compare_with_cpu_loss(result, validation_path)
    accuracy = eval(load(result.folder, device=device.type), validation_path, accuracy=True)["exact_match"]
    summary = f"{accuracy:.0%} of the validation answers are correct"
    if not accuracy >= MIN_TASK_ACCURACY:
        raise CheckFailedError(summary)
    return f"{summary}; loss {loss:.3f}, confirmed on the CPU"


def _get_metric_values(records: list[dict[str, float]], metric_name: str) -> list[float]:
    return [record[metric_name] for record in records if metric_name in record]


def _compute_max_relative_error(actual: list[float], expected: list[float]) -> float:
    return max(abs(value / expected_value - 1) for value, expected_value in zip(actual, expected, strict=True))


def _compute_tokens_per_second(records: list[dict[str, float]]) -> float:
    """Return the throughput, excluding the first steps and those whose time includes an evaluation or a checkpoint."""
    intervals = [
        (start, end)
        for start, end in itertools.pairwise(records[UNTIMED_STEP_COUNT:])
        if "val_loss" not in start and start["step"] != SAVE_STEP
    ]
    token_count = sum(end["tokens"] - start["tokens"] for start, end in intervals)
    seconds = sum(end["seconds"] - start["seconds"] for start, end in intervals)
    return token_count / max(seconds, 0.01)


def _run_decoding_checks(report: Report, device: torch.device) -> None:
    report.run_check(f"{device.type} decoding", partial(check_decoding, device, None))
    for weight_dtype in OPTIMIZED_WEIGHT_DTYPES.get(device.type, ()):
        name = f"{device.type} optimize {weight_dtype}"
        if device.type == "cpu" and not find_spec("llvmlite"):
            report.skip_check(name, "llvmlite is not installed")
        else:
            report.run_check(name, partial(check_decoding, device, weight_dtype))


def _build_random_model() -> TinyGPTForCausalLM:
    """Use large random weights, so that each token depends on its whole prefix. A briefly trained model only loops."""
    shape = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
    model = TinyGPTForCausalLM(TinyGPTConfig(**shape, max_position_embeddings=2 * NEW_TOKEN_COUNT))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        mean = 1 if parameter.ndim == 1 else 0  # the 1D parameters are normalization gains
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.1 + mean
    return model.eval()


@torch.no_grad()
def check_decoding(device: torch.device, weight_dtype: Any) -> str:
    """Compare greedy decoding with that of the stock transformers model. A `weight_dtype` enables `optimize`."""
    model = _build_random_model()
    stock_model = convert_to_stock(copy.deepcopy(model)).to(device)
    model = model.to(device)
    if weight_dtype:
        if device.type == "cpu":
            CompiledModel(model, weight_dtype)  # raises in the cases where `optimize` would fall back to torch
        model = optimize(model, weight_dtype)
    ids, tokens_per_second = _time_greedy_decoding(model)
    expected_ids, stock_tokens_per_second = _time_greedy_decoding(stock_model)
    throughput = f"{tokens_per_second:,.0f} tokens/s (stock: {stock_tokens_per_second:,.0f})"
    if ids.equal(expected_ids):
        return f"matches the stock model; {throughput}"
    # Rounding can flip a near tie, after which the sequences diverge, so each token is checked by teacher forcing.
    logits = stock_model(ids[:, :-1]).logits[0, -NEW_TOKEN_COUNT:]
    selected_logits = logits.gather(1, ids[0, -NEW_TOKEN_COUNT:, None])[:, 0]
    error = (logits.amax(1) - selected_logits).max() / logits.std()
    if not error <= LOGIT_TOLERANCE[weight_dtype or "float32"]:
        raise CheckFailedError(f"a token's logit is {error:.3f} standard deviations below the stock model's maximum")
    return f"matches the stock model except for near ties; {throughput}"


def _time_greedy_decoding(model: PreTrainedModel) -> tuple[Tensor, float]:
    """Return the ids of a fixed prompt with its greedy continuation, and the tokens per second."""
    prompt_ids = torch.arange(1, 9, device=model.device)[None]
    generate = partial(
        model.generate, prompt_ids, attention_mask=torch.ones_like(prompt_ids), do_sample=False, eos_token_id=None
    )
    generate(max_new_tokens=4)  # warm-up
    start_time = time.perf_counter()
    ids = generate(max_new_tokens=NEW_TOKEN_COUNT)
    ids[0, -1].item()  # synchronizes with the GPU
    return ids, NEW_TOKEN_COUNT / (time.perf_counter() - start_time)
