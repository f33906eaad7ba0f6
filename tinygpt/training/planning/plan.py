"""The hyperparameters of a run, and the values that they take at each step."""

from dataclasses import dataclass

from torch import Tensor

from tinygpt.storage.model_files import ModelKind

MOMENTUM_RANGE = (0.85, 0.95)  # Muon's momentum warms up linearly over MOMENTUM_WARMUP_STEPS
MOMENTUM_WARMUP_STEPS = 200
SHORT_WINDOW_FRACTION = 0.7  # this first part of a run uses rows of context / window_divisor tokens, which are cheaper
FULL_WINDOW_INTERVAL = 6  # every sixth step uses the whole context, so that an early checkpoint supports it too
BPE_DROPOUT_DECAY_FRACTION = 0.5  # BPE-dropout decays to zero over this last part, to end on ordinary tokenization
EXACT_LOSS_START = 0.9  # from here on there is no sampled softmax or label smoothing, so probabilities are calibrated


@dataclass(frozen=True)
class StepSchedule:
    """The values that change from step to step. Under a CUDA graph, the first three are tensors."""

    lr_factor: float | Tensor
    momentum: float | Tensor
    target_count: int | Tensor  # over all micro-batches and processes; it normalises the loss
    label_smoothing: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Stored with the run, and read back on resuming. Renaming a field needs an entry in migrations.py."""

    recipe: str  # the name of its file in recipes/
    data_kind: ModelKind
    is_pretrained: bool
    seconds: float | None  # None for --steps
    steps: int  # with --minutes, an upper limit, past which the data would be repeated too often
    seed: int
    context: int
    batch_size: int
    batch_tokens: int
    precision: str
    compile: bool
    optimizer: str
    learning_rate: float
    embedding_lr: float
    weight_decay: float
    dropout: float
    warmup_steps: int
    gradient_clip: float | None
    evaluation_count: int
    validation_tokens: int
    max_read_bytes: int  # how much of the corpus is tokenized
    finalization_seconds: float = 1.0  # reserved for the last samples, the plot, the model card and the exit
    window_divisor: int = 1
    augments_rows: bool = False
    label_smoothing: float = 0.0
    bpe_dropout: float = 0.0
    negative_sample_count: int = 0  # of the sampled softmax; 0 for the full softmax
    shares_affixes: bool = False
    averages_weights: bool = False
    lora_rank: int = 0  # 0 trains all weights
    base_precision: str | None = None  # of the frozen weights under LoRA: fp32, bf16, fp16 or int8
    source_context: int | None = None  # the context of the --from model, if this run extends it
    packs_rows: bool = False  # conversations are concatenated, not padded

    def get_momentum(self, step: int) -> float:
        initial, final = MOMENTUM_RANGE
        return initial + (final - initial) * min(step / MOMENTUM_WARMUP_STEPS, 1)

    def get_window_length(self, step: int, progress: float) -> int:
        """Return the length of a step's rows of text."""
        is_short = progress < SHORT_WINDOW_FRACTION and (step + 1) % FULL_WINDOW_INTERVAL != 0
        return self.context // self.window_divisor if is_short else self.context

    def get_bpe_dropout(self, progress: float) -> float:
        return self.bpe_dropout * min(1.0, (1 - progress) / BPE_DROPOUT_DECAY_FRACTION)

    def get_negative_sample_count(self, progress: float) -> int:
        return self.negative_sample_count if progress < EXACT_LOSS_START else 0

    def get_label_smoothing(self, progress: float) -> float:
        return self.label_smoothing if progress < EXACT_LOSS_START else 0.0
