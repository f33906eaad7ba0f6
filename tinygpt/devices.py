"""Device selection and device-specific contexts."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
lazy from transformers import PreTrainedModel

from tinygpt.errors import TinyGPTError


def get_device_availability() -> dict[str, bool]:
    """Return whether this machine has each supported device type, from the fastest to the slowest."""
    return {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}


def select_device(requested: str | torch.device | None = None) -> torch.device:
    """Return the `requested` device, or by default the fastest available one."""
    availability = get_device_availability()
    available_types = [device_type for device_type, is_available in availability.items() if is_available]
    with suppress(RuntimeError):  # torch cannot parse the device string
        device = torch.device(available_types[0] if requested in (None, "") else requested)
        if availability.get(device.type, True):
            return device
    raise TinyGPTError(f"--device {requested} is not available on this machine. Use {' or '.join(available_types)}.")


def autocast_to_weight_dtype(model: PreTrainedModel) -> torch.autocast:
    """Return the autocast context for a forward pass outside the trainer. It is disabled for an fp32 model.

    A LoRA model in bf16 or fp16 has an fp32 residual stream, so its attention gets mixed dtypes without autocast.
    """
    weight = model.get_output_embeddings().weight
    return torch.autocast(weight.device.type, weight.dtype, enabled=weight.dtype in (torch.bfloat16, torch.float16))


@contextmanager
def disable_cudnn_attention(has_dynamic_shapes: bool = True) -> Iterator[None]:
    """Disable cuDNN attention if `has_dynamic_shapes`: unlike FlashAttention, it builds a slow plan for each shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(was_enabled and not has_dynamic_shapes)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
