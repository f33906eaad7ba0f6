"""Serializing tensors one at a time. The safetensors library needs them all in memory, and writes only to a path."""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

HEADER_ALIGNMENT = 8
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def serialize_safetensors(layout: Mapping[str, Tensor], tensors: Iterable[Tensor]) -> Iterator[memoryview]:
    """Yield the bytes of a safetensors file: the header's length and the JSON header, then each tensor.

    `layout` has the names, shapes and dtypes of `tensors`, in the same order. It may be on the meta device.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in layout.items():
        data_offsets = (offset, offset + tensor.nbytes)
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": data_offsets}
        offset += tensor.nbytes
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % HEADER_ALIGNMENT)
    yield memoryview(struct.pack("<Q", len(header_bytes)) + header_bytes)
    for tensor in tensors:
        if tensor.numel():
            yield tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data
