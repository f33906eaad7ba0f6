"""Measure each rank's CPU time for building batches, with a fixed batch per rank and 1, 2 and 4 processes.

Usage: data_time.py TEXT_FILE TASK_FILE

Steps are timed in pools, since conversations are sorted and augmented a pool at a time. A rank reports its fastest
pool. Use an idle machine with 4 cores, and a task with enough rows for 64 steps of the largest batch.
"""

import multiprocessing
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from tinygpt.data.augment import Augmenter
from tinygpt.data.batches import TrainingBatches
from tinygpt.data.prepare import prepare_tokenizer, prepare_tokens
from tinygpt.data.splits import Splits
from tinygpt.data.token_store import open_tokens
from tinygpt.data.tokenization.bpe_dropout import BPEDropout
from tinygpt.options import TrainOptions

WORLD_SIZES = (1, 2, 4)
CONTEXT = 256
VOCAB_SIZE = 2048
MAX_READ_BYTES = 2**30
SPLIT_PROBABILITY = 0.1
POOL_COUNT = 8


@dataclass(frozen=True)
class Case:
    name: str
    tokenizer: PreTrainedTokenizerFast
    tokens_prefix: Path
    rows_per_rank: int
    packs_rows: bool = False
    augments_rows: bool = False


def prepare_data(file: str) -> tuple[PreTrainedTokenizerFast, Path]:
    splits = Splits([file], TrainOptions())
    tokenizer = prepare_tokenizer(splits, VOCAB_SIZE)
    return tokenizer, prepare_tokens(splits, tokenizer, MAX_READ_BYTES) / "train"


def measure_step_milliseconds(case: Case, rank: int, world_size: int) -> float:
    tokens = open_tokens(case.tokens_prefix)
    batches = TrainingBatches(tokens, CONTEXT, case.rows_per_rank * world_size, 0, balances_lengths=case.packs_rows)
    batches.packs_rows = case.packs_rows
    batches.bpe_dropout = BPEDropout(case.tokenizer)
    if case.augments_rows:
        batches.augment = Augmenter(case.tokenizer, tokens)

    pool_seconds = []
    for pool_index in range(POOL_COUNT):
        start = time.thread_time()
        for step in range(pool_index * batches.steps_per_pool, (pool_index + 1) * batches.steps_per_pool):
            batches.build_micro_batches(
                step, sys.maxsize, rank=rank, world_size=world_size, split_probability=SPLIT_PROBABILITY
            )
        pool_seconds.append(time.thread_time() - start)
    return 1000 * min(pool_seconds) / batches.steps_per_pool


def main(text_file: str, task_file: str) -> None:
    text_data = prepare_data(text_file)
    task_data = prepare_data(task_file)
    cases = [
        Case("text with BPE-dropout", *text_data, rows_per_rank=32),
        Case("conversations, padded", *task_data, rows_per_rank=256),
        Case("conversations, packed", *task_data, rows_per_rank=256, packs_rows=True),
        Case("augmented rows, packed", *task_data, rows_per_rank=256, packs_rows=True, augments_rows=True),
    ]
    print(f"CPU milliseconds per step on the slowest rank, with world sizes {WORLD_SIZES}")
    with multiprocessing.Pool(max(WORLD_SIZES)) as pool:
        for case in cases:
            results = [
                max(pool.starmap(measure_step_milliseconds, [(case, rank, size) for rank in range(size)], chunksize=1))
                for size in WORLD_SIZES
            ]
            print(f"{case.name:24}", *(f"{result:6.2f}" for result in results), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
