"""Enable the compiled decode step or CUDA graphs for a model, and decide when that is worth its start-up time."""

import threading

import torch
from transformers import PreTrainedModel

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.generation.backends.compiled import CompiledModel
from tinygpt.generation.backends.eager import estimate_step_microseconds
from tinygpt.generation.backends.fast_forward import is_cpu_float32, list_modules
from tinygpt.generation.decode import log_once

COMPILATION_SECONDS = 0.4  # of the kernels, in value process
SAVED_TIME_FRACTION = 0.6  # of eager decoding's time: more for a small model, less for a large one
MIN_CUDA_GRAPH_TOKENS = 16  # a capture takes as long as a few eager steps
SETTING_TYPES = {float, int, bool, str}
SUPPORTED_MODULE_PREFIXES = ("modeling_tinygpt.", "torch.nn.modules.", "transformers.activations.")


class CompilationCache:
    """Holds a model's compiled form, and recompiles it when the model has changed."""

    def __init__(self, weights: str) -> None:
        self.weights = weights
        self.lock = threading.Lock()
        self.signature: list | None = None
        self.compiled: CompiledModel | None = None

    def __reduce__(self) -> tuple:
        return CompilationCache, (self.weights,)  # a copy of the model has its weights at other addresses

    def compile_model(self, model: TinyGPTForCausalLM) -> CompiledModel | None:
        """Return the compiled form of `model`, or log the reason and return None if it has none."""
        signature = _compute_signature(model)
        if signature is None or torch.is_autocast_enabled("cpu"):
            log_once("The kernels support only TinyGPT's own layers in float32 on a CPU, so decoding is slower.")
            return None
        with self.lock:
            if signature != self.signature or (self.compiled and self.compiled.is_stale()):
                self.signature = self.compiled = None
                try:
                    self.compiled = CompiledModel(model, self.weights)
                except Exception as error:  # an unsupported model, a failed self-check, or no llvmlite
                    log_once(f"Cannot compile here, so decoding is slower: {summarize_error(error)}")
                self.signature = signature
            return self.compiled


def _compute_signature(model: TinyGPTForCausalLM) -> list | None:
    """Return what a trace depends on: code, settings and weight addresses. Return None for an unsupported model."""
    signature: list = [model.config.num_hidden_layers, model.config.num_key_value_heads, model.config.head_dim]
    for module in list_modules(model):
        module_type = type(module)
        if not f"{module_type.__module__}.".startswith(SUPPORTED_MODULE_PREFIXES):
            return None  # an adapter, for example, has settings that this function cannot detect
        signature += (module_type.forward, [value for value in vars(module).values() if type(value) in SETTING_TYPES])
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                if not is_cpu_float32(tensor):
                    return None
                signature += (tensor.data_ptr(), tensor.shape)
    return signature


def optimize_model(model: TinyGPTForCausalLM, weights: str) -> TinyGPTForCausalLM:
    """Make `select_backend` choose the compiled step or CUDA graphs for `model`, which is modified in place."""
    if weights == "int8" and model.device.type != "cpu":
        raise TinyGPTError(f"int8 weights require a CPU, but this model is on {model.device.type}.")
    model.eval().compilation_cache = CompilationCache(weights)
    if model.device.type == "cpu":
        model.compilation_cache.compile_model(model.float())
    return model


def is_optimization_worthwhile(model: PreTrainedModel, token_count: int) -> bool:
    """Return whether generating `token_count` tokens saves more time than compilation or graph capture takes."""
    if not isinstance(model, TinyGPTForCausalLM):
        return False
    if model.device.type == "cuda":
        return token_count >= MIN_CUDA_GRAPH_TOKENS
    saved_seconds = SAVED_TIME_FRACTION * token_count * estimate_step_microseconds(model.config) / 1e6
    return model.device.type == "cpu" and saved_seconds > COMPILATION_SECONDS
