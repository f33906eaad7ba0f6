"""Recovery from an out-of-memory error on one of two real processes."""

import json
import sys

import pytest
from batch_support import enable_sampled_softmax_and_bpe_dropout
from support import ROOT, TINY_OPTIONS, find_free_port, load_run_weights, read_run_metrics, start_python, wait_for_exit
from torch.testing import assert_close

import tinygpt

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")]
OPTIONS = TINY_OPTIONS | {"dropout": 0.1, "batch_size": 7, "context": 64}


@pytest.mark.parametrize(("mode", "data_fixtures"), [("ddp", ["text_file", "task_file"]), ("fsdp", ["text_file"])])
def test_all_ranks_retry_with_smaller_micro_batches_and_match_one_process(request, monkeypatch, mode, data_fixtures):
    files = {name: str(request.getfixturevalue(name)) for name in data_fixtures}
    runs = [json.dumps(OPTIONS | {"data": file, "out": name, "micro_batch_size": 64}) for name, file in files.items()]
    environment = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "ACCELERATE_USE_CPU": "true",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    launcher = ROOT / "tests/out_of_memory_launcher.py"
    processes = [
        start_python(launcher, mode, *runs, env=environment | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"
    ]
    try:
        enable_sampled_softmax_and_bpe_dropout(monkeypatch)
        references = {name: tinygpt.train(file, out=f"reference-{name}", **OPTIONS) for name, file in files.items()}
        for process in processes:
            assert wait_for_exit(process)[0].count("micro_batch_size=1 threshold=0") == len(runs)
    finally:
        for process in processes:
            process.kill()
    for name, reference in references.items():
        assert_close(load_run_weights(name), load_run_weights(reference), atol=2e-3, rtol=0)
        actual, expected = ([log["train_loss"] for log in read_run_metrics(run)] for run in (name, reference))
        assert actual == pytest.approx(expected, rel=1e-3)
