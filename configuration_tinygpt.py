"""TinyGPT's dimensions and architecture options. This file is copied into every checkpoint."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

CHOICES = {
    "position_embedding_type": ("rope", "learned", "sinusoidal"),
    "norm_type": ("rmsnorm", "layernorm"),
    "hidden_act": ("silu", "gelu", "gelu_pytorch_tanh", "relu"),
}
SIZE_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
# The other types vary their frequencies with the sequence length, so cached and uncached passes would differ.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
INITIAL_ROW_NORM = 0.7  # the L2 norm of each row of a new weight matrix, independent of the width


@strict
class TinyGPTConfig(PreTrainedConfig):
    """The defaults are the Qwen3 layout, under Qwen3's names. Other values give Llama and GPT-2."""

    model_type = "tinygpt"  # an edited copy needs its own, or the installed TinyGPT would be loaded instead
    keys_to_ignore_at_inference = ["cache", "past_key_values"]

    vocab_size: int = 4096
    hidden_size: int = 256
    intermediate_size: int = 704
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    num_key_value_heads: int | None = None  # below num_attention_heads: grouped-query attention
    head_dim: int | None = None  # None is hidden_size / num_attention_heads
    max_position_embeddings: int = 256

    position_embedding_type: str = "rope"
    rope_parameters: dict | None = None
    norm_type: str = "rmsnorm"
    rms_norm_eps: float = 1e-6  # used by LayerNorm too
    hidden_act: str = "silu"  # "silu" is gated, that is SwiGLU; the others are not
    use_qk_norm: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = True
    attention_dropout: float | int = 0.0
    hidden_dropout: float | int = 0.0

    initializer_range: float | None = None  # the weights' standard deviation; None is 0.7 / sqrt(hidden_size)
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    trained_with: str | None = None  # the optimizer; fine-tuning works best with the same one

    def __post_init__(self, **kwargs: Any) -> None:
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.head_dim is None and self.num_attention_heads > 0:
            if self.hidden_size % self.num_attention_heads:
                raise ValueError(
                    f"hidden_size ({self.hidden_size}) must be a multiple of num_attention_heads "
                    f"({self.num_attention_heads}), unless head_dim is given."
                )
            self.head_dim = self.hidden_size // self.num_attention_heads
        super().__post_init__(**kwargs)
        self._check_fields()
        if self.initializer_range is None:
            self.initializer_range = round(INITIAL_ROW_NORM / self.hidden_size**0.5, 4)

    def _check_fields(self) -> None:
        for name in SIZE_FIELDS:
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        for name in ("attention_dropout", "hidden_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        if not self.rms_norm_eps > 0:
            raise ValueError(f"rms_norm_eps must be above 0, not {self.rms_norm_eps}.")

        assert self.num_key_value_heads and self.head_dim and self.rope_parameters
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})."
            )
        if self.position_embedding_type == "rope" and self.head_dim % 2:
            raise ValueError(f"RoPE rotates pairs of channels, so head_dim must be even, not {self.head_dim}.")
        if self.position_embedding_type == "sinusoidal" and self.hidden_size % 2:
            raise ValueError(f"Sinusoids come in pairs, so hidden_size must be even, not {self.hidden_size}.")
        if (rope_type := self.rope_parameters["rope_type"]) not in ROPE_TYPES:
            raise ValueError(f"rope_type must be one of {', '.join(ROPE_TYPES)}, not {rope_type!r}.")
        if self.rope_parameters.get("partial_rotary_factor", 1.0) != 1.0:
            raise ValueError("partial_rotary_factor must be 1: RoPE rotates the whole head.")
