"""The options that commands share, declared once for the Python API and the CLI. This module must not import torch."""

import math
import numbers
import os
import reprlib
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

lazy from transformers import PreTrainedTokenizerFast

from tinygpt.errors import TinyGPTError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
# A `type` alias is evaluated lazily, so the CLI can read an annotation that has one without importing transformers.
type LoadedTokenizer = PreTrainedTokenizerFast


@dataclass(frozen=True)
class Option:
    """A parameter's `--help` text, its group in `--help`, and its valid range."""

    help: str
    group: str = "Options"
    minimum: float | None = None
    exclusive_minimum: float | None = None
    maximum: float | None = None
    positional: bool = False

    def validate_value(self, name: str, value_type: Any, value: Any) -> None:
        member_types = typing.get_args(value_type)
        if not member_types or typing.get_origin(value_type) is Literal:  # not a union
            member_types = (value_type,)
        if value is None and type(None) in member_types:
            return
        choices = [
            choice
            for member_type in member_types
            if typing.get_origin(member_type) is Literal
            for choice in typing.get_args(member_type)
        ]
        if choices and value not in choices:
            expected = f"one of {', '.join(choices)}"
        elif str in member_types and not _is_string_or_path(value, member_types):
            expected = "a string or a path"
        elif int in member_types and not isinstance(value, numbers.Integral):
            expected = "an integer"
        elif float in member_types and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            expected = "a finite number"
        elif self.minimum is not None and value < self.minimum:
            expected = f"at least {self.minimum}"
        elif self.exclusive_minimum is not None and value <= self.exclusive_minimum:
            expected = f"greater than {self.exclusive_minimum}"
        elif self.maximum is not None and value > self.maximum:
            expected = f"at most {self.maximum}"
        else:
            return
        raise TinyGPTError(f"{format_flag(name)} must be {expected}, not {reprlib.repr(value)}.")


def _is_string_or_path(value: Any, member_types: tuple) -> bool:
    accepts_sequence = any(typing.get_origin(member_type) is Sequence for member_type in member_types)
    items = value if accepts_sequence and isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str | os.PathLike) for item in items)


def format_flag(name: str) -> str:
    """Return the CLI flag of a parameter: --top-k for top_k, and --from for from_."""
    return "--" + name.rstrip("_").replace("_", "-")


def to_string_list(paths: Paths | None) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths or ()]


# These values leave the model's distribution unchanged.
NEUTRAL_SAMPLING_OPTIONS: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
MAX_SEED = 2**32 - 1
Device = Annotated[Literal["cpu", "cuda", "mps"] | None, Option("Device type. Default: the fastest available.")]

# The groups in `--help`.
DATA = "Data"
BUDGET = "Budget"
MODEL = "Model"
TRAINING = "Training"
OUTPUT = "Checkpoints and logging"
SAMPLING = "Sampling"


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options that determine how data is parsed."""

    column: Annotated[str | None, Option("Text column of a table: a name or a dotted path.", DATA)] = None
    prompt_column: Annotated[
        str | None, Option("Prompt column: a name, a dotted path, or a column number if there is no header.", DATA)
    ] = None
    answer_column: Annotated[str | None, Option("Answer column, specified like --prompt-column.", DATA)] = None
    answer_file: Annotated[
        PathLike | None, Option("Line-aligned text file: line N is the answer to line N of the data.", DATA)
    ] = None
    encoding: Annotated[str, Option("Encoding of files without a byte-order mark, such as cp1256.", DATA)] = "utf-8"
    separator: Annotated[
        str, Option("Delimiter line between the documents of a text file. 'none' disables it.", DATA)
    ] = "<|endoftext|>"
    documents: Annotated[
        Literal["file", "paragraph", "line"], Option("Unit of a text file that is treated as one document.", DATA)
    ] = "file"
    subset: Annotated[str | None, Option("Subset (config name) of a Hub dataset.", DATA)] = None
    split: Annotated[
        str | None,
        Option("Split of a Hub dataset, a directory or an archive, or split or sheet name of a workbook.", DATA),
    ] = "train"
    data_revision: Annotated[str | None, Option("Branch or commit of a Hub dataset.", DATA)] = None


@dataclass(frozen=True, kw_only=True)
class EvalOptions(ReadOptions):
    """The read options of `eval`. `split` has no default, which would select a workbook's training sheet."""

    split: Annotated[
        str | None,
        Option(
            "Split of a Hub dataset (default: train), a directory or an archive, or split or sheet name of a "
            "workbook (required if it has more than one split).",
            DATA,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ReadOptions):
    """The options that determine the weights, and so must be unchanged on resume. The planner chooses for None."""

    val: Annotated[
        Paths | Any | None, Option("Validation data. Default: a held-out part of the training data.", DATA)
    ] = None
    val_split: Annotated[
        str | None, Option("Split of the --val Hub dataset, directory, archive or workbook.", DATA)
    ] = None
    val_answer_file: Annotated[PathLike | None, Option("Line-aligned answer file for --val.", DATA)] = None
    keep_duplicates: Annotated[bool, Option("Disable deduplication of long repeated spans.", DATA)] = False

    minutes: Annotated[
        float | None, Option("Wall-clock budget for the whole command. Default: 5.", BUDGET, exclusive_minimum=0)
    ] = None
    steps: Annotated[
        int | None, Option("Number of optimizer steps, instead of --minutes. Reproducible.", BUDGET, minimum=1)
    ] = None
    seed: Annotated[
        int, Option("Random seed for weight initialization and batch sampling.", BUDGET, minimum=0, maximum=MAX_SEED)
    ] = 0

    from_: Annotated[PathLike | None, Option("Base model to fine-tune: a directory or a Hub model ID.", MODEL)] = None
    revision: Annotated[str | None, Option("Branch or commit of the --from Hub model.", MODEL)] = None
    lora: Annotated[
        bool | None,
        Option("Train LoRA adapters instead of all weights. Default: chosen from memory and data size.", MODEL),
    ] = None
    lora_rank: Annotated[int | None, Option("LoRA rank. Default: 16.", MODEL, minimum=1, maximum=1024)] = None
    tokenizer: Annotated[
        PathLike | LoadedTokenizer | None,
        Option("Existing tokenizer: a directory, a tokenizer.json or a Hub model ID.", MODEL),
    ] = None
    draft_for: Annotated[
        PathLike | None,
        Option("Distill this model into a small draft model, with its tokenizer, for speculative decoding.", MODEL),
    ] = None
    size: Annotated[
        Literal["1m", "4m", "28m", "124m"] | None, Option("Model size preset, by parameter count.", MODEL)
    ] = None
    layers: Annotated[int | None, Option("Number of transformer layers.", MODEL, minimum=1, maximum=256)] = None
    width: Annotated[int | None, Option("Hidden size (d_model).", MODEL, minimum=2, maximum=16384)] = None
    heads: Annotated[int | None, Option("Number of attention heads.", MODEL, minimum=1)] = None
    kv_heads: Annotated[
        int | None, Option("Number of key-value heads, for grouped-query attention.", MODEL, minimum=1)
    ] = None
    head_dim: Annotated[int | None, Option("Dimension of each attention head.", MODEL, minimum=1, maximum=1024)] = None
    feed_forward: Annotated[int | None, Option("Intermediate size of the MLP.", MODEL, minimum=1, maximum=2**17)] = None
    vocab_size: Annotated[int | None, Option("Maximum vocabulary size.", MODEL, minimum=260, maximum=2**20)] = None
    context: Annotated[int | None, Option("Context length in tokens.", MODEL, minimum=4, maximum=2**17)] = None
    positions: Annotated[
        Literal["rope", "learned", "sinusoidal"] | None, Option("Positional encoding. Default: rope.", MODEL)
    ] = None
    norm: Annotated[Literal["rmsnorm", "layernorm"] | None, Option("Normalization. Default: rmsnorm.", MODEL)] = None
    activation: Annotated[
        Literal["swiglu", "gelu", "gelu-tanh", "relu"] | None, Option("MLP activation. Default: swiglu.", MODEL)
    ] = None
    qk_norm: Annotated[bool | None, Option("Normalize queries and keys (QK-norm). Default: on.", MODEL)] = None
    bias: Annotated[bool | None, Option("Bias terms in the attention and MLP projections. Default: off.", MODEL)] = None
    tie_embeddings: Annotated[bool | None, Option("Tie the input and output embeddings. Default: on.", MODEL)] = None

    batch_size: Annotated[
        int | None,
        Option("Global batch size: sequences or conversations per step.", TRAINING, minimum=1, maximum=2**16),
    ] = None
    optimizer: Annotated[
        Literal["muon", "adamw"] | None,
        Option("Optimizer for the transformer layers' weight matrices. Other parameters use AdamW.", TRAINING),
    ] = None
    learning_rate: Annotated[
        float | None,
        Option("Peak learning rate of the transformer layers' weight matrices.", TRAINING, exclusive_minimum=0),
    ] = None
    weight_decay: Annotated[float | None, Option("Decoupled weight decay.", TRAINING, minimum=0)] = None
    dropout: Annotated[
        float | None,
        Option("Dropout probability for the embeddings and residual branches.", TRAINING, minimum=0, maximum=0.9),
    ] = None
    precision: Annotated[
        Literal["fp32", "bf16", "fp16", "int16"] | None, Option("Data type of matrix multiplications.", TRAINING)
    ] = None
    compile: Annotated[
        bool | None, Option("Apply torch.compile to the layers. Default: on for long CUDA runs.", TRAINING)
    ] = None


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that may change when a run is resumed."""

    out: Annotated[PathLike | None, Option("Run directory. Default: runs/NAME, named after the data.", OUTPUT)] = None
    overwrite: Annotated[bool, Option("Replace the existing run in --out instead of resuming it.", OUTPUT)] = False
    dry_run: Annotated[bool, Option("Print the training plan and exit.", OUTPUT)] = False
    save_every: Annotated[
        int | None, Option("Checkpoint interval in steps. Default: time-based.", OUTPUT, minimum=1)
    ] = None
    push_to_hub: Annotated[
        str | None, Option("Hub repository to which each checkpoint uploads the best model.", OUTPUT)
    ] = None
    public: Annotated[bool, Option("Create the --push-to-hub repository as public.", OUTPUT)] = False
    report_to: Annotated[
        str | Sequence[str] | None, Option("Accelerate experiment tracker, such as tensorboard. Repeatable.", OUTPUT)
    ] = None
    device: Device = None
    threads: Annotated[int | None, Option("Number of CPU threads per process.", minimum=1, maximum=1024)] = None
    micro_batch_size: Annotated[
        int | None, Option("Sequences per forward pass. Gradients accumulate up to --batch-size.", TRAINING, minimum=1)
    ] = None
    gradient_checkpointing: Annotated[
        bool, Option("Recompute activations in the backward pass to save memory.", TRAINING)
    ] = False


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The decoding options. None selects the value in the model's generation config."""

    max_new_tokens: Annotated[
        int | None,
        Option("Maximum number of tokens to generate. Default: 200 for plain text, or a complete answer.", minimum=1),
    ] = None
    preset: Annotated[
        Literal["deterministic", "factual", "balanced", "creative"] | None,
        Option("Sampling preset. Explicit sampling options override it.", SAMPLING),
    ] = None
    greedy: Annotated[bool, Option("Use greedy decoding (argmax).", SAMPLING)] = False
    temperature: Annotated[
        float | None, Option("Softmax temperature. 0 selects greedy decoding.", SAMPLING, minimum=0)
    ] = None
    top_k: Annotated[
        int | None, Option("Sample from the K most probable tokens. 0 disables the filter.", SAMPLING, minimum=0)
    ] = None
    top_p: Annotated[
        float | None,
        Option("Cumulative probability threshold for nucleus sampling.", SAMPLING, exclusive_minimum=0, maximum=1),
    ] = None
    min_p: Annotated[
        float | None,
        Option("Drop tokens whose probability is below P times the maximum.", SAMPLING, minimum=0, maximum=1),
    ] = None
    repetition_penalty: Annotated[
        float | None, Option("Logit penalty for repeated tokens. 1 disables it.", SAMPLING, exclusive_minimum=0)
    ] = None
    beams: Annotated[
        int, Option("Beam width. Above 1, beam search replaces sampling.", SAMPLING, minimum=1, maximum=256)
    ] = 1
    stop: Annotated[str | Sequence[str] | None, Option("Stop sequence, excluded from the output. Repeatable.")] = None
    seed: Annotated[int | None, Option("Random seed for sampling.", SAMPLING, minimum=0, maximum=MAX_SEED)] = None

    def __post_init__(self) -> None:
        if "" in to_string_list(self.stop):
            raise TinyGPTError("--stop must not be empty.")
        sampling_flags = [format_flag(name) for name in NEUTRAL_SAMPLING_OPTIONS if getattr(self, name) is not None]
        requests_sampling = bool(sampling_flags) and self.temperature != 0
        is_deterministic = self.greedy or self.beams > 1
        if is_deterministic and requests_sampling:
            raise TinyGPTError(f"--greedy and --beams do not sample, so {sampling_flags[0]} does not apply.")
        if self.preset == "deterministic" and requests_sampling:
            raise TinyGPTError(f"--preset deterministic does not sample, so {sampling_flags[0]} does not apply.")
        if is_deterministic and self.preset not in (None, "deterministic"):
            raise TinyGPTError(f"--greedy and --beams do not sample, so --preset {self.preset} does not apply.")
