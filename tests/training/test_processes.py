"""Distributed training, in real CPU processes that communicate over gloo."""

import json
import signal
import sys
from pathlib import Path

import psutil
import pytest
from support import (
    ROOT,
    TINY_OPTIONS,
    build_flags,
    find_free_port,
    load_run_weights,
    read_run_metrics,
    run_python,
    start_python,
    wait_for_exit,
    wait_until,
)
from torch.testing import assert_close
from training_support import train_until_interrupted

import tinygpt

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback interface name"),
]
LAUNCH = ["-m", "accelerate.commands.launch"]
CPU_ENVIRONMENT = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
OPTIONS = TINY_OPTIONS | {"dropout": 0.1, "batch_size": 7}


def launch_two_processes(*arguments, port=None, **env):
    launch_flags = ["--multi_gpu", "--num_processes", 2, "--main_process_port", port or find_free_port()]
    return start_python(*LAUNCH, *launch_flags, *arguments, env=CPU_ENVIRONMENT | env)


def launch_two_machines(*arguments):
    port = find_free_port()
    machine_flags = ["--num_machines", 2, "--main_process_ip", "127.0.0.1"]
    return [
        launch_two_processes(
            *machine_flags,
            "--machine_rank",
            rank,
            ROOT / "train.py",
            *arguments,
            "--out",
            f"run{rank}",
            port=port,
            TINYGPT_CACHE=f"cache{rank}",
        )
        for rank in (0, 1)
    ]


def assert_matches_one_process(run_directory, data, options=OPTIONS):
    reference_run = tinygpt.train(data, out="single_process", **options)
    assert_close(load_run_weights(run_directory), load_run_weights(reference_run), atol=2e-3, rtol=0)
    for name in ("train_loss", "val_loss"):
        actual = [record[name] for record in read_run_metrics(run_directory) if name in record]
        expected = [record[name] for record in read_run_metrics(reference_run) if name in record]
        assert actual == pytest.approx(expected, rel=1e-3)


def test_one_launched_process_uses_every_core(text_file):
    _, stderr = run_python(
        *LAUNCH,
        "--num_processes",
        1,
        "-m",
        "tinygpt",
        "train",
        text_file,
        *build_flags(**TINY_OPTIONS),
        env={"OMP_NUM_THREADS": "1"},
    )
    assert f"threads: {min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()))})" in stderr


@pytest.mark.parametrize(("data", "batch_size"), [("text_file", 7), ("text_file", 1), ("chat_file", 7)])
def test_ddp_matches_one_process(request, data, batch_size):
    file = request.getfixturevalue(data)
    options = OPTIONS | {"batch_size": batch_size}
    stdout, stderr = wait_for_exit(
        launch_two_processes(ROOT / "train.py", file, *build_flags(out="run", micro_batch_size=2, **options))
    )
    assert stderr.count("2 processes") == 1 and stdout.count("bits per byte") == 1
    assert_matches_one_process("run", file, options)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_single_process_run_resumes_under_fsdp2(text_file, optimizer):
    options = OPTIONS | {"optimizer": optimizer}
    train_until_interrupted(text_file, 5, **options)
    arguments = options | {"data": str(text_file), "out": "run", "micro_batch_size": 3, "save_every": 2}
    _, stderr = wait_for_exit(launch_two_processes(ROOT / "tests/sharded_launcher.py", json.dumps(arguments)))
    assert "from step 5" in stderr
    assert_matches_one_process("run", text_file, options)


@pytest.mark.parametrize("data", ["text_file", "chat_file"])
def test_fsdp2_run_resumes_in_single_process(request, data):
    file = request.getfixturevalue(data)
    wait_for_exit(
        launch_two_processes(
            ROOT / "tests/sharded_launcher.py", json.dumps(OPTIONS | {"data": str(file), "out": "run"}), 7
        )
    )
    assert list(Path("run/checkpoints").glob("step-0000000007-*"))
    assert_matches_one_process(tinygpt.train(file, out="run", **OPTIONS), file)


def test_two_machines_train_without_shared_cache(text_file):
    for machine in launch_two_machines(text_file, *build_flags(**OPTIONS)):
        wait_for_exit(machine)
    assert not Path("run1").exists()
    assert not list(Path("cache1").glob("tokenizer-*"))
    assert list(Path("cache1").glob("tokens-*"))
    assert_matches_one_process("run0", text_file)


def test_timed_run_stops_on_all_ranks(text_file):
    for machine in launch_two_machines(text_file, "--minutes", 0.3):
        wait_for_exit(machine)
    assert "val_loss" in read_run_metrics("run0")[-1]


def test_error_on_main_machine_propagates_to_other():
    for machine in launch_two_machines("missing.txt"):
        assert "'missing.txt' does not exist" in wait_for_exit(machine, expected_status=1)[1]


def test_signal_to_one_rank_stops_all_and_run_resumes_in_single_process(text_file):
    options = OPTIONS | {"steps": 150}
    first, second = launch_two_machines(text_file, *build_flags(save_every=5, **options))
    wait_until(Path("run0/model.safetensors").exists, first)
    psutil.Process(second.pid).children()[0].send_signal(signal.SIGTERM)
    assert all("Stopped and saved" in wait_for_exit(machine, expected_status=1)[1] for machine in (first, second))
    assert tinygpt.train(text_file, out="run0", **options).loss == pytest.approx(
        tinygpt.train(text_file, **options).loss, rel=0.02
    )


def test_killed_rank_does_not_hang_other(text_file):
    first, second = launch_two_machines(text_file, *build_flags(save_every=5, **OPTIONS | {"steps": 100_000}))
    wait_until(Path("run0/model.safetensors").exists, first)
    psutil.Process(second.pid).children()[0].kill()
    for machine in (first, second):
        wait_for_exit(machine, expected_status=1)
    assert tinygpt.load("run0")


def test_run_joins_its_gloo_threads(text_file):
    Path("twice.py").write_text(
        f"""
import pathlib, accelerate, pytest, tinygpt

accelerator = accelerate.Accelerator()
tinygpt.train({str(text_file)!r}, accelerator=accelerator, **{TINY_OPTIONS})
with pytest.raises(tinygpt.TinyGPTError) as retained_exception:
    tinygpt.train("missing.txt", accelerator=accelerator)
threads = [file.read_text().strip() for file in pathlib.Path("/proc/self/task").glob("*/comm")]
assert threads.count("gloo_tcp_loop") == 1, threads  # each group has one, and Accelerate's stays
"""
    )
    wait_for_exit(launch_two_processes("twice.py"))


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "two_machines"])
def test_example_configs_launch(text_file, name):
    single_machine_flags = ["--num_machines", 1, "--num_processes", 2, "--main_process_port", find_free_port()]
    config = ["--config_file", ROOT / f"examples/accelerate/{name}.yaml"]
    command = [ROOT / "train.py", text_file, *build_flags(**TINY_OPTIONS)]
    _, stderr = run_python(*LAUNCH, *config, *single_machine_flags, *command, env=CPU_ENVIRONMENT)
    assert "2 processes" in stderr
