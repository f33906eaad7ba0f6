"""Quantizes a graph's weight matrices to int8."""

import torch
from torch import Tensor

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.kernels.decoding.graph import Activation, Node, Op

CALIBRATION_TOKEN_COUNT = 32
CHUNK_ROW_COUNT = 256  # avoids a float32 copy of a whole matrix
MAX_SCALE_EXPONENT = 4  # a channel is scaled by at most 2^4
ROW_MULTIPLE = 32  # rows are zero-padded to a multiple of the widest int16 vector


def quantize_linear(node: Node, typical_input: Tensor | None = None, channel_scales: Tensor | None = None) -> Node:
    """Give each output a scale, and an offset that cancels the rounding error for `typical_input`."""
    x, weight = node.inputs
    assert isinstance(weight, Tensor)
    output_count, width = weight.shape
    quantized = weight.new_zeros(output_count, width + -width % ROW_MULTIPLE, dtype=torch.int8)
    scales_and_offsets = weight.new_zeros(2, output_count)
    chunks = [tensor.split(CHUNK_ROW_COUNT) for tensor in (weight, quantized[:, :width], *scales_and_offsets)]
    for weight_chunk, quantized_chunk, scales, offsets in zip(*chunks, strict=True):
        if channel_scales is not None:
            weight_chunk = weight_chunk * channel_scales
        scales.copy_(weight_chunk.abs().amax(dim=1).clamp_min(1e-30) / 127)
        quantized_chunk.copy_((weight_chunk / scales[:, None]).round_())
        if typical_input is not None:
            offsets.copy_((weight_chunk - quantized_chunk * scales[:, None]) @ typical_input)
    return Node(Op.LINEAR_INT8, node.output, (x, quantized, scales_and_offsets))


def _quantize_head(model: TinyGPTForCausalLM, head: Node) -> list[Node]:
    """Rounding error is proportional to the input channel, and GPT-2's last hidden state has outlier channels.

    Their median goes into the offsets. Their weights are scaled up and the channels down, as in AWQ.
    """
    indices = torch.arange(min(CALIBRATION_TOKEN_COUNT, model.config.max_position_embeddings))
    ids = (300 + 37 * indices) % model.config.vocab_size  # the lowest ids after the single bytes are frequent tokens
    hidden_states = model.model(ids[None], use_cache=False, return_dict=True).last_hidden_state[0]
    medians = hidden_states.median(dim=0).values
    deviations = (hidden_states - medians).abs().quantile(0.75, dim=0)
    exponents = (deviations / deviations.median()).log2().nan_to_num() / 2
    channel_scales = 2 ** exponents.round().clamp(0, MAX_SCALE_EXPONENT)
    scale_input = Node(Op.MUL, Activation(len(medians)), (head.inputs[0], 1 / channel_scales))
    scaled_head = Node(head.op, head.output, (scale_input.output, head.inputs[1]))
    return [scale_input, quantize_linear(scaled_head, medians / channel_scales, channel_scales)]


@torch.no_grad()
def quantize_graph(model: TinyGPTForCausalLM, nodes: list[Node]) -> list[Node]:
    body = [quantize_linear(node) if node.op == Op.LINEAR else node for node in nodes[:-1]]
    return body + _quantize_head(model, nodes[-1])
