"""Runs that each release saved, compared with the outputs that it computed from them."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from support import BLOCK_TINYGPT_IMPORTS, ROOT, read_directory_files, read_run_metrics, run_python

import tinygpt
from tinygpt.data.splits import Splits
from tinygpt.options import TrainOptions
from tinygpt.storage.run_directory import RunDirectory

format_1_releases = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
shared_options_releases = pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0.dev"])
run_prefixes = pytest.mark.parametrize("prefix", ["", "task_", "lora_"], ids=["text", "task", "lora"])


def extract_archive(release):
    shutil.unpack_archive(ROOT / "tests/released_runs" / f"{release}.zip")
    return json.loads(Path("expected.json").read_text())


def resume_run(expected, name):
    return tinygpt.train(expected["runs"][name]["data"], out=name, **expected["options"])


@shared_options_releases
def test_every_run_loads_and_generates_same_text(release):
    for name, expected in extract_archive(release)["runs"].items():
        assert tinygpt.generate(name, "The old", greedy=True, max_new_tokens=12, raw=True) == expected["text"]
        logits = tinygpt.load(name)(torch.arange(100, 120)[None]).logits[0, -1, :8]
        assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)


@shared_options_releases
def test_finished_run_is_recognized_and_interrupted_run_reaches_same_loss(release, capsys):
    expected = extract_archive(release)
    assert resume_run(expected, "finished").loss == pytest.approx(expected["loss"])
    assert "nothing was changed" in capsys.readouterr().err
    result = resume_run(expected, "interrupted")
    assert "from step 25" in capsys.readouterr().err
    # 0.1.0's Muon differed slightly.
    assert (result.steps, result.loss) == (
        40,
        pytest.approx(expected["loss"], rel=0.03 if release == "0.1.0" else 1e-3),
    )


@run_prefixes
def test_runs_of_0_3_0_load_and_generate_the_same_text(prefix):
    runs = extract_archive("0.3.0")["runs"]
    for name in (f"{prefix}finished", f"{prefix}interrupted"):
        expected = runs[name]
        assert tinygpt.generate(name, expected["prompt"], greedy=True, max_new_tokens=12) == expected["text"]
        logits = tinygpt.load(name)(torch.arange(100, 120)[None]).logits[0, -1, :8]
        assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)


@run_prefixes
def test_a_finished_run_of_0_3_0_is_recognised_and_not_modified(prefix):
    name = f"{prefix}finished"
    expected = extract_archive("0.3.0")["runs"][name]
    files_before = read_directory_files(name)
    result = tinygpt.train(expected["data"], out=name, **expected["options"])
    assert (result.steps, result.loss) == (40, expected["loss"])
    assert read_directory_files(name) == files_before


@run_prefixes
def test_an_interrupted_run_of_0_3_0_resumes_with_the_same_validation_set(prefix, capsys):
    name = f"{prefix}interrupted"
    expected = extract_archive("0.3.0")["runs"][name]
    result = tinygpt.train(expected["data"], out=name, **expected["options"])
    assert "from step 25" in capsys.readouterr().err
    assert result.steps == 40
    # A different split would validate on rows that the first 25 steps trained on.
    assert RunDirectory(Path(name)).read_best_score()["bytes"] == expected["validation_bytes"]
    # 0.3.0 augmented a task's rows with token ids that its tokenizer never produces.
    tolerance = 0.05 if prefix == "task_" else 1e-3
    assert result.loss == pytest.approx(expected["loss"], rel=tolerance)


@format_1_releases
def test_a_resumed_run_is_never_validated_on_text_that_it_has_trained_on(release):
    expected = extract_archive(release)
    text = Path("repeats.txt").read_text()
    old_best = RunDirectory(Path("repeats")).read_best_score()
    result = resume_run(expected, "repeats")
    splits = Splits("repeats.txt", TrainOptions(), version=1)
    training_text = "".join(piece.text for block in splits.iter_training_blocks(2**30, "") for piece in block)
    held_out = [piece.text for block in splits.held_out.blocks for piece in block]
    best = RunDirectory(Path("repeats")).read_best_score()
    assert len(training_text.encode()) == len(text.encode()) - old_best["bytes"]  # the training text is unchanged
    assert held_out and not any(piece[:50] in training_text for piece in held_out)
    assert best["bytes"] == len("".join(held_out).encode()) < old_best["bytes"]
    assert result.steps == 40 and all(
        record["step"] > 25 for record in read_run_metrics(result) if "val_loss" in record
    )


def test_interrupted_lora_run_reaches_same_loss(capsys):
    expected = extract_archive("0.3.0.dev")
    assert tinygpt.train("text.txt", out="lora", **expected["lora_options"]).loss == pytest.approx(
        expected["lora_loss"], rel=1e-3
    )
    assert "from step 25" in capsys.readouterr().err


def test_run_with_only_duplicated_validation_resumes_without_score(capsys):
    result = resume_run(extract_archive("0.2.0"), "copies")
    assert result.steps == 40 and math.isnan(result.bits_per_byte) and "no score" in capsys.readouterr().err
    assert "bits per byte" not in Path("copies/README.md").read_text()


@pytest.mark.parametrize("name", ["stories", "chats"])
def test_runs_on_separator_lines_and_on_conversations_resume(name, capsys):
    assert resume_run(extract_archive("0.2.0"), name).steps == 40 and "from step 25" in capsys.readouterr().err


@pytest.mark.slow
def test_resumed_run_loads_without_package():
    resume_run(extract_archive("0.1.0"), "interrupted")
    program = (
        "from transformers import pipeline\npipeline('text-generation', 'interrupted', trust_remote_code=True)('The')"
    )
    run_python("-c", BLOCK_TINYGPT_IMPORTS + program)


def test_record_keys_of_0_3_0_are_migrated():
    expected = extract_archive("0.3.0")["runs"]["lora_finished"]
    record_file = Path("lora_finished/checkpoints/run.json")
    source_directories = {"from_": str(Path(expected["options"]["from_"]).resolve())}
    stored = json.loads(record_file.read_text())
    assert {"folders", "verifiers_tokenizer"} <= stored.keys()
    record_file.write_text(json.dumps(stored | {"folders": source_directories, "verifiers_tokenizer": "checksum"}))
    assert RunDirectory(Path("lora_finished")).read_record()["verifier_tokenizer_checksum"] == "checksum"
    # The run is recognized by the absolute path of its base too.
    result = tinygpt.train(expected["data"], out="lora_finished", **expected["options"] | source_directories)
    assert result.loss == expected["loss"]
