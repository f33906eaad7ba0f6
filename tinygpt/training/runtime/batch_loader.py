"""Load each rank's part of a step's batch. On an accelerator, a background thread builds it in advance."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from tinygpt.data.batches import Batch, TrainingBatches
from tinygpt.training.model.sampled_softmax import sample_vocabulary
from tinygpt.training.prepared_model import PreparedModel

TEXT_PREFETCH_STEPS = 2


@dataclass(frozen=True)
class StepBatch:
    micro_batches: list[Batch]  # of this rank
    token_count: int  # over all ranks
    target_count: int  # over all ranks


def should_prefetch(device: torch.device) -> bool:
    """On a CPU the step keeps every core busy, so a background thread would only compete with it."""
    return device.type != "cpu"


class BatchLoader:
    def __init__(self, batches: TrainingBatches, model: PreparedModel) -> None:
        self.batches = batches
        self.plan = model.plan
        self.memory = model.memory
        self.distributed = model.distributed
        self.vocab_size = model.module.config.vocab_size
        self.executor = ThreadPoolExecutor(1, "batch-loader") if should_prefetch(model.device) else None
        # Conversations are built a pool at a time, so the queue must last while the next pool is built.
        self.prefetch_steps = batches.steps_per_pool if batches.is_chat else TEXT_PREFETCH_STEPS
        self.pending: dict[int, Future[list[Batch]]] = {}  # by step

    def load_batch(self, step: int, progress: float) -> StepBatch:
        """Return the batch of `step`. Every rank must call this, since it runs collectives."""
        batches = self._get_local_batches(step, progress)
        counts = [sum(batch.token_count for batch in batches), sum(batch.target_count for batch in batches)]
        token_count, target_count = self.distributed.all_reduce_sum(torch.tensor(counts)).tolist()
        if negative_count := self.plan.get_negative_sample_count(progress):
            batches = sample_vocabulary(
                batches,
                self.vocab_size,
                negative_count,
                [self.plan.seed, step],
                all_reduce_any=self.distributed.all_reduce_any,
            )
        return StepBatch(batches, token_count, target_count)

    def close(self) -> None:
        if self.executor:
            self.executor.shutdown(cancel_futures=True)

    def _get_local_batches(self, step: int, progress: float) -> list[Batch]:
        max_tokens = self.memory.micro_batch_tokens
        if not self.executor:
            return self._build_local_batches(step, progress, max_tokens)
        if step not in self.pending:  # the first step, or a retry with a smaller `max_tokens`
            for future in self.pending.values():
                future.cancel()
            self.pending.clear()
        for future_step in range(step + len(self.pending), step + self.prefetch_steps + 1):
            # This is exact under --steps. Under --minutes, it lags the clock by `prefetch_steps`.
            future_progress = min(max(progress, future_step / self.plan.steps), 1.0)
            self.pending[future_step] = self.executor.submit(
                self._build_local_batches, future_step, future_progress, max_tokens
            )
        return self.pending.pop(step).result()

    def _build_local_batches(self, step: int, progress: float, max_tokens: int) -> list[Batch]:
        return self.batches.build_micro_batches(
            step,
            max_tokens,
            rank=self.distributed.rank,
            world_size=self.distributed.world_size,
            window_length=self.plan.get_window_length(step, progress),
            split_probability=self.plan.get_bpe_dropout(progress),
        )
