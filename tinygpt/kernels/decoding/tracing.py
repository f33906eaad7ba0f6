"""Runs the model's own forward pass on one token, and records each torch operation as a graph node.

An operation that the kernels would not reproduce exactly raises NotImplementedError.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.kernels.decoding.graph import POSITIONS, TOKEN_IDS, Activation, Node, Op

UNARY_OPS = {"silu": Op.SILU, "relu": Op.RELU, "cos": Op.COS, "sin": Op.SIN}
METADATA_FUNCTIONS = {"__get__", "__len__", "size", "dim", "numel", "is_contiguous"}  # `__get__` reads attributes


def _require_support(is_supported: bool, description: str) -> None:
    if not is_supported:
        raise NotImplementedError(f"there is no kernel for {description}")


class Tracer(TorchFunctionMode):
    """Identifies an activation by its address, so a view of it is the same activation.

    The torch function `NAME` is dispatched to the method `record_NAME`, which accepts only the arguments that the
    kernels implement.
    """

    def __init__(self, model: TinyGPTForCausalLM, ids: Tensor, positions: Tensor) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.activations = {ids.data_ptr(): TOKEN_IDS, positions.data_ptr(): POSITIONS}
        self.weight_addresses = {weight.data_ptr() for weight in (*model.parameters(), *model.buffers())}
        self.tensors = {tensor.data_ptr(): tensor for tensor in (ids, positions)}  # kept so that no address is reused

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = function.__name__
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not self._contains_activation([*args, *kwargs.values()]):
            return result
        if not isinstance(result, Tensor):
            _require_support(name in METADATA_FUNCTIONS, name)  # rejects control flow that depends on an activation
        elif (base := self.tensors.get(result.data_ptr())) is not None:
            is_reshape = result.numel() == base.numel() and result.dtype == base.dtype and result.is_contiguous()
            _require_support(is_reshape and not result._version, f"{name} in place, or as a slice or a transpose")
        else:
            self.output_width = result.numel()
            self.activations[result.data_ptr()] = self._dispatch_call(name, args, kwargs)
            self.tensors[result.data_ptr()] = result
        return result

    def _contains_activation(self, argument: object) -> bool:
        if isinstance(argument, tuple | list):
            return any(map(self._contains_activation, argument))
        return isinstance(argument, Tensor) and argument.data_ptr() in self.activations

    def _dispatch_call(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Activation:
        if name in UNARY_OPS and len(args) == 1 and kwargs in ({}, {"inplace": False}):
            return self._add_node(UNARY_OPS[name], self.get_activation(args[0]))
        _require_support(hasattr(self, f"record_{name}"), name)
        handler = getattr(self, f"record_{name}")
        try:
            inspect.signature(handler).bind(*args, **kwargs)
        except TypeError as error:
            raise NotImplementedError(f"there is no kernel for {name} with these arguments: {error}") from None
        return handler(*args, **kwargs)

    def get_activation(self, x: Tensor) -> Activation:
        _require_support(self._contains_activation(x), "a weight where an activation is expected")
        return self.activations[x.data_ptr()]

    def _get_weight(self, x: Tensor | None, ndim: int) -> Tensor:
        """Kernels read weights in place. A tensor computed from weights would become stale when they change."""
        if x is None or x.data_ptr() not in self.weight_addresses:
            raise NotImplementedError("there is no kernel for a constant that is not one of the weights")
        is_supported = x.dtype == torch.float32 and x.ndim == ndim and x.is_contiguous()
        _require_support(is_supported, f"a weight that is not contiguous float32 with {ndim} dimensions")
        return x.detach()

    def _get_operand(self, x: Tensor | float) -> Activation | Tensor:
        if not isinstance(x, Tensor):
            return torch.tensor([float(x)], dtype=torch.float32)
        return self.activations.get(x.data_ptr()) or self._get_weight(x.reshape(-1), 1)

    def _add_node(self, op: Op, *inputs: Activation | Tensor, scalar: float = 0.0) -> Activation:
        output = Activation(self.output_width)
        self.nodes.append(Node(op, output, inputs, scalar))
        return output

    def _add_binary_node(self, op: Op, x: Tensor | float, y: Tensor | float) -> Activation:
        """The kernel repeats the smaller operand along the larger, so it broadcasts only over leading dimensions."""
        smaller, larger = sorted((x, y), key=lambda operand: torch.as_tensor(operand).numel())
        smaller_shape = list(torch.as_tensor(smaller).shape)
        larger_shape = torch.as_tensor(larger).shape
        while smaller_shape[:1] == [1]:
            del smaller_shape[0]
        is_suffix = list(larger_shape[len(larger_shape) - len(smaller_shape) :]) == smaller_shape
        _require_support(larger_shape.numel() == self.output_width and is_suffix, "this broadcast")
        return self._add_node(op, self._get_operand(larger), self._get_operand(smaller))

    def _add_bias(self, x: Activation, bias: Tensor | None) -> Activation:
        return x if bias is None else self._add_node(Op.ADD, x, self._get_weight(bias, 1))

    def record_add(self, input: Tensor | float, other: Tensor | float) -> Activation:
        return self._add_binary_node(Op.ADD, input, other)

    def record_mul(self, input: Tensor | float, other: Tensor | float) -> Activation:
        return self._add_binary_node(Op.MUL, input, other)

    def record_neg(self, input: Tensor) -> Activation:
        return self._add_binary_node(Op.MUL, input, -1)

    def record_addcmul(self, input: Tensor, tensor1: Tensor, tensor2: Tensor) -> Activation:
        _require_support(input.numel() == self.output_width, "this broadcast")
        return self._add_node(Op.ADD, self.get_activation(input), self._add_binary_node(Op.MUL, tensor1, tensor2))

    def record_gelu(self, input: Tensor, approximate: str = "none") -> Activation:
        return self._add_node(Op.GELU_TANH if approximate == "tanh" else Op.GELU, self.get_activation(input))

    def record_embedding(
        self, input: Tensor, weight: Tensor, max_norm: float | None = None, **_gradient_options: object
    ) -> Activation:
        ids = self.get_activation(input)
        _require_support(max_norm is None and ids in (TOKEN_IDS, POSITIONS), "this embedding")
        return self._add_node(Op.EMBEDDING, ids, self._get_weight(weight, 2))

    def record_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Activation:
        _require_support(input.numel() == input.shape[-1], "a linear layer over each head")
        product = self._add_node(Op.LINEAR, self.get_activation(input), self._get_weight(weight, 2))
        return self._add_bias(product, bias)

    def record_rms_norm(
        self, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
    ) -> Activation:
        if eps is None:
            eps = torch.finfo(torch.float32).eps
        return self._add_node(Op.RMS_NORM, self.get_activation(input), self._get_weight(weight, 1), scalar=eps)

    def record_layer_norm(
        self, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Activation:
        normalized = self._add_node(Op.LAYER_NORM, self.get_activation(input), self._get_weight(weight, 1), scalar=eps)
        return self._add_bias(normalized, bias)

    def record_roll(self, input: Tensor, shifts: int, dims: int) -> Activation:
        _require_support(dims == -1, "a roll over a dimension other than the last")
        indices = torch.arange(self.output_width).view_as(input).roll(shifts, dims)
        x = self.get_activation(input)
        return self._add_node(Op.GATHER, x, x, indices.flatten())

    def record_cat(self, tensors: Sequence[Tensor], dim: int, join: Callable = torch.cat) -> Activation:
        _require_support(dim == -1 and len(tensors) == 2 and tensors[0].shape == tensors[1].shape, "this cat or stack")
        operand_indices = torch.arange(self.output_width).view(2, *tensors[0].shape).unbind()
        return self._add_node(Op.GATHER, *map(self.get_activation, tensors), join(operand_indices, dim).flatten())

    def record_stack(self, tensors: Sequence[Tensor], dim: int) -> Activation:
        return self.record_cat(tensors, dim, torch.stack)

    def record_scaled_dot_product_attention(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float | None = None, **options: object
    ) -> Activation:
        """The kernel is always causal, updates the KV cache itself, and infers the grouping of heads."""
        other_options = [option for name, option in options.items() if name not in ("is_causal", "enable_gqa")]
        has_other_option = any(isinstance(option, Tensor) or option for option in other_options)
        _require_support(not has_other_option, "attention with a mask or dropout")
        if scale is None:
            scale = 1 / math.sqrt(query.shape[-1])
        return self._add_node(Op.ATTENTION, *map(self.get_activation, (query, key, value)), scalar=scale)


def trace_model(model: TinyGPTForCausalLM) -> list[Node]:
    with torch.inference_mode(False), torch.no_grad():  # inference mode would not count in-place changes
        ids = torch.tensor([[0]])
        mask = torch.tensor([[1]])
        positions = torch.tensor([[0]])
        with Tracer(model, ids, positions) as tracer:
            logits = model(ids, mask, positions, use_cache=False, output_attentions=False, return_dict=True).logits
    nodes = tracer.nodes
    ends_with_linear = nodes[-1].op == Op.LINEAR and nodes[-1].output is tracer.get_activation(logits)
    _require_support(ends_with_linear, "an operation after the output layer")
    # The kernels do not check bounds, so the keys and values must fit the KV cache.
    config = model.config
    attention_nodes = [node for node in nodes if node.op == Op.ATTENTION]
    kv_widths = {getattr(operand, "width", 0) for node in attention_nodes for operand in node.inputs[1:]}
    _require_support(len(attention_nodes) <= config.num_hidden_layers, "more attention layers than num_hidden_layers")
    _require_support(kv_widths <= {config.num_key_value_heads * config.head_dim}, "heads that differ from the config's")
    return nodes
