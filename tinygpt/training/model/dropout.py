"""Dropout whose masks do not depend on how a batch is split, or on where a run was resumed."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

HIDDEN_DROPOUTS = (".embed_dropout", ".attn_dropout", ".mlp_dropout")
MASK_COUNT = 100_003  # a prime
# Coprime with MASK_COUNT, so that consecutive tokens and layers select distant masks.
TOKEN_STRIDE = 61_805
LAYER_STRIDE = 41_423


class DropoutMasks:
    """Dropout masks that are a function of the seed, the layer and a token's index in the run.

    They are overlapping slices of one random vector, which is several times faster than sampling new masks.
    """

    token_indices: Tensor  # of the current micro-batch

    def __init__(self, probability: float, width: int, seed: int, device: torch.device) -> None:
        is_kept = torch.rand(width + MASK_COUNT, generator=torch.Generator().manual_seed(seed)) >= probability
        self.masks = (is_kept / (1 - probability)).to(device).unfold(0, width, 1)

    def get_mask(self, hidden_states: Tensor, layer_index: Tensor | int) -> Tensor:
        mask_indices = (self.token_indices % MASK_COUNT * TOKEN_STRIDE + layer_index * LAYER_STRIDE) % MASK_COUNT
        return self.masks.index_select(0, mask_indices).view_as(hidden_states).to(hidden_states.dtype)


class SeededDropout(nn.Module):
    def __init__(self, masks: DropoutMasks, layer_index: int) -> None:
        super().__init__()
        self.masks = masks
        self.layer_index = torch.tensor(layer_index)  # torch.compile would recompile for each Python int

    def forward(self, x: Tensor) -> Tensor:
        return x * self.masks.get_mask(x, self.layer_index) if self.training else x


def apply_seeded_dropout(model: PreTrainedModel, masks: DropoutMasks) -> None:
    for index, (name, module) in enumerate(list(model.named_modules())):
        if isinstance(module, nn.Dropout) and name.endswith(HIDDEN_DROPOUTS):
            model.set_submodule(name, SeededDropout(masks, index))


def disable_dropout(model: nn.Module) -> None:
    """Set every dropout probability to 0. Masks from torch's global RNG would differ in a resumed run."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("drop" in name or (name == "p" and isinstance(module, nn.Dropout))):
                setattr(module, name, 0.0)
