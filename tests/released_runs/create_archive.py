"""Write the runs of one release, and the values that it computes from them, to a zip archive.

Run it from an empty directory, with that release's code: PYTHONPATH=RELEASE python create_archive.py VERSION.zip
"""

import json
import random
import signal
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import torch

import tinygpt
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training.trainer import Trainer

INTERRUPTED_STEP = 25
OMITTED_SUFFIXES = (".lock", ".png", ".pyc")
COMMON_OPTIONS = {"steps": 40, "batch_size": 4, "precision": "fp32", "device": "cpu"}
MODEL_OPTIONS = COMMON_OPTIONS | {"layers": 1, "width": 16, "feed_forward": 32, "vocab_size": 280}
LORA_OPTIONS = COMMON_OPTIONS | {"from_": "finished", "lora_rank": 2}
# The prefix of the run's directory name: its data, its options and a prompt.
RUN_KINDS = {
    "": ("text.txt", MODEL_OPTIONS | {"context": 32}, "The old"),
    "task_": ("task.jsonl", MODEL_OPTIONS, "order 12 boxes of abc"),
    "lora_": ("lora.txt", LORA_OPTIONS, "The old"),
}


def write_data() -> None:
    Path("text.txt").write_text(topics["assignment"][:7000])
    Path("lora.txt").write_text(topics["execmodel"][:7000])
    rng = random.Random(0)
    with Path("task.jsonl").open("w") as file:
        for _ in range(300):
            verb, count, item = rng.choice(["order", "return"]), rng.randrange(100), "".join(rng.choices("abcde", k=3))
            row = {"prompt": f"{verb} {count} boxes of {item}", "completion": f"{verb[0]}: {count} {item}"}
            print(json.dumps(row), file=file)


def train_until_interrupted(data: str, output_directory: str, options: dict) -> None:
    get_micro_batches = Trainer.get_micro_batches

    def raise_signal_at_step(self, step, *arguments):
        if step + 1 == INTERRUPTED_STEP:
            signal.raise_signal(signal.SIGINT)
        return get_micro_batches(self, step, *arguments)

    with patch.object(Trainer, "get_micro_batches", raise_signal_at_step), suppress(tinygpt.Interrupted):
        tinygpt.train(data, out=output_directory, **options)
    for older_checkpoint in RunDirectory(Path(output_directory)).list_checkpoints()[1:]:  # to keep the archive small
        older_checkpoint.unlink()


def compute_outputs(run_directory: str, prompt: str) -> dict:
    text = tinygpt.generate(run_directory, prompt, greedy=True, max_new_tokens=12)
    logits = tinygpt.load(run_directory)(torch.arange(100, 120)[None]).logits[0, -1, :8]
    return {"prompt": prompt, "text": text, "logits": logits.tolist()}


def create_archive(archive_path: Path) -> None:
    write_data()
    runs = {}
    for prefix, (data, options, prompt) in RUN_KINDS.items():
        result = tinygpt.train(data, out=f"{prefix}finished", **options)
        train_until_interrupted(data, f"{prefix}interrupted", options)
        validation_bytes = RunDirectory(result.folder).read_best_score()["bytes"]
        for name in (f"{prefix}finished", f"{prefix}interrupted"):
            runs[name] = {"data": data, "options": options, "loss": result.loss, "validation_bytes": validation_bytes}
            runs[name] |= compute_outputs(name, prompt)
    Path("expected.json").write_text(json.dumps({"runs": runs}, indent=1))
    files = sorted(path for path in Path().rglob("*") if path.is_file() and path.suffix not in OMITTED_SUFFIXES)
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for path in files:
            archive.write(path)


if __name__ == "__main__":
    create_archive(Path(sys.argv[1]))
