"""A GPT: a pre-norm causal decoder with tied embeddings. This file is copied into every checkpoint.

Definitions are in data-flow order: positions, attention, MLP, block, model, loss.
Shapes use B for the batch, T for the new tokens, S for all tokens so far, H for the heads and D for a head's width.

To change the network or the loss, edit a renamed copy: copy this file and the configuration, and replace "tinygpt"
with a name of your own, in both file names and throughout both files. TinyGPT's docs/python.md has a script for it.
"""

from dataclasses import fields
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Cache, DynamicCache, PreTrainedModel
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.generation import GenerationMixin
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import can_return_tuple

try:  # inside a checkpoint
    from .configuration_tinygpt import TinyGPTConfig
except ImportError:  # imported as an ordinary module
    from configuration_tinygpt import TinyGPTConfig

# transformers renamed this output field between the versions that we support.
CACHE_NAME = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"
IGNORE_INDEX = -100  # a label that the loss ignores
Rotation = tuple[Tensor, Tensor]  # RoPE's cosines and signed sines, (B, T, 1, D) each


class RotaryEmbedding(nn.Module):
    """Cosines and sines of the position, from high to low frequency. RoPE and sinusoids both use them."""

    def __init__(self, config: TinyGPTConfig) -> None:
        super().__init__()
        self.config = config
        inv_freq, self.attention_scaling = self.compute_inv_freq()
        self.inv_freq = nn.Buffer(inv_freq, persistent=False)

    def compute_inv_freq(self) -> tuple[Tensor, float]:
        config = self.config
        width, base = config.hidden_size, 10_000.0
        if config.position_embedding_type == "rope":
            if config.rope_parameters["rope_type"] != "default":
                return ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
            width, base = config.head_dim, config.rope_parameters["rope_theta"]
        return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0

    def forward(self, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        angles = position_ids[..., None] * self.inv_freq.float()
        return angles.cos() * self.attention_scaling, angles.sin() * self.attention_scaling


def apply_rope(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply RoPE: rotate each pair of channels (i, i + D/2) by an angle proportional to the position."""
    cos, signed_sin = rotation
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), signed_sin)


def make_norm(config: TinyGPTConfig, width: int) -> nn.Module:
    norm_class = nn.RMSNorm if config.norm_type == "rmsnorm" else nn.LayerNorm
    return norm_class(width, eps=config.rms_norm_eps)


def eager_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scaling: float, dropout: float, **_: Any
) -> tuple[Tensor, Tensor]:
    """Compute attention explicitly. The other backends return the same output without storing attention weights."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * scaling  # (B, H, T, S)
    if mask is None and q.shape[2] > 1:  # the causal mask: a token attends to itself and to earlier tokens
        mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    weights = F.dropout(scores.softmax(dim=-1, dtype=torch.float32).to(v.dtype), dropout)
    return (weights @ v).transpose(1, 2), weights


class TinyGPTAttention(nn.Module):
    """Causal self-attention: softmax(q @ k.T / sqrt(D)) @ v, over the current and earlier tokens."""

    is_causal = True

    def __init__(self, config: TinyGPTConfig, layer_idx: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.head_dim = config.head_dim
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.scaling = self.head_dim**-0.5
        width, bias = config.hidden_size, config.attention_bias
        self.q_proj = nn.Linear(width, config.num_attention_heads * self.head_dim, bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * self.head_dim, width, bias)
        self.o_proj.zero_init = True  # type: ignore[assignment]
        self.q_norm = make_norm(config, self.head_dim) if config.use_qk_norm else nn.Identity()
        self.k_norm = make_norm(config, self.head_dim) if config.use_qk_norm else nn.Identity()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        rotation: Rotation | None,
        cache: Cache | None,
        output_attentions: bool,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        heads_shape = (*x.shape[:2], -1, self.head_dim)  # (B, T, H, D)
        q = self.q_norm(self.q_proj(x).view(heads_shape).to(x.dtype))  # autocast may have changed the dtype
        k = self.k_norm(self.k_proj(x).view(heads_shape).to(x.dtype))
        v = self.v_proj(x).view(heads_shape)
        if rotation is not None:
            q, k = apply_rope(q, rotation), apply_rope(k, rotation)
        q, k, v = (states.to(v.dtype).transpose(1, 2) for states in (q, k, v))  # (B, H, T, D)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)  # (B, H, S, D)

        backend = "eager" if output_attentions else self.config._attn_implementation
        attention_function = ALL_ATTENTION_FUNCTIONS.get_interface(backend, eager_attention)
        dropout = self.config.attention_dropout if self.training else 0.0
        attn_output, weights = attention_function(self, q, k, v, mask, scaling=self.scaling, dropout=dropout, **kwargs)
        return self.o_proj(attn_output.reshape(*x.shape[:2], -1)), weights


class TinyGPTMLP(nn.Module):
    """The feed-forward network, applied to each token independently. With a gate it is SwiGLU."""

    def __init__(self, config: TinyGPTConfig) -> None:
        super().__init__()
        width, inner_width, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_proj = nn.Linear(width, inner_width, bias) if config.hidden_act == "silu" else None
        self.up_proj = nn.Linear(width, inner_width, bias)
        self.down_proj = nn.Linear(inner_width, width, bias)
        self.down_proj.zero_init = True  # type: ignore[assignment]
        self.act_fn = ACT2FN[config.hidden_act]  # to try another, edit a renamed copy: see the top of this file

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.act_fn(self.up_proj(x)))
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class TinyGPTBlock(GradientCheckpointingLayer):
    def __init__(self, config: TinyGPTConfig, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = make_norm(config, config.hidden_size)
        self.self_attn = TinyGPTAttention(config, layer_idx)
        self.attn_dropout = nn.Dropout(config.hidden_dropout)
        self.post_attention_layernorm = make_norm(config, config.hidden_size)
        self.mlp = TinyGPTMLP(config)
        self.mlp_dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, x: Tensor, **attention_arguments: Any) -> tuple[Tensor, Tensor | None]:
        attn_output, weights = self.self_attn(self.input_layernorm(x), **attention_arguments)
        x = x + self.attn_dropout(attn_output)
        x = x + self.mlp_dropout(self.mlp(self.post_attention_layernorm(x)))
        return x, weights


class TinyGPTPreTrainedModel(PreTrainedModel):
    config: TinyGPTConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["TinyGPTBlock"]
    _skip_keys_device_placement = [CACHE_NAME]
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True

    def _init_weights(self, module: nn.Module) -> None:
        """Initialise one module. transformers calls it for each module, and `init` skips weights that were loaded."""
        if isinstance(module, nn.Linear | nn.Embedding):
            init.normal_(module.weight, std=self.config.initializer_range)
            if getattr(module, "zero_init", False):  # so each block starts as the identity
                init.zeros_(module.weight)
            if getattr(module, "bias", None) is not None:
                init.zeros_(module.bias)
        elif isinstance(module, RotaryEmbedding):  # its buffer is not saved, so loading leaves it uninitialised
            init.copy_(module.inv_freq, module.compute_inv_freq()[0])
        else:
            super()._init_weights(module)  # norms: gains of one, biases of zero

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **kwargs: Any) -> Any:
        """As in transformers, but a new repo is private unless `private=False`."""
        if IS_INSTALLED:  # the package uploads the tokenizer and the model card too
            return import_module("tinygpt.exporters.hub").push_model(self, repo_id, private=private, **kwargs)
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)


class TinyGPTModel(TinyGPTPreTrainedModel):
    """The decoder: maps token ids to one hidden state per token."""

    def __init__(self, config: TinyGPTConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        if config.position_embedding_type == "learned":
            self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        else:
            self.rotary_emb = RotaryEmbedding(config)
        self.embed_dropout = nn.Dropout(config.hidden_dropout)
        self.layers = nn.ModuleList(TinyGPTBlock(config, index) for index in range(config.num_hidden_layers))
        self.norm = make_norm(config, config.hidden_size)
        self.gradient_checkpointing = False
        self.post_init()

    def add_positions(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Rotation | None]:
        """Add learned or sinusoidal positions to `x`. For RoPE, return the rotation that each attention applies."""
        if self.config.position_embedding_type == "learned":
            return x + self.embed_positions(position_ids), None
        cos, sin = (table.to(x.dtype) for table in self.rotary_emb(position_ids))
        if self.config.position_embedding_type == "sinusoidal":
            # Embeddings start small, so they are scaled up to match sinusoids of amplitude 1.
            return x * x.shape[-1] ** 0.5 + torch.stack((sin, cos), dim=-1).flatten(-2), None
        return x, (torch.cat((cos, cos), dim=-1)[:, :, None], torch.cat((-sin, sin), dim=-1)[:, :, None])

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        config = self.config
        use_cache = config.use_cache if use_cache is None else use_cache
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        cache = past_key_values if cache is None else cache
        if self.gradient_checkpointing and self.training:  # a recomputed block would write to the cache twice
            cache, use_cache = None, False
        if use_cache and cache is None:
            cache = DynamicCache(config=config)

        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds  # (B, T, width)
        # `position_ids` that restart at 0 delimit packed documents; the mask blocks attention between them.
        mask = create_causal_mask(config, x, attention_mask, cache, position_ids)
        if position_ids is None:
            position_ids = torch.arange(x.shape[1], device=x.device)[None]
            position_ids = position_ids if cache is None else position_ids + cache.get_seq_length()
        x, rotation = self.add_positions(x, position_ids)
        x = self.embed_dropout(x)

        hidden_states, attentions = [], []
        for block in self.layers:
            if output_hidden_states:
                hidden_states.append(x)
            x, weights = block(
                x, mask=mask, rotation=rotation, cache=cache, output_attentions=output_attentions, **kwargs
            )
            if output_attentions:
                attentions.append(weights)
        x = self.norm(x)

        return BaseModelOutputWithPast(
            last_hidden_state=x,
            hidden_states=(*hidden_states, x) if output_hidden_states else None,
            attentions=tuple(attentions) if output_attentions else None,
            **{CACHE_NAME: cache if use_cache else None},
        )


def next_token_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Return the mean next-token cross-entropy. `num_items_in_batch` counts the targets of all accumulated batches.

    TinyGPT's trainer computes this same loss with a faster kernel. If you edit the function, it calls yours.
    """
    if shift_labels is None:  # the logits at position t predict the token at t + 1
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=IGNORE_INDEX)
    logits, targets = logits.reshape(-1, vocab_size).float(), shift_labels.flatten().to(logits.device)
    if num_items_in_batch is None:
        return F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX)
    total = F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")
    return total / torch.as_tensor(num_items_in_batch, device=total.device)


class TinyGPTForCausalLM(TinyGPTPreTrainedModel, GenerationMixin):
    """The language model: maps token ids to next-token logits and, with `labels`, to the loss."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: TinyGPTConfig) -> None:
        super().__init__(config)
        self.model = TinyGPTModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.loss_type = "ForCausalLM"
        self.loss_function = next_token_loss
        # `auto_map` locates a checkpoint's classes. The names are computed, so they are correct in a renamed copy too.
        classes = {"AutoConfig": type(config), "AutoModel": type(self.model), "AutoModelForCausalLM": type(self)}
        config.auto_map = {auto: f"{cls.__module__.split('.')[-1]}.{cls.__name__}" for auto, cls in classes.items()}
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`labels` are the unshifted ids, with -100 at positions to ignore. The loss shifts them by one."""
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            **kwargs,
        )
        kept_positions = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(outputs.last_hidden_state[:, kept_positions])  # (B, T, vocabulary)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            **{CACHE_NAME: getattr(outputs, CACHE_NAME)},
        )

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. With the package installed, tokens are sampled in tinygpt/generation/sampling.py."""
        defaults = vars(self.generation_config)
        if generation_config is not None and not kwargs.get("custom_generate"):
            # Convert to kwargs, because transformers warns when it gets both a config and the keyword below.
            overrides = {name: getattr(generation_config, name, None) for name in defaults if not name.startswith("_")}
            kwargs = {name: value for name, value in overrides.items() if value not in (None, defaults[name])} | kwargs
            generation_config = None
        if kwargs.get("max_new_tokens", defaults["max_new_tokens"]) is not None:
            kwargs.setdefault("max_length", None)  # the saved max_length is only a default: avoid a conflict warning
        if IS_INSTALLED and not args:
            kwargs = import_module("tinygpt.generation.decode").use_fast_loop(self, inputs, kwargs)
        return super().generate(inputs, generation_config, *args, **kwargs)


# With these, save_pretrained copies the code next to the weights.
TinyGPTConfig.register_for_auto_class()
TinyGPTModel.register_for_auto_class("AutoModel")
TinyGPTForCausalLM.register_for_auto_class("AutoModelForCausalLM")

# Only the installed file, next to the tinygpt package, imports that package. Every copy is standalone.
IS_INSTALLED = False
# A checkpoint or a renamed copy has another module name, and must not register: that would override the code of every
# checkpoint of its type. The name is split so that a search and replace skips it.
if __name__ == "modeling_tiny" + "gpt":
    package = find_spec("tinygpt")
    IS_INSTALLED = bool(package and package.origin and Path(package.origin).parents[1].samefile(Path(__file__).parent))
    AutoConfig.register(TinyGPTConfig.model_type, TinyGPTConfig, exist_ok=True)  # no trust_remote_code is needed now
    AutoModel.register(TinyGPTConfig, TinyGPTModel, exist_ok=True)
    AutoModelForCausalLM.register(TinyGPTConfig, TinyGPTForCausalLM, exist_ok=True)
