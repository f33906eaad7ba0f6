"""`tinygpt check` passes on a working machine, and each of its comparisons detects an injected fault."""

import getpass
import platform
import tempfile
from pathlib import Path

import pytest
import torch

from tinygpt.commands.check import check
from tinygpt.diagnostics import checks
from tinygpt.diagnostics.report import CheckFailedError, Report, redact_paths
from tinygpt.generation.backends.kv_cache import KVCache
from tinygpt.training.lora.merging import BaseModel
from tinygpt.training.optimizer import MuonAdamW
from tinygpt.training.runtime.checkpoint import Checkpointer

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def use_small_model(monkeypatch):
    monkeypatch.setattr(
        checks, "TRAINING_OPTIONS", checks.TRAINING_OPTIONS | {"layers": 1, "width": 64, "batch_size": 4}
    )


def test_all_checks_pass_and_the_report_is_anonymous():
    lines = []
    report = check(device="cpu", on_line=lines.append)
    assert report.passed and str(report) == "\n".join(lines), report
    assert all(part in str(report) for part in (torch.__version__.split("+")[0], "fused resuming", "int8", "tokens/s"))
    assert "ok      cpu LoRA" in str(report) and "ok      cpu task" in str(report)
    assert not {getpass.getuser(), platform.node()} & set(str(report).split()) and not list(Path().iterdir())


def test_lost_optimizer_state_and_wrong_learning_rate_are_detected(monkeypatch, tmp_path):
    report = Report()
    reference = checks.TrainingCheck(tmp_path, "cpu", "fp32")
    monkeypatch.setattr(Checkpointer, "restore_optimizer", lambda *_: None)
    reference.run_and_report(report, None)
    set_schedule = MuonAdamW.set_schedule
    monkeypatch.setattr(
        MuonAdamW, "set_schedule", lambda self, factor, momentum: set_schedule(self, factor * 0.5, momentum)
    )
    (tmp_path / "other").mkdir()
    checks.TrainingCheck(tmp_path / "other", "cpu", "fp32").run_and_report(report, reference)
    assert report.failures == ["cpu fp32 resuming", "cpu fp32 training"], report


def test_fused_kernel_mismatch_is_reported_as_a_failure(monkeypatch, tmp_path):
    monkeypatch.setattr("tinygpt.kernels.training.modules.TOLERANCES", {torch.float32: 0})
    report = Report()
    checks.TrainingCheck(tmp_path, "cpu", "fp32", is_fused=True).run_and_report(report, None)
    assert report.failures == ["cpu fp32 fused training"] and "differ from torch" in str(report)


@pytest.mark.slow
def test_merge_without_adapters_is_detected(monkeypatch, tmp_path):
    reference = checks.TrainingCheck(tmp_path, "cpu", "fp32")
    reference.run_and_report(Report(), None)
    monkeypatch.setattr(BaseModel, "save", lambda self, _, directory: self.model.save_pretrained(directory))
    with pytest.raises(CheckFailedError, match="loss"):
        checks.check_lora(reference, CPU)


@pytest.mark.slow
def test_low_task_accuracy_is_detected(monkeypatch, tmp_path):
    set_schedule = MuonAdamW.set_schedule
    monkeypatch.setattr(
        MuonAdamW, "set_schedule", lambda self, factor, momentum: set_schedule(self, factor * 1e-3, momentum)
    )
    with pytest.raises(CheckFailedError, match="answers are correct"):
        checks.check_task(tmp_path, CPU)


def test_incorrect_kv_cache_is_detected(monkeypatch):
    update = KVCache.update
    monkeypatch.setattr(KVCache, "update", lambda self, k, v, *rest: update(self, k * 0.9, v, *rest))
    report = Report()
    assert not report.run_check("decoding", lambda: checks.check_decoding(CPU, None))
    assert "below the stock model's maximum" in str(report)


def test_errors_are_reported_without_paths():
    report = Report()
    report.run_check("reading", (Path.home() / "my diary" / "none.txt").read_text)
    assert not report.passed and "FileNotFoundError" in str(report) and "diary" not in str(report)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cannot open /home/sara/book.txt now", "cannot open <path> now"),
        (r"denied: 'D:\\Sara Karimi\\book.txt' -> ~/x", "denied: '<path>' -> <path>"),
        (f"in {Path(tempfile.gettempdir(), 'sara', 'a')}", "in <path>"),
        ("3 tokens/s, a / b, https://example.com/help", "3 tokens/s, a / b, https://example.com/help"),
    ],
)
def test_paths_are_redacted(text, expected):
    assert redact_paths(text) == expected
