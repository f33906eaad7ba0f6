"""Soft targets from a frozen model, for distillation."""

import torch
from torch import Tensor

from tinygpt.data.batches import Batch
from tinygpt.evaluation.loss import restrict_logits
from tinygpt.models.loading import load_model


class Teacher:
    def __init__(self, model_name: str, device: torch.device, dtype: torch.dtype) -> None:
        model = load_model(model_name).to(device)
        for parameter in model.parameters():  # buffers keep their dtype, since RoPE's frequencies need float32
            parameter.data = parameter.data.to(dtype)
        self.model = model.eval()

    @torch.no_grad()
    def compute_probabilities(self, batch: Batch) -> Tensor:
        """Return the teacher's distribution over the next token at each target position."""
        with restrict_logits(self.model, batch.logit_positions):
            return self.model(batch.input_ids, use_cache=False).logits.softmax(dim=-1, dtype=torch.float32)
