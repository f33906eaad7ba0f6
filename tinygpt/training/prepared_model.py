"""A model that is ready to train, and how its loss is computed. prepare_model.py creates it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinygpt.data.batches import Batch
from tinygpt.evaluation.loss import restrict_logits
from tinygpt.training.model.dropout import DropoutMasks
from tinygpt.training.model.sampled_softmax import restrict_output_vocabulary
from tinygpt.training.model.teacher import Teacher
from tinygpt.training.optimizer import MuonAdamW
from tinygpt.training.planning.plan import Plan
from tinygpt.training.runtime.distributed import Distributed
from tinygpt.training.runtime.hardware import DTYPES
from tinygpt.training.runtime.memory import MemoryPlan

# Where `loss_function` is called: in the model's `forward`; on the logits that it returns, for a family that
# ignores `shift_labels`; or in LoRA's output layer, in chunks.
type LossSite = Literal["forward", "logits", "output_layer"]


@dataclass(kw_only=True)
class PreparedModel:
    module: PreTrainedModel
    wrapped_module: nn.Module  # `module`, wrapped in DDP if world_size > 1
    best_module: PreTrainedModel  # the main process's copy, which holds the best weights so far; None on the others
    optimizer: MuonAdamW
    plan: Plan
    distributed: Distributed
    memory: MemoryPlan
    loss_site: LossSite
    dropout_masks: DropoutMasks | None
    teacher: Teacher | None
    packs_rows: bool = False
    features: list[str] = field(default_factory=list)  # for the terminal and the model card

    @property
    def device(self) -> torch.device:
        return self.distributed.device

    def compute_loss(self, batch: Batch, target_count: int | Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Run the forward pass on one micro-batch. Return its summed loss, divided by `target_count`."""
        batch = batch.to(self.device)
        self.memory.set_gradient_checkpointing(batch)
        if self.dropout_masks and batch.token_indices is not None:
            self.dropout_masks.token_indices = batch.token_indices
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.sequence_boundaries is not None:
            inputs["position_ids"] = batch.position_ids
            inputs |= {"cu_seq_lens_q": batch.sequence_boundaries, "max_length_q": self.plan.context}
        loss_arguments: dict[str, Any] = {"num_items_in_batch": target_count, "label_smoothing": label_smoothing}
        if self.teacher:
            loss_arguments["soft_targets"] = self.teacher.compute_probabilities(batch)
        module = self.module
        forward = self.wrapped_module if module.training else module  # DDP's forward may run a collective

        # The targets are already shifted. `shift_labels` tells the loss not to shift them again.
        def compute_loss_from_logits(logits: Tensor, targets: Tensor) -> Tensor:
            return module.loss_function(logits, targets, logits.shape[-1], shift_labels=targets, **loss_arguments)

        with self.autocast(), restrict_logits(module, batch.logit_positions), restrict_output_vocabulary(module, batch):
            match self.loss_site:
                case "forward":
                    labels = {"labels": batch.targets, "shift_labels": batch.targets}
                    return forward(**inputs, **labels, **loss_arguments).loss
                case "logits":
                    return compute_loss_from_logits(forward(**inputs).logits, batch.targets)
                case "output_layer":
                    with module.get_output_embeddings().use_chunked_loss(compute_loss_from_logits, batch.targets):
                        return forward(**inputs).logits

    @torch.no_grad()
    def compute_probe_loss(self, batch: Batch) -> float:
        """Return a batch's summed loss, through the kernels that training uses.

        Every rank must pass the same batch, so that an error in the model is raised on all of them.
        """
        try:
            with self.use_eval_mode():
                return self.compute_loss(batch, target_count=1).item()
        finally:
            if self.distributed.is_sharded:
                self.module.reset_iter_state()  # reshards, as a backward pass would

    def autocast(self) -> torch.autocast:
        dtype = DTYPES[self.plan.precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Disable dropout, and compilation, whose cost exceeds its gain over a few forward passes."""
        self.module.eval()
        try:
            with self.autocast(), torch.compiler.set_stance("force_eager") if self.plan.compile else nullcontext():
                yield
        finally:
            self.module.train()
