"""A stronger peer for quality: stock Qwen3 under transformers.Trainer, with TinyGPT's tokenizer and tuned settings.

    python benchmarks/trainer_peer.py CORPUS_DIRECTORY... [--seconds 30] [--shapes 2x128 4x128] [--rates 3e-3 6e-3]

The peer's time covers only its steps, and TinyGPT's the whole command. The peer's shape and learning rate are selected
by test score, which favours it.
"""

import argparse
import re
import tempfile
import time
from itertools import product
from pathlib import Path

import torch
from common import TINYGPT_COMMAND, evaluate_model, report_result, run_timed, split_corpus
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM, Trainer, TrainerCallback, TrainingArguments

from tinygpt.training.runtime.hardware import choose_precision

BATCH_SIZE = 4
CONTEXT = 256
WARMUP_FRACTION = 0.05
DECAY_FRACTION = 0.6


class TimedSchedule(TrainerCallback):
    """A warm-up, constant and decay learning-rate schedule, driven by elapsed time."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.start_time = None

    def get_progress(self):
        return (time.perf_counter() - self.start_time) / self.seconds if self.start_time else 0

    def compute_lr_factor(self, _):
        return max(0, min(1, 0.05 + self.get_progress() / WARMUP_FRACTION, (1 - self.get_progress()) / DECAY_FRACTION))

    def on_step_end(self, args, state, control, **_):
        self.start_time = self.start_time or time.perf_counter()
        control.should_training_stop = self.get_progress() >= 1


def train_peer(rows, tokenizer, shape, learning_rate, seconds, output_directory):
    layers, width = map(int, shape.split("x"))
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 128 * 32, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 64, "head_dim": 64}
    config = Qwen3Config(
        vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, tie_word_embeddings=True, **sizes, **heads
    )
    model = Qwen3ForCausalLM(config)
    timed_schedule = TimedSchedule(seconds)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.99), weight_decay=0.1, fused=True)
    bf16 = choose_precision(torch.device("cpu")) == "bf16"
    settings = TrainingArguments(
        output_directory,
        per_device_train_batch_size=BATCH_SIZE,
        max_steps=10**6,
        bf16=bf16,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        logging_strategy="no",
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, timed_schedule.compute_lr_factor)
    Trainer(model, settings, train_dataset=rows, optimizers=(optimizer, scheduler), callbacks=[timed_schedule]).train()
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--shapes", nargs="+", default=["2x128", "4x128"])
    parser.add_argument("--rates", nargs="+", type=float, default=[3e-3, 6e-3])
    arguments = parser.parse_args()
    for corpus in arguments.corpora:
        with tempfile.TemporaryDirectory() as directory:
            train_file, test_file = split_corpus(corpus, directory)
            options = ["--out", f"{directory}/tinygpt", "--minutes", arguments.seconds / 60]
            run_timed(*TINYGPT_COMMAND, "train", train_file, *options)
            tinygpt_metrics = evaluate_model(f"{directory}/tinygpt", test_file)
            tokenizer = AutoTokenizer.from_pretrained(f"{directory}/tinygpt")
            parts = re.findall(r"(?s).{1,20000}[^\n]*\n*", train_file.read_text())  # split at token boundaries
            parts = tokenizer.backend_tokenizer.encode_batch_fast(parts)
            windows = torch.tensor([token for part in parts for token in part.ids]).unfold(0, CONTEXT, CONTEXT)
            rows = [{"input_ids": ids, "labels": ids} for ids in windows]
            scores = []
            for shape, learning_rate in product(arguments.shapes, arguments.rates):
                train_peer(rows, tokenizer, shape, learning_rate, arguments.seconds, f"{directory}/peer")
                scores.append(evaluate_model(f"{directory}/peer", test_file)["bits_per_byte"])
                print(f"{corpus.name}, Trainer, {shape} at {learning_rate:g}: {scores[-1]:.4f}", flush=True)
            report_result(
                f"{corpus.name}, TinyGPT's bits per byte", tinygpt_metrics["bits_per_byte"], at_most=min(scores)
            )
