"""Saving a LoRA run's model: the adapter in PEFT's format, and the adapter merged into the unquantized base."""

import copy
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from tinygpt.models.adapter_base import BASE_FINGERPRINT, compute_fingerprint
from tinygpt.models.loading import get_origin
from tinygpt.storage.atomic import write_json
from tinygpt.storage.model_files import ADAPTER_CONFIG_FILE, ADAPTER_DIRECTORY, ADAPTER_WEIGHTS_FILE, WEIGHTS_FILE
from tinygpt.storage.safetensors_stream import serialize_safetensors
from tinygpt.training.lora.layers import FrozenLinear

DIGEST_SAMPLE_COUNT = 64  # elements per parameter


def compute_base_digest(base: PreTrainedModel) -> str:
    """Hash a sample of each parameter's elements. That is fast, and any training changes it."""
    samples = [weight.detach().flatten()[:: weight.numel() // DIGEST_SAMPLE_COUNT + 1] for weight in base.parameters()]
    return hashlib.sha256(torch.cat(samples).float().numpy()).hexdigest()[:12]


@dataclass
class BaseModel:
    """The base of a LoRA run as it was loaded, before any quantization."""

    model: PreTrainedModel

    @cached_property
    def _adapter_metadata(self) -> dict[str, str]:
        """Computed at the first save, since the base's files may change during the run."""
        name, revision, _ = get_origin(self.model)
        metadata = {"format": "pt"}
        has_files = os.path.isdir(name) or hasattr(self.model, "loaded_from")
        if has_files and (fingerprint := compute_fingerprint(name, revision)):
            metadata[BASE_FINGERPRINT] = fingerprint
        return metadata

    def save(self, adapted_model: PreTrainedModel, directory: Path) -> None:
        """Write the merged model to `directory`, and the adapter to its subdirectory."""
        self._save_adapter(adapted_model, directory / ADAPTER_DIRECTORY)
        self.model.save_pretrained(directory, state_dict={})  # the configs, and any custom code
        config = copy.deepcopy(self.model.config)
        config.dtype = torch.float32
        config.save_pretrained(directory)
        self._save_merged_weights(adapted_model, directory / WEIGHTS_FILE)

    def _save_adapter(self, adapted_model: PreTrainedModel, directory: Path) -> None:
        tensors: dict[str, Tensor] = {}
        target_modules = []
        trainable_token_ids = {}
        rank = 0
        is_tied = adapted_model.get_output_embeddings().markers is adapted_model.get_input_embeddings().markers
        for name, module in adapted_model.named_modules():
            if getattr(module, "lora_A", None) is not None:
                tensors |= {f"{name}.lora_A.weight": module.lora_A, f"{name}.lora_B.weight": module.lora_B}
                target_modules.append(name)
                rank = len(module.lora_A)
            elif getattr(module, "markers", None) is not None and not (is_tied and isinstance(module, FrozenLinear)):
                tensors[f"{name}.token_adapter.trainable_tokens_delta"] = module.markers.weight
                trainable_token_ids[name] = module.markers.ids.tolist()
        base_name, revision, _ = get_origin(self.model)
        directory.mkdir()
        tensors = {f"base_model.model.{name}": tensor.detach().cpu() for name, tensor in tensors.items()}
        save_file(tensors, directory / ADAPTER_WEIGHTS_FILE, self._adapter_metadata)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_name or None,
            "revision": revision,
            "r": rank,
            "lora_alpha": rank,
            "target_modules": target_modules,
            "fan_in_fan_out": isinstance(self.model.get_submodule(target_modules[0]), Conv1D),
            "trainable_token_indices": trainable_token_ids or None,
        }
        write_json(directory / ADAPTER_CONFIG_FILE, config)

    @torch.no_grad()
    def _save_merged_weights(self, adapted_model: PreTrainedModel, path: Path) -> None:
        """Merge and write one module at a time, since the whole model in fp32 may not fit in memory."""

        def merge_weight(name: str, weight: Tensor) -> Tensor:
            module_name, _, attribute = name.rpartition(".")
            weight = weight.to(_get_saved_dtype(weight), copy=True)
            module = adapted_model.get_submodule(module_name)
            if attribute == "weight" and getattr(module, "lora_A", None) is not None:
                is_transposed = isinstance(self.model.get_submodule(module_name), Conv1D)
                (weight.T if is_transposed else weight).addmm_(module.lora_B.cpu(), module.lora_A.cpu())
            elif attribute == "weight" and getattr(module, "markers", None) is not None:
                weight[module.markers.ids.cpu()] = module.markers.weight.cpu()
            return weight

        weights_by_module: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        first_names: dict[int, str] = {}
        for name, weight in self.model.state_dict(keep_vars=True).items():
            if first_names.setdefault(id(weight), name) == name:  # a tied weight is saved once
                weights_by_module[name.rpartition(".")[0]][name] = weight

        def convert_weights(convert: Callable[[str, Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
            for weights in weights_by_module.values():
                converted = {name: convert(name, weight) for name, weight in weights.items()}
                # transformers renames some families' weights on loading, and other tools expect the original names.
                yield from revert_weight_conversion(self.model, converted).items()

        # The file starts with its header, so a first pass on the meta device finds the names and shapes.
        layout = dict(convert_weights(lambda _, weight: weight.to("meta", _get_saved_dtype(weight))))
        with path.open("wb") as file:
            file.writelines(serialize_safetensors(layout, (weight for _, weight in convert_weights(merge_weight))))


def _get_saved_dtype(weight: Tensor) -> torch.dtype:
    return torch.float32 if weight.is_floating_point() else weight.dtype
