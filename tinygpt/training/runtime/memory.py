"""Memory estimates for training, and the micro-batch size that follows from them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tinygpt.console import format_quantity
from tinygpt.data.batches import Batch
from tinygpt.errors import TinyGPTError
from tinygpt.options import RunOptions
from tinygpt.resources import get_total_memory, get_total_memory_with_swap
from tinygpt.training.runtime.distributed import Distributed

MAX_HOST_ACTIVATION_BYTES = 1.5 * 2**30
MIN_HOST_ACTIVATION_BYTES = MAX_HOST_ACTIVATION_BYTES / 4
USABLE_MEMORY_FRACTION = 0.7  # the rest is for the optimizer's temporaries, fragmentation and other processes
RUNTIME_OVERHEAD_BYTES = 0.8e9  # Python with torch, or a CUDA context
BYTES_PER_PARAMETER = 18  # if it is trainable: the weight, its bf16 copy, its gradient and two moments
HOST_BYTES_PER_PARAMETER = {"cuda": 8, "other": 16}  # the weight and the best copy; also the gradient and a moment
BYTES_PER_ACTIVATION = 4
HALF_PRECISION_ACTIVATION_FACTOR = 0.65  # under LoRA, which keeps only the residual stream in fp32
LOGIT_CHUNK_TOKEN_COUNT = 256  # under LoRA


def get_device_memory(device: torch.device) -> float:
    """Return the total bytes, not the free bytes, so that a command always produces the same plan."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return get_total_memory()


def check_model_fits(parameter_count: int, device: torch.device, advice: str = "Choose a smaller shape.") -> None:
    """Raise if the model exceeds the host's memory, where the operating system would kill the process."""
    available_bytes = get_total_memory_with_swap()
    required_bytes = parameter_count * HOST_BYTES_PER_PARAMETER.get(device.type, HOST_BYTES_PER_PARAMETER["other"])
    if required_bytes > available_bytes:
        raise TinyGPTError(
            f"Training {format_quantity(parameter_count)} parameters takes over {format_quantity(required_bytes, 'B')} "
            f"of memory, and this process may use {format_quantity(available_bytes, 'B')}. {advice}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. MPS raises a plain RuntimeError for one."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


@contextmanager
def forbid_retry_after_out_of_memory() -> Iterator[None]:
    """Make an out-of-memory error fatal: a partly applied optimizer step cannot be retried."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise TinyGPTError("Out of memory in the optimizer step. Use --lora or a smaller model.") from error


def _estimate_block_activations(config: PreTrainedConfig) -> int:
    """Return the number of values per token that one block saves for its backward pass."""
    intermediate_size = getattr(config.get_text_config(decoder=True), "intermediate_size", None)
    if not isinstance(intermediate_size, int):
        intermediate_size = 4 * config.hidden_size
    return 16 * config.hidden_size + 4 * intermediate_size


def estimate_min_activation_bytes(config: PreTrainedConfig, token_count: int) -> int:
    """Return the activation memory of one row under LoRA with gradient checkpointing."""
    block_inputs = token_count * config.num_hidden_layers * config.hidden_size
    recomputed_block = 2 * token_count * _estimate_block_activations(config)
    logit_chunk = 2 * min(token_count, LOGIT_CHUNK_TOKEN_COUNT) * config.vocab_size
    return BYTES_PER_ACTIVATION * (block_inputs + recomputed_block + logit_chunk)


def _estimate_activation_bytes_per_token(model: PreTrainedModel, has_teacher: bool) -> float:
    config = model.config
    activation_count: float = config.num_hidden_layers * _estimate_block_activations(config)
    if getattr(model.get_output_embeddings(), "dtype", None) in (torch.bfloat16, torch.float16):  # a frozen layer
        activation_count *= HALF_PRECISION_ACTIVATION_FACTOR
    logit_copy_count = 6 if has_teacher else 2
    return BYTES_PER_ACTIVATION * (activation_count + logit_copy_count * config.vocab_size)


class MemoryPlan:
    """The micro-batch size, and the token count above which a micro-batch uses gradient checkpointing."""

    def __init__(
        self, model: PreTrainedModel, context: int, has_teacher: bool, distributed: Distributed, options: RunOptions
    ) -> None:
        shard_count = distributed.world_size if distributed.is_sharded else 1
        parameter_bytes = sum(
            parameter.numel() * BYTES_PER_PARAMETER if parameter.requires_grad else parameter.nbytes
            for parameter in model.parameters()
        )
        available_bytes = get_device_memory(distributed.device) * USABLE_MEMORY_FRACTION - parameter_bytes / shard_count
        if distributed.device.type != "cuda":
            available_bytes = min(max(available_bytes, MIN_HOST_ACTIVATION_BYTES), MAX_HOST_ACTIVATION_BYTES)
        max_tokens = max(1, int(available_bytes / _estimate_activation_bytes_per_token(model, has_teacher)))
        max_tokens = -int(distributed.all_reduce_max(-max_tokens)[0])  # the minimum over the ranks

        self.context = context
        self.micro_batch_tokens = options.micro_batch_size * context if options.micro_batch_size else max_tokens
        self.checkpointing_threshold = 0 if options.gradient_checkpointing else max_tokens
        self.blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        if self.blocks and model.supports_gradient_checkpointing:
            model.activation_checkpointing_enable()
        else:
            self.blocks = []

    def set_gradient_checkpointing(self, batch: Batch) -> None:
        for block in self.blocks:
            block.gradient_checkpointing = batch.token_count > self.checkpointing_threshold

    def reduce_usage(self) -> None:
        """Halve the micro-batch or, once it is one row, enable gradient checkpointing."""
        if self.micro_batch_tokens > self.context:
            self.micro_batch_tokens = max(self.micro_batch_tokens // 2, self.context)
        elif self.checkpointing_threshold:
            self.checkpointing_threshold = 0
        else:
            raise TinyGPTError(
                f"Out of memory at micro_batch_size=1, context={self.context}. Reduce --context or the model size."
            )
