"""Training tokens per second, beside stock Qwen3 under transformers.Trainer at the same shape, batch and context.

    python benchmarks/step_speed.py TEXT_FILE [SIZE...]

Both get the precision that is fast on this machine.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from common import TINYGPT_COMMAND, report_result, run_timed

SETTINGS = {  # batch, context, steps
    "1m": (8, 256, 200),
    "4m": (8, 256, 60),
    "28m": (8, 256, 16),
    "28m, batch 32": (32, 256, 9),  # nearer to what the planner gives a model of this size
}
WARMUP_STEPS = 4


def measure_stock_speed(run_directory, size):
    import torch
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from tinygpt.devices import select_device
    from tinygpt.models.layouts import convert_config_to_stock
    from tinygpt.models.loading import load_tinygpt_config
    from tinygpt.training.runtime.hardware import Hardware, choose_precision

    batch_size, context, steps = SETTINGS[size]
    device = select_device()
    times = []
    precision = choose_precision(device)
    model = AutoModelForCausalLM.from_config(convert_config_to_stock(load_tinygpt_config(run_directory)))

    class StepTimer(TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(time.perf_counter())

    rows = [
        {"input_ids": ids, "labels": ids}
        for ids in torch.randint(model.config.vocab_size, (batch_size * steps, context))
    ]
    settings = TrainingArguments(
        run_directory,
        per_device_train_batch_size=batch_size,
        max_steps=steps,
        bf16=precision == "bf16",
        use_cpu=device.type == "cpu",
        save_strategy="no",
    )
    Trainer(model, settings, train_dataset=rows, callbacks=[StepTimer()]).train()
    speed = batch_size * context * (steps - WARMUP_STEPS) / (times[-1] - times[WARMUP_STEPS - 1])
    print("\n" + json.dumps([speed, 6 * model.num_parameters() / Hardware(device, precision, 1).measure_flops()]))


def read_tinygpt_speed(run_directory):
    """Return tokens per second over the last steps, after the context warm-up has finished."""
    records = [json.loads(line) for line in Path(run_directory, "metrics.jsonl").read_text().splitlines()]
    first = next(record for record in records if record["step"] > 0.76 * records[-1]["step"])
    return (records[-1]["tokens"] - first["tokens"]) / (records[-1]["seconds"] - first["seconds"])


def main(data, *sizes):
    for size in sizes or SETTINGS:
        batch_size, context, steps = SETTINGS[size]
        with tempfile.TemporaryDirectory() as run_directory:
            options = [
                "--size",
                size.partition(",")[0],
                "--batch-size",
                batch_size,
                "--context",
                context,
                "--steps",
                steps,
            ]
            tinygpt_result = run_timed(
                *TINYGPT_COMMAND, "train", data, "--out", run_directory, "--dropout", 0, *options
            )
            speed = read_tinygpt_speed(run_directory)
            stock_result = run_timed(sys.executable, __file__, "--stock", run_directory, size)
        stock_speed, peak_seconds_per_token = json.loads(stock_result.stdout.splitlines()[-1])
        print(
            f"{size}: {speed:,.0f} tokens/s, {speed * peak_seconds_per_token:.0%} of peak; Trainer {stock_speed:,.0f}"
        )
        report_result("  speedup", speed / stock_speed, at_least=1.3)
        report_result("  GB of memory", tinygpt_result.peak_gb, at_most=stock_result.peak_gb)


if __name__ == "__main__":
    if sys.argv[1] == "--stock":
        measure_stock_speed(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
