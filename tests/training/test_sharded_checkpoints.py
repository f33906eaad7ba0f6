"""Sharded checkpoints under real FSDP2 on CPUs. sharded_scenarios.py creates the runs that these tests inspect."""

import json
import shutil
import signal
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from safetensors.torch import load_file
from sharded_scenarios import OPTIONS, RELEASED_RUNS
from support import ROOT, find_free_port, load_run_weights, patch_step_hook, run_python
from torch.testing import assert_close

import tinygpt
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training.runtime.checkpoint_files import load_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback interface")]


def launch_scenarios(name, process_count, data):
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", process_count]
    script = [ROOT / "tests/sharded_scenarios.py", name, data]
    env = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    run_python(*launcher, "--main_process_port", find_free_port(), *script, env=env)


@pytest.fixture(scope="module")
def runs(text_file, tmp_path_factory):
    """Return the directory of the runs that two ranks trained."""
    directory = tmp_path_factory.mktemp("sharded")
    for release in dict(RELEASED_RUNS):
        shutil.unpack_archive(ROOT / f"tests/released_runs/{release}.zip", directory / release)
    with chdir(directory):
        launch_scenarios("save", 2, text_file)
    return directory


def assert_matches_uninterrupted(run_directory, runs, tolerance=2e-3):
    assert_close(load_run_weights(run_directory), load_run_weights(runs / "uninterrupted"), atol=tolerance, rtol=0)


def test_each_rank_saves_only_its_shards_as_safetensors(runs):
    checkpoint_path = RunDirectory(runs / "interrupted").list_checkpoints()[0]
    file_names = sorted(path.name for path in checkpoint_path.iterdir())
    assert file_names == ["index.json", "rank-00000.safetensors", "rank-00001.safetensors"]
    checkpoint = load_checkpoint(RunDirectory(runs / "interrupted"))
    assert checkpoint.state.step == 7
    full_tensors = checkpoint.weights | dict(checkpoint.optimizer_state)
    shards = load_file(checkpoint_path / "rank-00001.safetensors")
    assert shards.keys() == {name for name in full_tensors if not name.endswith("/step") and "affix" not in name}
    for name, shard in shards.items():
        assert_close(shard, full_tensors[name].chunk(2)[1], atol=0, rtol=0)


def test_rank_without_shared_file_system_saves_same_shards(runs):
    def read_checksums(name):
        checkpoint_path = RunDirectory(runs / name).list_checkpoints()[0]
        return json.loads((checkpoint_path / "index.json").read_text())["checksums"]

    assert read_checksums("interrupted_remote") == read_checksums("interrupted")
    assert load_checkpoint(RunDirectory(runs / "interrupted_remote")).state.step == 7


def test_run_resumes_bit_exactly_after_failed_saves(runs):
    assert_matches_uninterrupted(runs / "disk_full", runs, tolerance=0)
    assert not list((runs / "disk_full/checkpoints").glob("step-*"))


def test_training_continues_during_save_and_kill_then_resumes_from_previous_checkpoint(runs, text_file, monkeypatch):
    shutil.copytree(runs / "killed", "run")
    assert list(Path("run/checkpoints/unfinished-background").rglob("rank-00001.safetensors"))
    assert load_checkpoint(RunDirectory(Path("run"))).state.step == 2
    patch_step_hook(monkeypatch, lambda step: step == 6 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(tinygpt.Interrupted):
        tinygpt.train(text_file, out="run", **OPTIONS | {"steps": 200})
    actual = load_checkpoint(RunDirectory(Path("run")))
    assert_close(actual.weights, load_checkpoint(RunDirectory(runs / "blocked")).weights, atol=2e-3, rtol=0)
    assert not Path("run/checkpoints/unfinished-background").exists()


@pytest.mark.parametrize("corruption", [None, "flipped_shard", "flipped_index", "missing_shard"])
def test_single_process_resumes_from_newest_valid_checkpoint(runs, text_file, corruption, capsys):
    shutil.copytree(runs / "interrupted", "run")
    checkpoint_path = RunDirectory(Path("run")).list_checkpoints()[0]
    path = checkpoint_path / ("index.json" if corruption == "flipped_index" else "rank-00001.safetensors")
    if corruption == "missing_shard":
        path.unlink()
    elif corruption:
        data = bytearray(path.read_bytes())
        data[-100] ^= 1
        path.write_bytes(data)
    tinygpt.train(text_file, out="run", **OPTIONS)
    assert f"from step {4 if corruption else 7}" in capsys.readouterr().err
    assert_matches_uninterrupted("run", runs)


def test_three_ranks_resume_under_ddp_and_fsdp2(runs, text_file):
    for name in ("resumed_ddp", "resumed_fsdp2"):
        shutil.copytree(runs / "interrupted", name)
    launch_scenarios("reshard", 3, text_file)
    for name in ("resumed_ddp", "resumed_fsdp2"):
        assert_matches_uninterrupted(name, runs)


@pytest.mark.parametrize(("release", "name"), RELEASED_RUNS)
def test_released_run_resumes_under_fsdp2(runs, release, name):
    expected = json.loads((runs / release / "expected.json").read_text())
    expected_loss = expected["runs"][name].get("loss") or expected["loss"]
    result = RunDirectory(runs / release / name).read_record()["result"]
    # 0.1.0's Muon and 0.3.0's augmentation of a task's rows differed from the current ones.
    tolerance = 0.05 if release == "0.1.0" or name == "task_interrupted" else 1e-3
    assert (result["steps"], result["loss"]) == (40, pytest.approx(expected_loss, rel=tolerance))
