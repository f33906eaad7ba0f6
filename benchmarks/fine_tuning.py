"""Fine-tuning SmolLM2-135M beside a tuned TRL with PEFT. It needs the `ecosystem` extra.

    python benchmarks/fine_tuning.py DATA [--parts accuracy snips dolly large] [--minutes 10] [--avx2]

DATA contains the directories snips and dolly, each with train.jsonl and test.jsonl, and wikitext2 with test.txt.
The peer gets --minutes, and TinyGPT a fraction of that. Both times are for the whole process.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import AVX2_ENVIRONMENT, TINYGPT_COMMAND, evaluate_model, report_result, run_timed
lazy import torch
lazy from datasets import Dataset
lazy from peft import LoraConfig
lazy from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, TrainerCallback
lazy from trl import SFTConfig, SFTTrainer

lazy from tinygpt.data.corpus import Corpus
lazy from tinygpt.options import ReadOptions
lazy from tinygpt.training.runtime.hardware import choose_precision

BASE = "HuggingFaceTB/SmolLM2-135M"
PEER_HYPERPARAMETERS = {
    "snips": (4, 1e-3),
    "dolly": (4, 5e-4),
}  # the batch size, and the peak learning rate at alpha = 2 * rank
PEER_SHUTDOWN_SECONDS = 2
PEER_TEMPLATE = (
    "{% for m in messages %}{{ m.role + ':\\n' + m.content + (eos_token if m.role == 'assistant' else '\\n') }}"
    "{% endfor %}{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)
QWEN3_06B = {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN3_06B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}


def train_peer(task, seconds, run_directory):
    """Train TRL on the same rows, with its fastest CPU settings.

    The base is in bf16 where the CPU has it, rows are grouped by length, gradient checkpointing is off, and the
    schedule ends at the deadline. Packing needs FlashAttention, which a CPU lacks. The template adds no special
    token, since training embeddings is slow. The loss covers the same tokens: each answer and its end token.
    """
    deadline = psutil.Process().create_time() + float(seconds) - PEER_SHUTDOWN_SECONDS
    has_bf16 = choose_precision(torch.device("cpu")) == "bf16"
    (batch_size, peak_lr) = PEER_HYPERPARAMETERS[Path(task).name]

    class TimedSchedule(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.start_time = time.time()

        def on_step_begin(self, *_, optimizer, **__):
            progress = (time.time() - self.start_time) / (deadline - self.start_time)
            for group in optimizer.param_groups:
                group["lr"] = peak_lr * max(min(0.1 + progress / 0.05, 1, (1 - progress) / 0.8), 0)

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = time.time() >= deadline

    model = AutoModelForCausalLM.from_pretrained(BASE, dtype="bfloat16" if has_bf16 else "float32")
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = PEER_TEMPLATE
    chats = [document.messages for document in Corpus([f"{task}/train.jsonl"], ReadOptions()).read_documents()]
    settings = SFTConfig(
        run_directory,
        use_cpu=True,
        bf16=has_bf16,
        gradient_checkpointing=False,
        per_device_train_batch_size=batch_size,
        train_sampling_strategy="group_by_length",
        max_length=1024,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        num_train_epochs=100,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    schedule = TimedSchedule()
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats]),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[schedule],
    )
    trainer.train()
    trainer.save_model(run_directory)
    print(f"{trainer.state.global_step * batch_size:,} rows in {time.time() - schedule.start_time:.0f} s of training")


def train_tinygpt(data, minutes, run_directory, env, *options):
    return run_timed(
        *TINYGPT_COMMAND, "train", data, "--from", BASE, "--minutes", minutes, "--out", run_directory, *options, env=env
    )


def extract_summary(run):
    return run.stdout.splitlines()[-1].rpartition(": ")[2]


def print_run(name, run, loss):
    summary = extract_summary(run)
    print(f"        {name}: test loss {loss:.4f}, {run.seconds:.0f} s, {run.peak_gb:.2f} GB; {summary}", flush=True)


def compare_with_peer(task, minutes, time_fractions, env, directory):
    """If TinyGPT matches the peer's loss in a fraction of its time, the speedup is at least 1 / fraction."""
    peer = run_timed(sys.executable, __file__, "--peer", task, 60 * minutes, directory / "peer", env=env)
    peer_loss = evaluate_model(directory / "peer", task / "test.jsonl")["loss"]
    print_run("TRL", peer, peer_loss)
    for time_fraction in time_fractions:
        run_directory = directory / f"{time_fraction:.2f}"
        result = train_tinygpt(task / "train.jsonl", minutes * time_fraction, run_directory, env)
        loss = evaluate_model(run_directory, task / "test.jsonl")["loss"]
        print_run("TinyGPT", result, loss)
        report_result(f"{task.name}: test loss in {time_fraction:.2f} of the peer's time", loss, at_most=peer_loss)
        report_result(f"{task.name}: GB of memory", result.peak_gb, at_most=peer.peak_gb)
    if task.name == "dolly":
        base_loss, tuned_loss = (
            evaluate_model(model, task.parent / "wikitext2/test.txt")["loss"] for model in (BASE, run_directory)
        )
        report_result("loss on wikitext2 after dolly, against the base's", tuned_loss / base_loss, at_most=1.05)


def benchmark_accuracy(task, minutes, env, directory):
    run = train_tinygpt(task / "train.jsonl", minutes, directory, env)
    evaluation = run_timed(*TINYGPT_COMMAND, "eval", directory, task / "test.jsonl", "--accuracy", "--json")
    print(f"        {extract_summary(run)}")
    report_result(
        f"snips: exact match (%) in {run.seconds:.0f} s",
        100 * json.loads(evaluation.stdout)["exact_match"],
        at_least=75.5,
    )
    report_result("snips: GB of memory", run.peak_gb, at_most=3)


def benchmark_large_model(text, env, directory):
    """Random weights need the same memory as trained ones."""
    AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3_06B), dtype="bfloat16").save_pretrained(directory / "base")
    AutoTokenizer.from_pretrained(BASE).save_pretrained(directory / "base")
    options = ["--from", directory / "base", "--out", directory / "run"]
    options += ["--context", 512, "--batch-size", 1, "--steps", 4]
    report_result(
        "Qwen3-0.6B's shape: GB of memory",
        run_timed(*TINYGPT_COMMAND, "train", text, *options, env=env).peak_gb,
        at_most=6,
    )


def main():
    parts = ["accuracy", "snips", "dolly", "large"]
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--minutes", type=float, default=10, help="the peer's time; `accuracy` takes half of it")
    parser.add_argument("--shares", nargs="+", type=float, help="time budgets, as fractions of the peer's time")
    parser.add_argument("--avx2", action="store_true", help="limit both to AVX2")
    arguments = parser.parse_args()
    data = arguments.data
    env = AVX2_ENVIRONMENT if arguments.avx2 else None
    time_fractions = arguments.shares or ([1 / 2, 2 / 3] if arguments.avx2 else [1 / 3, 1 / 2])
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as name:
            if part == "accuracy":
                benchmark_accuracy(data / "snips", arguments.minutes / 2, env, Path(name))
            elif part == "large":
                benchmark_large_model(data / "wikitext2/test.txt", env, Path(name))
            else:
                compare_with_peer(data / part, arguments.minutes, time_fractions, env, Path(name))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        train_peer(*sys.argv[2:])
    else:
        main()
