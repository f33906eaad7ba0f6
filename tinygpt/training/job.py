"""A training request, validated against the data and against the contents of the run directory.

Nothing here imports torch, so a mistake is reported at once.
"""

import math
import os
import re
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

lazy from transformers import PreTrainedModel

from tinygpt.console import log_message
from tinygpt.data.corpus import get_source_names
from tinygpt.data.splits import Splits
from tinygpt.errors import TinyGPTError
from tinygpt.exporters.hub import ensure_writable_repo, upload_directory
from tinygpt.options import ReadOptions, RunOptions, TrainOptions, format_flag
from tinygpt.storage.atomic import compute_checksum
from tinygpt.storage.migrations import FORMAT_VERSION
from tinygpt.storage.model_files import WEIGHTS_FILE
from tinygpt.storage.model_names import is_name_or_path
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training.result import Result
lazy from tinygpt.models.saving import matches_saved_weights
lazy from tinygpt.training.model.given_model import compute_model_identity, compute_tokenizer_digest

DEFAULT_MINUTES = 5
SHAPE_OPTIONS = (
    *("tokenizer", "size", "layers", "width", "heads", "kv_heads", "head_dim", "feed_forward", "vocab_size"),
    *("positions", "norm", "activation", "qk_norm", "bias", "tie_embeddings"),
)
CONFLICTING_OPTIONS = (
    *(("minutes", "steps"), ("tokenizer", "vocab_size")),
    *(("from_", name) for name in SHAPE_OPTIONS),
    *(("model", name) for name in (*SHAPE_OPTIONS, "from_", "draft_for") if name != "tokenizer"),
    *(("draft_for", name) for name in ("from_", "tokenizer", "vocab_size")),
)
SOURCE_OPTIONS = ("from_", "tokenizer", "draft_for")
DEPENDENT_OPTIONS = (("val_split", "val"), ("val_answer_file", "val"), ("revision", "from_"), ("public", "push_to_hub"))


def get_default_output_directory(name: str) -> Path:
    """Return runs/book for book.txt.gz, for book/ and for book/*.txt."""
    path = Path(name).expanduser()
    while not path.exists() and re.search(r"[*?[]", str(path)):
        path = path.parent
    path = Path(os.path.abspath(path))
    return Path("runs", (Path(path.name.removesuffix(".gz")).stem if path.is_file() else path.name) or "model")


def _check_option_combinations(options: TrainOptions, run_options: RunOptions, model: PreTrainedModel | None) -> None:
    values = vars(options) | vars(run_options) | {"model": model}
    for first, second in CONFLICTING_OPTIONS:
        if values[first] is not None and values[second] is not None:
            raise TinyGPTError(f"{format_flag(first)} and {format_flag(second)} cannot be given together.")
    for dependent, required in DEPENDENT_OPTIONS:
        if values[dependent] and values[required] is None:
            raise TinyGPTError(f"{format_flag(dependent)} needs {format_flag(required)}.")
    if options.lora is False and options.lora_rank:
        raise TinyGPTError("--no-lora and --lora-rank cannot be given together.")
    if (options.lora or options.lora_rank) and options.from_ is None and model is None:
        raise TinyGPTError("LoRA adapts a trained model, so --lora and --lora-rank need --from.")


class Job:
    def __init__(
        self, data: Any, options: TrainOptions, run_options: RunOptions, model: PreTrainedModel | None = None
    ) -> None:
        _check_option_combinations(options, run_options, model)
        data_names = get_source_names(data)  # None for data in memory
        if data_names == []:
            raise TinyGPTError("No data was given.")
        sources = {name: getattr(options, name) for name in SOURCE_OPTIONS}
        self.sources: dict[str, Any] = {
            name: os.path.expanduser(path) for name, path in sources.items() if is_name_or_path(path) and path
        }
        self.data = data
        self.options = replace(options, **self.sources)
        self.run_options = run_options
        self.model = model  # the caller's
        self.seconds = None if options.steps else 60 * (options.minutes or DEFAULT_MINUTES)

        default_directory = get_default_output_directory(data_names[0] if data_names else "model")
        suffix = "-draft" if options.draft_for else ""
        path = Path(run_options.out or f"{default_directory}{suffix}").expanduser()
        for name, source in self.sources.items():
            if path.resolve() in (Path(source).resolve(), Path(source).resolve().parent):
                raise TinyGPTError(f"{format_flag(name)} is in the run's own directory, {path}. Choose another --out.")
        self.run_directory = RunDirectory(path)
        self.record: dict[str, Any] | None = None  # run.json, if this continues an earlier run
        self.repo_id: str | None = None
        self.has_trained = False  # stays false if the run had already finished
        self._is_open = False
        self._splits: dict[int, Splits] = {}

    @property
    def split_version(self) -> int:
        return (self.record or {}).get("split_version", FORMAT_VERSION)

    @property
    def splits(self) -> Splits:
        """A run resumes on the training text that it began with."""
        if (version := self.split_version) not in self._splits:
            self._splits[version] = Splits(self.data, self.options, version)
        return self._splits[version]

    @cached_property
    def _model_identity(self) -> dict[str, str | None] | None:
        return None if self.model is None else compute_model_identity(self.model)

    def _list_model_changes(self, record: dict[str, Any]) -> list[str]:
        stored, current = record.get("model"), self._model_identity
        if not stored and not current:
            return []
        if not stored or not current:
            return [f"it began {'with' if stored else 'without'} model="]
        # A finished run leaves its weights in the model, and may have resized it. It is still that run's model.
        is_result = "result" in record and matches_saved_weights(self.model, self.run_directory.path)
        changed_parts = [part for part in (["code"] if is_result else current) if stored[part] != current[part]]
        return [f"the model differs in its {' and '.join(changed_parts)}"] if changed_parts else []

    def compute_identity(self) -> dict[str, Any]:
        """Return what must be unchanged for a run to resume. The data's digest covers the options for reading it."""
        data_options = {field.name for field in fields(ReadOptions)} | {"val", "val_split", "val_answer_file"}
        values = {name: value for name, value in vars(self.options).items() if name not in data_options}
        values |= {name: Path(source).as_posix() for name, source in self.sources.items()}
        values["keep_duplicates"] = self.options.keep_duplicates or None
        if self.options.tokenizer is not None and "tokenizer" not in self.sources:
            values["tokenizer"] = compute_tokenizer_digest(self.options.tokenizer)
        values["minutes"] = self.seconds and self.seconds / 60
        verifier_tokenizer = Path(self.options.draft_for or "", "tokenizer.json")
        has_verifier_tokenizer = self.options.draft_for and verifier_tokenizer.is_file()
        return {
            "data": self.splits.digest,
            "model": self._model_identity,
            "source_directories": {name: str(Path(source).resolve()) for name, source in self.sources.items()},
            "verifier_tokenizer_checksum": compute_checksum(verifier_tokenizer) if has_verifier_tokenizer else None,
            "options": {name: value for name, value in values.items() if value is not None},
        }

    def open(self, stack: ExitStack) -> Result | None:
        """Lock the run directory until `stack` closes. If the run has already finished, return its result instead."""
        if self._is_open:
            return None
        self.run_directory.require_empty_or_run()
        if not self._check_is_finished():
            stack.enter_context(self.run_directory.hold_lock())
        is_finished = self._check_is_finished()  # again, since another process may have been writing
        if self.run_options.push_to_hub:
            self.repo_id = ensure_writable_repo(self.run_options.push_to_hub, self.run_options.public)
        self._is_open = True
        if not is_finished:
            return None
        if not self.run_directory.weights_path.exists():
            raise self.run_directory.create_corruption_error(f"{WEIGHTS_FILE} is missing")
        path = self.run_directory.path
        log_message(
            f"This run has finished, so nothing was changed. To train further, use --from {path} and a new --out."
        )
        if notice := (self.record or {}).get("notice"):
            log_message(notice)
        if self.repo_id:
            log_message(f"Uploaded to {upload_directory(self.run_directory.path, self.repo_id)}")
        return self.get_result()

    def report_existing_run(self) -> None:
        """Log what the run directory holds, for a dry run. The plan that it shows is always that of a new run."""
        self.compute_identity()  # outside the try, so that bad data stays an error
        try:
            self.run_directory.require_empty_or_run()
            is_finished = self._check_is_finished()
            if self.record:
                status = "has finished" if is_finished else "would resume"
                log_message(f"{self.run_directory.path} holds this run, which {status}.")
        except TinyGPTError as error:
            log_message(f"Without --dry-run this would be refused: {error}")
        self.record = None

    def _check_is_finished(self) -> bool:
        """Read the run's record, and refuse a directory that holds a different run."""
        self.record = None if self.run_options.overwrite else self.run_directory.read_record()
        identity = self.compute_identity()  # also for a new run, so that bad data is refused before anything is created
        if self.record is None:
            return False
        if not {"data", "options", "plan", "base_model", "split_version"} <= self.record.keys():
            raise self.run_directory.create_corruption_error("its record is incomplete")
        if changes := self._list_changes(self.record, identity):
            path = self.run_directory.path
            can_continue = not self.options.draft_for and self.model is None
            hint = f" (with --from {path} to build on that model)" if can_continue else ""
            raise TinyGPTError(
                f"{path} holds a different run: {'; '.join(changes)}. "
                f"Choose another --out{hint}, or give --overwrite to replace it."
            )
        return "result" in self.record

    def _list_changes(self, record: dict[str, Any], identity: dict[str, Any]) -> list[str]:
        changes = []
        if record["data"] != identity["data"]:
            is_migrated = self.split_version < FORMAT_VERSION
            hint = ", or is a file that this release reads differently (see CHANGELOG.md)" if is_migrated else ""
            changes.append(f"the data has changed{hint}")
        stored, current = record["options"], identity["options"]
        # Resolved paths are compared, so a source may be given by another path to the same directory.
        same_directories = dict(record.get("source_directories", {}).items() & identity["source_directories"].items())
        changes += [
            f"{format_flag(name)} was {stored.get(name, 'not given')} and is now {current.get(name, 'not given')}"
            for name in sorted(stored.keys() | current.keys())
            if stored.get(name) != current.get(name) and name not in same_directories
        ]
        changes += self._list_model_changes(record)
        checksums = record.get("verifier_tokenizer_checksum"), identity["verifier_tokenizer_checksum"]
        if not changes and all(checksums) and checksums[0] != checksums[1]:
            changes.append(f"{self.options.draft_for} now has another tokenizer")
        return changes

    def get_result(self) -> Result:
        assert self.record is not None
        metrics = self.record["result"]
        no_score = {"bits_per_byte": math.nan, "loss": math.nan} if metrics["loss"] is None else {}
        return Result(self.run_directory.path, **metrics | no_score)
