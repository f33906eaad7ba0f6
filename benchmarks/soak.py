"""Kill a run, a LoRA run and batch generation at random times, and compare each with an uninterrupted one.

    python benchmarks/soak.py TEXT_FILE [KILLS]

Half of a run's kills occur during a save, and a tenth during start-up.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import TINYGPT_COMMAND, report_result, run_timed
from safetensors import safe_open

ROWS_PER_KILL = 2**14
STARTUP_KILL_FRACTION = 0.1
SAVE_KILL_FRACTION = 0.5
rng = random.Random(0)


def find_latest_step(output_path):
    return max((int(file.name.split("-")[1]) for file in output_path.glob("checkpoints/step-*")), default=0)


def wait_until(condition, process):
    while process.poll() is None and not condition():
        time.sleep(0.0005)


def kill_training(command, reference_path, output_path, kills):
    run_timed(*command, "--out", reference_path)
    command = [*command, "--out", str(output_path), "--save-every", "3"]

    def is_saving():
        return any(output_path.glob("checkpoints/unfinished*"))

    kills_during_save = 0
    delivered_kills = 0
    regression_count = 0
    for _ in range(kills):
        step = find_latest_step(output_path)
        random_value = rng.random()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        if random_value < STARTUP_KILL_FRACTION:
            time.sleep(rng.uniform(0, 3))
        else:
            wait_until(lambda step=step: find_latest_step(output_path) > step, process)
            time.sleep(rng.uniform(0, 0.2))
        if random_value > 1 - SAVE_KILL_FRACTION:
            wait_until(is_saving, process)
            time.sleep(rng.uniform(0, 0.005))
        if process.poll():
            raise SystemExit(f"The run was lost: {process.stderr.read()}")
        if process.poll() is None:
            delivered_kills += 1
        process.kill()
        process.communicate()
        if random_value >= STARTUP_KILL_FRACTION and is_saving():
            kills_during_save += 1
        if find_latest_step(output_path) < step:
            regression_count += 1
        if (output_path / "model.safetensors").exists():
            safe_open(output_path / "model.safetensors", "np")
    run_timed(*command)
    report_result(
        f"{reference_path.name}: kills, {kills_during_save} of them during a save", delivered_kills, at_least=kills
    )
    report_result("  times that saved steps were lost", regression_count, at_most=0)
    compare_files(reference_path / "model.safetensors", output_path / "model.safetensors")


def kill_generation(model, directory, kills):
    prompts = directory / "prompts.txt"
    reference_path = directory / "reference.jsonl"
    output_path = directory / "killed.jsonl"
    prompts.write_text("".join(f"Number {row}\n" for row in range(ROWS_PER_KILL * (kills + 1))))
    command = [*TINYGPT_COMMAND, "generate", model, "--prompts", prompts, "--greedy", "--max-new-tokens", "2", "--out"]
    run_timed(*command, reference_path)

    def get_output_size():
        return output_path.stat().st_size if output_path.exists() else 0

    delivered_kills = 0
    for _ in range(kills):
        size = get_output_size()
        process = subprocess.Popen([*command, output_path], stderr=subprocess.DEVNULL)
        wait_until(lambda size=size: get_output_size() > size, process)
        time.sleep(rng.uniform(0, 0.2))
        if process.poll() is None:
            delivered_kills += 1
        process.kill()
        process.wait()
    run_timed(*command, output_path)
    report_result("prompts: kills", delivered_kills, at_least=kills)
    compare_files(reference_path, output_path)


def compare_files(reference_path, killed_path):
    differing_bytes = sum(a != b for a, b in zip(reference_path.read_bytes(), killed_path.read_bytes(), strict=True))
    report_result("  bytes that differ in the end", differing_bytes, at_most=0)


def main(data, kills="50"):
    kills = int(kills)
    reduced_kills = max(kills // 5, 1)
    train = [*TINYGPT_COMMAND, "train", data, "--batch-size", "2", "--steps"]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        model = Path(name, "run")
        kill_training([*train, str(20 * kills), "--size", "1m", "--dropout", "0.1"], model, directory / "a", kills)
        lora_command = [*train, str(20 * reduced_kills), "--from", str(model), "--lora"]
        kill_training(lora_command, directory / "lora", directory / "b", reduced_kills)
        kill_generation(model, directory, reduced_kills)


if __name__ == "__main__":
    main(*sys.argv[1:])
