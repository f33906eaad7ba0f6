"""Saving the best model so far, and the checkpoints that a run resumes from. checkpoint_files.py has their formats."""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from tinygpt.console import silence_transformers
from tinygpt.errors import TinyGPTError
from tinygpt.evaluation.loss import Score
from tinygpt.models.edits import find_source_files
from tinygpt.significance import is_significantly_greater
from tinygpt.storage.atomic import list_files
from tinygpt.storage.model_files import MODEL_CARD_FILE
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training.lora.merging import BaseModel
from tinygpt.training.optimizer import MuonAdamW, gather_full_tensor
from tinygpt.training.runtime.checkpoint_files import write_single_file_checkpoint
from tinygpt.training.runtime.distributed import Distributed
from tinygpt.training.runtime.progress import TrainState
from tinygpt.training.runtime.sharding import copy_from_main, strip_wrapper_names
lazy from tinygpt.training.runtime.sharded_checkpoint import BackgroundSaver

MIN_COMPARABLE_ACCURACY = 0.05  # below it, differences in accuracy are noise
BEST_ADAPTER_FILE = Path("checkpoints", "best.safetensors")  # with its score; it exists until a LoRA run finishes

BestScore = dict[str, Any]  # the result of `serialize_score`, and the step and tokens at which it was reached


def create_divergence_error(symptom: str, step: int) -> TinyGPTError:
    return TinyGPTError(
        f"Training diverged: {symptom} at step {step}. Previously saved files are unchanged. "
        "Start again with a lower --learning-rate."
    )


def serialize_score(score: Score) -> BestScore:
    return score.as_dict() | {"group_losses": score.group_losses, "group_matches": score.group_matches}


def should_replace_best(score: Score, best: BestScore, is_final: bool) -> bool:
    """The final weights replace the best checkpoint unless that is significantly better. Others must match its score.

    A task is compared by exact matches, which often keep improving after the validation loss has begun to rise.
    """
    match_count = max(sum(score.group_matches), sum(best["group_matches"]))
    if score.answer_count and match_count >= MIN_COMPARABLE_ACCURACY * score.answer_count:
        if is_final:
            return not is_significantly_greater(best["group_matches"], score.group_matches)
        return sum(score.group_matches) >= sum(best["group_matches"])
    if is_final:
        return not is_significantly_greater(score.group_losses, best["group_losses"])
    return score.loss < best["loss"]


@dataclass
class Checkpointer:
    """Every rank calls its methods, except `write_best_model`.

    A new best model is kept in memory, and written with the next checkpoint or at the end. So the timer that limits
    the time spent on checkpoints limits all saving.
    """

    run_directory: RunDirectory
    distributed: Distributed
    model: nn.Module
    optimizer: MuonAdamW
    state: TrainState
    best_model: PreTrainedModel  # a copy without kernels, wrappers or sharding; None except on rank 0
    format_model_card: Callable[[BestScore | None], str]
    compares_scores: bool  # if not, the latest model counts as the best
    base: BaseModel | None = None  # under LoRA

    def __post_init__(self) -> None:
        run_on_main = self.distributed.run_on_main
        self.best_score: BestScore | None = run_on_main(self.run_directory.read_best_score)
        self.has_checkpoint = run_on_main(lambda: bool(self.run_directory.list_checkpoints()))
        self.has_model = run_on_main(self.run_directory.weights_path.exists)
        self.is_best_unsaved = False
        self.source_code: dict[str, bytes] = {}
        if self.distributed.is_main:
            # Read now, so that editing the model's files during the run does not change the code that is saved.
            self.source_code = {path.name: path.read_bytes() for path in find_source_files(self.best_model)}
            self.run_directory.remove_background_staging()
        if self.best_score and self.base:
            self.best_score = run_on_main(self._load_best_adapter)
            self.is_best_unsaved = True  # after a kill during a save, the merged model may be older than the adapter
        elif self.best_score and self.distributed.is_main:
            self._load_best_weights()
        self.background_saver = None
        if self.distributed.is_sharded and self.distributed.world_size > 1:
            self.background_saver = BackgroundSaver(self.run_directory, self.distributed)

    def save_checkpoint(self) -> None:
        """Save the weights, the optimizer state and the TrainState. Under FSDP2, the write continues in a thread."""
        self._check_weights_finite()
        self._write_checkpoint()
        if not self.has_model:  # so that the directory loads; the first evaluation replaces this unscored model
            self._copy_weights_to_best_model()
            self.distributed.run_on_main(self.write_best_model)
            self.has_model = True

    def save_if_best(self, score: Score | None) -> None:
        is_final = self.state.progress >= 1
        if is_final:
            self.wait_for_save()
        can_compare = score and self.best_score and self.compares_scores
        if not can_compare or should_replace_best(score, self.best_score, is_final):  # type: ignore[arg-type]
            self._check_weights_finite()
            if not self.has_checkpoint:  # a directory that has a model can always be resumed
                self._write_checkpoint()
            self._copy_weights_to_best_model()
            metrics = serialize_score(score) if score else {}
            self.best_score = metrics | {"step": self.state.step, "trained_tokens": self.state.tokens}
        if not self.has_model or is_final:
            self.distributed.run_on_main(self.write_best_model)
            self.has_model = True

    def restore_optimizer(self, saved_state: Mapping[str, Tensor]) -> None:
        """Load the optimizer state one tensor at a time, from rank 0's `saved_state`."""
        if not self.distributed.run_on_main(lambda: bool(saved_state)):
            return
        for name, tensor in self._get_optimizer_state().items():
            copy_from_main(tensor, saved_state[name] if self.distributed.is_main else None, self.distributed)

    def is_saving(self) -> bool:
        return self.background_saver is not None and self.background_saver.is_saving()

    def wait_for_save(self) -> None:
        if self.background_saver:
            self.background_saver.wait_for_save()

    def close(self) -> None:
        if self.background_saver:
            self.background_saver.close()

    def write_best_model(self, in_background: bool = False) -> None:
        """Write the best model, if it is not on the disk yet. Only rank 0 calls this."""
        if self.is_best_unsaved:
            self.run_directory.save_files(self._write_model_files, self.best_score, in_background)
            self.is_best_unsaved = False

    def _write_checkpoint(self) -> None:
        """The best model is written first, since a run that resumes from this checkpoint would not reach it again."""
        tensors = self._get_weights()
        if self.state.step:
            tensors |= self._get_optimizer_state()
        if self.background_saver:
            self.background_saver.start_save(self.state, tensors, partial(self.write_best_model, in_background=True))
        else:
            self.distributed.run_on_main(self.write_best_model)
            self.distributed.run_on_main(partial(write_single_file_checkpoint, self.run_directory, self.state, tensors))
        self.has_checkpoint = True

    @silence_transformers()
    def _write_model_files(self, directory: Path) -> None:
        if self.base:
            self.base.save(self.best_model, directory)
            adapter = {name: weight for name, weight in self.best_model.named_parameters() if weight.requires_grad}
            (directory / BEST_ADAPTER_FILE).parent.mkdir()
            save_file(adapter, directory / BEST_ADAPTER_FILE, {"best": json.dumps(self.best_score)})
        else:
            self.best_model.save_pretrained(directory, max_shard_size=sys.maxsize)  # a run has one weights file
        for name in self.source_code.keys() & list_files(directory):
            (directory / name).write_bytes(self.source_code[name])
        (directory / MODEL_CARD_FILE).write_text(self.format_model_card(self.best_score))

    @torch.no_grad()
    def _copy_weights_to_best_model(self) -> None:
        """Gather one tensor at a time. Only rank 0 copies it to the host."""
        self.wait_for_save()  # the thread reads the best model, and a model may be written only after a checkpoint
        targets = self.best_model.state_dict(keep_vars=True) if self.distributed.is_main else {}
        for name, weight in self._get_weights().items():
            full_weight = gather_full_tensor(weight)
            if name in targets:
                targets[name].copy_(full_weight)
        self.is_best_unsaved = True

    @silence_transformers(show_warnings=False)
    def _load_best_weights(self) -> None:
        """Load through transformers, since some families' weights have other names on the disk than in memory."""
        model = self.best_model
        saved_model = type(model).from_pretrained(self.run_directory.path, config=model.config, use_safetensors=True)
        model.load_state_dict(saved_model.state_dict(), strict=False)

    def _load_best_adapter(self) -> BestScore:
        path = self.run_directory.path / BEST_ADAPTER_FILE
        try:
            with safe_open(path, "pt", backend="pread") as file:
                self.best_model.load_state_dict(load_file(path, backend="pread"), strict=False)
                return json.loads(file.metadata()["best"])
        except (OSError, SafetensorError) as error:
            reason = f"{BEST_ADAPTER_FILE.as_posix()} cannot be read"
            raise self.run_directory.create_corruption_error(reason) from error

    @torch.no_grad()
    def _check_weights_finite(self) -> None:
        """Each rank checks its own shards, on its device."""
        shards = [
            weight.to_local() if isinstance(weight, DTensor) else weight for weight in self._get_parameters().values()
        ]
        has_diverged = not torch.stack([shard.sum().isfinite() for shard in shards]).all()
        if self.distributed.all_reduce_max(has_diverged)[0]:
            raise create_divergence_error("the weights are not finite", self.state.step)

    def _get_parameters(self) -> dict[str, Tensor]:
        """Return the parameters to save, by their saved names. Under LoRA, those are the trainable ones."""
        return {
            strip_wrapper_names(name): parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad or not self.base
        }

    def _get_weights(self) -> dict[str, Tensor]:
        """Return the parameters to save and the persistent buffers, without copying or gathering them."""
        buffer_names = self.model.state_dict().keys() & dict(self.model.named_buffers()).keys()
        return self._get_parameters() | {name: self.model.get_buffer(name) for name in sorted(buffer_names)}

    def _get_optimizer_state(self) -> dict[str, Tensor]:
        parameter_names = {parameter: name for name, parameter in self._get_parameters().items()}
        return {
            f"{parameter_names[parameter]}/{key}": tensor
            for group in self.optimizer.param_groups
            for parameter in group["params"]
            for key, tensor in self.optimizer.get_state(parameter, group).items()
        }
