"""The training loop. Read `Trainer.train` first: the rest of this package prepares for it or reports on it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from tinygpt.data.batches import Batch, TrainingBatches
from tinygpt.data.token_store import Tokens
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.errors import Interrupted
from tinygpt.evaluation.loss import Score, compute_scoring_batch_tokens
from tinygpt.training.planning.plan import StepSchedule
from tinygpt.training.prepared_model import PreparedModel
from tinygpt.training.recipes.base import Recipe
from tinygpt.training.runtime.accumulation import create_accumulator
from tinygpt.training.runtime.batch_loader import BatchLoader, StepBatch
from tinygpt.training.runtime.callbacks import Callback
from tinygpt.training.runtime.checkpoint import Checkpointer, create_divergence_error
from tinygpt.training.runtime.distributed import Distributed
from tinygpt.training.runtime.memory import forbid_retry_after_out_of_memory, is_out_of_memory
from tinygpt.training.runtime.progress import Progress
from tinygpt.training.validation import Validator

LOGGED_METRICS = ("loss", "bits_per_byte", "accuracy", "answers")


class Trainer:
    def train(self, progress: Progress, checkpointer: Checkpointer, callbacks: Callback) -> None:
        optimizer, plan, state = self.optimizer, self.plan, progress.state
        if state.loss_scaler:
            self.scaler.load_state_dict(state.loss_scaler)
        if progress.needs_initial_evaluation(checkpointer.best_score):
            callbacks.on_log(self.run_validation(progress, checkpointer))

        while state.progress < 1:
            # This rank's rows, in micro-batches that fit the memory. The recipe defines the learning-rate schedule.
            batch = self.get_micro_batches(state.step, state.progress)
            schedule = self.get_schedule(state.step, state.progress, batch.target_count)
            try:
                self.unlogged_losses.append(self.run_step(batch.micro_batches, schedule))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self.model.memory.reduce_usage()
                optimizer.zero_grad()
                continue
            state.loss_scaler = self.scaler.state_dict()

            previous_progress = state.progress
            actions = progress.finish_step(tokens=batch.token_count)
            optimizer.update_ema(state.progress - previous_progress, is_last=state.progress >= 1)

            # Log, evaluate and save at their intervals.
            logs: dict[str, float] = {}
            if actions.log:
                logs["train_loss"] = self.pop_mean_loss(state.step)
                logs["learning_rate"] = plan.learning_rate * float(schedule.lr_factor)
            if actions.evaluate:
                logs |= self.run_validation(progress, checkpointer)
            callbacks.on_log(logs)
            if actions.save:
                with progress.time_save():
                    checkpointer.save_checkpoint()
                    callbacks.on_save()
            if actions.stop_signal:
                raise Interrupted(actions.stop_signal)

    def train_step(self, batches: list[Batch], schedule: StepSchedule) -> Tensor:
        """Accumulate the gradients of the micro-batches, update the weights, and return the loss."""

        def run_micro_batch(batch: Batch, loss_weight: float) -> Tensor:
            loss = self.model.compute_loss(batch, schedule.target_count, schedule.label_smoothing) * loss_weight
            self.scaler.scale(loss).backward()
            return loss.detach()

        losses = self.accumulator.accumulate_gradients(run_micro_batch, batches)

        with forbid_retry_after_out_of_memory():
            self.scaler.unscale_(self.optimizer)
            if self.plan.gradient_clip:
                torch.nn.utils.clip_grad_norm_(self.model.module.parameters(), self.plan.gradient_clip)
            self.optimizer.set_schedule(schedule.lr_factor, schedule.momentum)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return torch.stack(losses).sum()

    def __init__(
        self,
        model: PreparedModel,
        recipe: Recipe,
        batches: TrainingBatches,
        validation: Tokens,
        tokenizer: PreTrainedTokenizerFast,
        distributed: Distributed,
    ) -> None:
        self.model = model
        self.optimizer = model.optimizer
        self.plan = model.plan
        self.recipe = recipe
        self.loader = BatchLoader(batches, model)
        self.accumulator = create_accumulator(model)
        self.validation = validation
        self.encoder = TextEncoder(tokenizer)
        self.distributed = distributed
        # Small gradients underflow in fp16, so there the loss is scaled up. Otherwise the scaler is a no-op.
        self.scaler = torch.amp.GradScaler(distributed.device.type, enabled=self.plan.precision == "fp16")
        self.unlogged_losses: list[Tensor] = []  # kept on the device, since reading one synchronises with a GPU
        self.run_step: Callable[[list[Batch], StepSchedule], Tensor] = self.train_step  # see step_graphs.py

    def get_micro_batches(self, step: int, progress: float) -> StepBatch:
        return self.loader.load_batch(step, progress)

    def get_schedule(self, step: int, progress: float, target_count: int) -> StepSchedule:
        return StepSchedule(
            lr_factor=self.recipe.compute_lr_factor(self.plan, step, progress),
            momentum=self.plan.get_momentum(step),
            target_count=target_count,
            label_smoothing=self.plan.get_label_smoothing(progress),
        )

    def pop_mean_loss(self, step: int) -> float:
        """Return the mean training loss since the last call, over all processes."""
        local_loss = torch.stack(self.unlogged_losses).mean()
        loss = self.distributed.all_reduce_sum(local_loss).item() / self.distributed.world_size
        self.unlogged_losses.clear()
        _check_finite(loss, step)
        return loss

    def run_validation(self, progress: Progress, checkpointer: Checkpointer) -> dict[str, float]:
        """Evaluate the model, save it if it is the best so far, and return the metrics to log."""
        with progress.time_evaluation():
            score = self.evaluate() if len(self.validation.rows) else None
            if score:
                _check_finite(score.loss, progress.state.step)
            checkpointer.save_if_best(score)
        metrics = score.as_dict() if score else {}
        return {f"val_{name}": metrics[name] for name in LOGGED_METRICS if name in metrics}

    def evaluate(self) -> Score:
        module = self.model.module
        scoring_tokens = compute_scoring_batch_tokens(module, self.distributed.device)
        batch_tokens = min(self.model.memory.micro_batch_tokens, scoring_tokens)
        validator = Validator(module, self.encoder, self.distributed, self.plan.context, batch_tokens)
        with self.model.use_eval_mode():
            return self.recipe.compute_score(self.plan, validator, self.validation)


def _check_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise create_divergence_error(f"the loss is {loss}", step)
