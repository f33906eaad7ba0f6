"""Choose a model's shape from the budget and the corpus. docs/planner.md explains how the constants were fitted."""

import math
from dataclasses import dataclass

import numpy as np
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from configuration_tinygpt import TinyGPTConfig
from tinygpt.data.corpus import CorpusStats
from tinygpt.errors import TinyGPTError
from tinygpt.options import TrainOptions

NAMED_SIZES = {  # layers, width, heads, key and value heads, feed-forward, vocabulary
    "1m": (2, 128, 2, 2, 352, 2048),
    "4m": (4, 256, 4, 4, 704, 4096),
    "28m": (8, 512, 8, 4, 1408, 8192),
    "124m": (12, 768, 12, 12, 2048, 50304),
}
MODEL_SHAPES = (  # layers and width, each with about 1.5 times the parameters of the previous
    *((1, 64), (2, 64), (2, 96), (2, 128), (3, 128), (4, 128), (3, 192), (4, 192), (4, 256), (6, 256), (6, 320)),
    *((8, 384), (8, 512), (10, 640), (12, 768), (16, 896), (18, 1024), (20, 1280), (24, 1536), (24, 2048)),
)
ACTIVATIONS = {"swiglu": "silu", "gelu": "gelu", "gelu-tanh": "gelu_pytorch_tanh", "relu": "relu"}
MAX_PARAMETER_COUNT = 10**10

PARAMETERS_AT_A_MILLION_TOKENS = 0.5e6
PARAMETER_TOKEN_EXPONENT = 0.67  # an exponent, which arrives at Chinchilla's 20 tokens a parameter near the 124m size
USEFUL_REPEATS = (
    15  # Muennighoff et al. 2023: repeated text is effective_epochs less, and at most this many fresh copies
)
THREAD_BATCH_TOKENS = 2**8  # a step's tokens that saturate one CPU thread
GPU_BATCH_TOKENS = 2**13  # more than this many per GPU gains little speed
STEP_TO_OVERHEAD_RATIO = 3  # a saturating step takes this many times the step's fixed cost
STEP_TOKENS = {"cpu": 2**11, "mps": 2**13, "cuda": 2**15}  # for --steps, whose plan must not depend on a timing
VOCABULARY_PER_WIDTH = {False: 24, True: 64}  # with the full softmax, and with the sampled one
VOCABULARY_MULTIPLE = 512
SAMPLED_LOGITS = 1400  # a sampled softmax costs as much as these logits plus SAMPLED_COST_FRACTION of the vocabulary
SAMPLED_COST_FRACTION = 0.2
CHARACTERS_PER_TOKEN = 3.2  # estimates for use before there is a tokenizer
BYTES_PER_TOKEN = 5.5
MIN_TOKENS_PER_ENTRY = 250  # a vocabulary larger than the corpus allows by this is mostly rare words
DEFAULT_CONTEXT = 256
MAX_CHAT_CONTEXT = 2048


@dataclass(frozen=True)
class StepTiming:
    """The measured speed of a model of this size."""

    parameter_count: int
    flops_fraction: float  # of `Budget.flops`
    fixed_seconds: float  # of a step, however small its batch


@dataclass(frozen=True)
class Budget:
    """A number of steps, or a time limit with the seconds left for training and the FLOP/s that it will reach."""

    device: str
    precision: str
    steps: int | None = None
    seconds: float | None = None
    training_seconds: float = 0.0
    flops: float = 0.0
    batch_tokens: int | None = None  # if --batch-size was given
    worker_count: int = 1  # the GPUs, or the CPU threads, of all processes
    allows_sampled_softmax: bool = True  # false if the recipe's loss needs every logit
    skipped_parameters: int = 0  # that a step does not multiply by, under a sampled softmax
    step_timings: tuple[StepTiming, ...] = ()  # on an accelerator, by increasing size

    @property
    def step_tokens(self) -> int | None:
        """The batch's tokens under --steps."""
        if not self.steps:
            return None
        return self.batch_tokens or STEP_TOKENS.get(self.device, STEP_TOKENS["cuda"])

    def _interpolate_timings(self, parameter_count: int, values: list[float]) -> float:
        sizes = [timing.parameter_count for timing in self.step_timings]
        return float(np.exp(np.interp(np.log(parameter_count), np.log(sizes), np.log(values))))

    def _estimate_tokens_per_second(self, parameter_count: int) -> float:
        flops = self.flops
        if self.step_timings:
            flops *= self._interpolate_timings(parameter_count, [timing.flops_fraction for timing in self.step_timings])
        return flops / (6 * (parameter_count - self.skipped_parameters))

    def estimate_run_tokens(self, parameter_count: int) -> float:
        if self.steps and self.step_tokens:
            return self.steps * self.step_tokens
        return self.training_seconds * self._estimate_tokens_per_second(parameter_count)

    def estimate_saturating_batch_tokens(self, parameter_count: int) -> float:
        """Return the smallest batch that keeps the devices busy, up to the size past which data would be wasted."""
        if self.steps:
            return 0
        if self.device == "cpu":
            return THREAD_BATCH_TOKENS * self.worker_count
        max_tokens = GPU_BATCH_TOKENS * self.worker_count
        if not self.step_timings:
            return max_tokens
        fixed_seconds = self._interpolate_timings(
            parameter_count, [timing.fixed_seconds for timing in self.step_timings]
        )
        return min(
            STEP_TO_OVERHEAD_RATIO * fixed_seconds * self._estimate_tokens_per_second(parameter_count), max_tokens
        )


def round_to_power_of_two(value: float) -> int:
    return 2 ** max(0, round(math.log2(value)))


def count_parameters(config: TinyGPTConfig) -> int:
    """Count the matrices' parameters, which are nearly all of them."""
    assert config.head_dim and config.num_key_value_heads
    attention = 2 * config.head_dim * (config.num_attention_heads + config.num_key_value_heads)
    mlp = (3 if config.hidden_act == "silu" else 2) * config.intermediate_size
    embeddings = config.vocab_size * (1 if config.tie_word_embeddings else 2)
    return config.hidden_size * (config.num_hidden_layers * (attention + mlp) + embeddings)


def can_sample_softmax(options: TrainOptions, budget: Budget, stats: CorpusStats) -> bool:
    """A GPU prefers fixed shapes, as does torch.compile, and conversations have few targets."""
    return budget.allows_sampled_softmax and budget.device == "cpu" and not (stats.is_chat or options.compile)


def count_skipped_parameters(config: TinyGPTConfig) -> int:
    """Return the work that a sampled softmax saves, in parameters. With a small vocabulary its noise costs more."""
    skipped = config.vocab_size * (1 - SAMPLED_COST_FRACTION) - SAMPLED_LOGITS
    return int(skipped * config.hidden_size) if skipped > SAMPLED_LOGITS / 2 else 0


def choose_shape(options: TrainOptions, budget: Budget, stats: CorpusStats, vocab_size: int | None) -> TinyGPTConfig:
    """Return the shape in MODEL_SHAPES closest to the optimal size for the tokens that it could train on."""
    vocab_size = vocab_size or options.vocab_size
    if options.size:
        *shape, named_vocab_size = NAMED_SIZES[options.size]
        return create_config(options, vocab_size or named_vocab_size, *shape)

    distinct_characters = stats.distinct_character_count
    unique_tokens = max(
        distinct_characters / CHARACTERS_PER_TOKEN, stats.estimate_byte_count(distinct_characters) / BYTES_PER_TOKEN
    )

    is_sampled = can_sample_softmax(options, budget, stats)

    def choose_vocab_size(width: int) -> int:
        target_size = min(VOCABULARY_PER_WIDTH[is_sampled] * width, unique_tokens / MIN_TOKENS_PER_ENTRY)
        return vocab_size or VOCABULARY_MULTIPLE * max(1, round(target_size / VOCABULARY_MULTIPLE))

    def compute_size_error(shape: tuple[int, int]) -> float:
        config = create_config(TrainOptions(), choose_vocab_size(shape[1]), *shape)
        parameters = count_parameters(config) - (count_skipped_parameters(config) if is_sampled else 0)
        epochs = budget.estimate_run_tokens(parameters) / unique_tokens
        effective_epochs = min(epochs, 1) + USEFUL_REPEATS * (1 - math.exp(-max(epochs - 1, 0) / USEFUL_REPEATS))
        optimal_parameters = (
            PARAMETERS_AT_A_MILLION_TOKENS * (effective_epochs * unique_tokens / 1e6) ** PARAMETER_TOKEN_EXPONENT
        )
        return abs(math.log(parameters / optimal_parameters))

    layers, width = min(MODEL_SHAPES, key=compute_size_error)
    if (heads := options.heads or options.kv_heads) and not options.head_dim:
        width = -(-width // (2 * heads)) * 2 * heads
    return create_config(options, choose_vocab_size(options.width or width), layers, width)


def create_config(
    options: TrainOptions,
    vocab_size: int,
    layers: int,
    width: int,
    heads: int | None = None,
    kv_heads: int | None = None,
    feed_forward: int | None = None,
) -> TinyGPTConfig:
    if options.width:
        width, heads, kv_heads, feed_forward = options.width, None, None, None
    if options.heads or not heads:
        heads, kv_heads = options.heads or _choose_head_count(width, options.kv_heads or 1, options.head_dim), None
    is_gated = options.activation in (None, "swiglu")
    default_feed_forward = 4 * width
    if is_gated:
        default_feed_forward = feed_forward or max(32, width * 11 // 128 * 32)  # 2.75 * width, in multiples of 32
    try:
        config = TinyGPTConfig(
            vocab_size=vocab_size,
            num_hidden_layers=options.layers or layers,
            hidden_size=width,
            num_attention_heads=heads,
            num_key_value_heads=options.kv_heads or kv_heads,
            head_dim=options.head_dim,
            intermediate_size=options.feed_forward or default_feed_forward,
            position_embedding_type=options.positions or "rope",
            norm_type=options.norm or "rmsnorm",
            hidden_act=ACTIVATIONS[options.activation or "swiglu"],
            use_qk_norm=options.qk_norm is not False,
            attention_bias=bool(options.bias),
            mlp_bias=bool(options.bias),
            tie_word_embeddings=options.tie_embeddings is not False,
        )
    except (ValueError, StrictDataclassError) as error:
        raise TinyGPTError(f"That shape is impossible: {error.__cause__ or error}") from error
    if count_parameters(config) > MAX_PARAMETER_COUNT:
        raise TinyGPTError(
            f"That shape has {count_parameters(config):,} parameters. The limit is {MAX_PARAMETER_COUNT:,}."
        )
    return config


def _choose_head_count(width: int, kv_heads: int, head_dim: int | None) -> int:
    """Return a head count of at least 2 that divides the width into heads of about 64 channels."""
    head_counts = [heads for heads in range(kv_heads, width + 1, kv_heads) if head_dim or width % (2 * heads) == 0]
    # The fused attention on AVX-512 takes only multiples of 32 channels.
    head_counts = [
        heads for heads in head_counts if not head_dim and heads > 1 and width % (32 * heads) == 0
    ] or head_counts
    return min(head_counts or [kv_heads], key=lambda heads: abs(heads - max(2, width / (head_dim or 64))))


def choose_context(
    options: TrainOptions,
    budget: Budget,
    config: PreTrainedConfig,
    longest_row: int | None,
    max_context: float,
    is_repeated: bool = False,
) -> int:
    """`max_context` is the longest context that the model supports."""
    if options.context and options.context > max_context:
        raise TinyGPTError(f"--context is {options.context}, but the model has only {max_context} positions.")
    if options.context:
        return options.context
    if longest_row:
        return int(min(max(DEFAULT_CONTEXT, 2 ** math.ceil(math.log2(longest_row))), MAX_CHAT_CONTEXT, max_context))
    # Attention then costs about a tenth of the rest. A CPU has few tokens a step to spend on long windows.
    device_max_context = 512 if budget.device == "cpu" else 2048
    min_context = DEFAULT_CONTEXT * (2 if is_repeated else 1)  # with little text, time is plentiful
    return int(min(max(min_context, round_to_power_of_two(config.hidden_size)), device_max_context, max_context))
