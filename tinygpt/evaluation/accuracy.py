"""Accuracy of generated answers: exact match, character error rate, and precision and recall by field or label."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein
from transformers import PreTrainedModel

from tinygpt.console import log_message, open_progress_bar
from tinygpt.data.batches import iterate_scoring_batches
from tinygpt.data.conversations.encoder import EncodedConversation, RenderedConversation
from tinygpt.data.corpus import Corpus
from tinygpt.data.prompts import Prompt, read_examples
from tinygpt.data.token_store import Tokens
from tinygpt.errors import TinyGPTError
from tinygpt.evaluation.loss import compute_scoring_batch_tokens, compute_token_losses
from tinygpt.generation.answer_file import check_json_lines_name, encode_answer_line
from tinygpt.generation.answers import Answer, AnswerGenerator, strip_reasoning
from tinygpt.significance import MIN_ACCURACY_ROWS, compute_wilson_interval
from tinygpt.storage.outputs import check_output_file, write_output_file

MAX_LABELS = 100
MAX_FIELDS = 200
MAX_SHOWN_ERRORS = 10
MAX_STORED_ERRORS = 100_000
MAX_SHOWN_VALUE_LENGTH = 60  # characters
CHUNK_ROW_COUNT = 1024


class PrecisionRecall:
    """Accumulates precision and recall for each name, which is a label or a JSON field."""

    def __init__(self) -> None:
        self.expected_counts: Counter[str] = Counter()
        self.predicted_counts: Counter[str] = Counter()
        self.correct_counts: Counter[str] = Counter()

    def add(self, expected: dict[str, Any], predicted: dict[str, Any]) -> None:
        self.expected_counts.update(expected.keys())
        self.predicted_counts.update(predicted.keys())
        common_names = expected.keys() & predicted.keys()
        self.correct_counts.update(name for name in common_names if expected[name] == predicted[name])

    def compute_scores(self, max_names: int) -> dict[str, dict[str, float]]:
        """Return the scores of the `max_names` most frequent expected names."""
        return {
            name: {
                "precision": self.correct_counts[name] / max(self.predicted_counts[name], 1),
                "recall": self.correct_counts[name] / expected_count,
                "f1": 2 * self.correct_counts[name] / (expected_count + self.predicted_counts[name]),
                "count": expected_count,
            }
            for name, expected_count in self.expected_counts.most_common(max_names)
        }


def _parse_fields(text: str) -> dict[str, str]:
    """Return a JSON object's serialized values, keyed by paths such as "date.day". Other text has no fields."""

    def flatten_object(value: dict[str, Any], path: str) -> Iterator[tuple[str, str]]:
        for key, item in value.items():
            if isinstance(item, dict) and item:
                yield from flatten_object(item, f"{path}{key}.")
            else:
                yield path + key, json.dumps(item, ensure_ascii=False, sort_keys=True)

    if text.startswith("{"):
        with suppress(ValueError, RecursionError):
            return dict(flatten_object(json.loads(text), ""))
    return {}


def _undo_json_encoding(answer: str, expected: str) -> str:
    """A schema determines quotes, escapes and key order, so a constrained answer is compared by its value."""
    with suppress(ValueError, RecursionError):
        value = json.loads(answer)
        with suppress(ValueError):
            if json.dumps(value, sort_keys=True) == json.dumps(json.loads(expected), sort_keys=True):
                return expected
        if isinstance(value, str):
            return value.strip()
    return answer


class Accuracy:
    """Accumulates the metrics that `eval --accuracy` reports."""

    def __init__(self, has_schema: bool = False) -> None:
        self.has_schema = has_schema
        self.row_count = 0
        self.correct_count = 0
        self.json_row_count = 0
        self.edit_count = 0
        self.expected_character_count = 0
        self.fields = PrecisionRecall()
        self.labels = PrecisionRecall()
        self.error_counts: Counter[str] = Counter()

    def add(self, expected: str, answer: str) -> bool:
        """Record an answer and return whether it is correct, ignoring reasoning and surrounding whitespace."""
        expected = strip_reasoning(expected)
        answer = strip_reasoning(answer)
        if self.has_schema:
            answer = _undo_json_encoding(answer, expected)
        self.row_count += 1
        self.edit_count += Levenshtein.distance(expected, answer)
        self.expected_character_count += len(expected)
        expected_fields = _parse_fields(expected)
        answer_fields = _parse_fields(answer)
        if expected_fields:
            self.json_row_count += 1
        self.fields.add(expected_fields, answer_fields)
        if len(self.labels.expected_counts) <= MAX_LABELS:
            self.labels.add({expected: True}, {answer: True})
        if answer == expected:
            self.correct_count += 1
            return True
        for error in _describe_errors(expected, answer, expected_fields, answer_fields):
            if len(self.error_counts) < MAX_STORED_ERRORS or error in self.error_counts:
                self.error_counts[error] += 1
        return False

    def as_dict(self) -> dict[str, Any]:
        exact_match = self.correct_count / self.row_count
        low, high = compute_wilson_interval(exact_match, self.row_count)
        scores: dict[str, Any] = {
            "exact_match": exact_match,
            "exact_match_ci_low": low,
            "exact_match_ci_high": high,
            "answers": self.row_count,
            "character_error_rate": self.edit_count / max(self.expected_character_count, 1),
        }
        if 2 * self.json_row_count > self.row_count:
            scores["fields"] = self.fields.compute_scores(MAX_FIELDS)
        elif len(self.labels.expected_counts) <= min(MAX_LABELS, self.row_count / 2):
            scores["labels"] = self.labels.compute_scores(MAX_LABELS)
        return scores


def _describe_errors(
    expected: str, answer: str, expected_fields: dict[str, str], answer_fields: dict[str, str]
) -> list[str]:
    limit = MAX_SHOWN_VALUE_LENGTH
    if not expected_fields:
        return [f"{expected[:limit]!r} -> {answer[:limit]!r}"]
    if not answer_fields:
        return ["not a JSON object"]
    errors = []
    for name in expected_fields | answer_fields:
        if name not in answer_fields:
            errors.append(f"{name}: missing")
        elif name not in expected_fields:
            errors.append(f"{name}: not expected")
        elif expected_fields[name] != answer_fields[name]:
            errors.append(f"{name}: {expected_fields[name][:limit]} -> {answer_fields[name][:limit]}")
    return errors or ["equal fields with different order or whitespace"]


def compute_log_probabilities(model: PreTrainedModel, rows: Sequence[EncodedConversation], context: int) -> list[float]:
    """Return the total log-probability of each row's supervised tokens, in nats."""
    ends = np.cumsum([len(row.ids) for row in rows])
    starts = np.r_[0, ends[:-1]]
    ids = np.array([token_id for row in rows for token_id in row.ids])
    loss_mask = np.array([is_supervised for row in rows for is_supervised in row.loss_mask])
    tokens = Tokens(ids, np.column_stack((starts, ends, np.zeros_like(ends))), (), loss_mask)
    batch_tokens = compute_scoring_batch_tokens(model, model.device)
    log_probabilities = np.zeros(len(rows))
    for batch, target_indices in iterate_scoring_batches(tokens, context, batch_tokens):
        losses = compute_token_losses(model, batch.to(model.device)).cpu().numpy()
        row_indices = np.searchsorted(ends, target_indices, side="right").clip(max=len(rows) - 1)
        np.subtract.at(log_probabilities, row_indices, losses)
    return log_probabilities.round(5).tolist()


def check_results_file(file: Path, corpus: Corpus) -> None:
    """Allow replacing only the unmodified output of an earlier command, and never a file that is being scored."""
    check_json_lines_name(file)
    if file.exists() and any(map(file.samefile, corpus.files)):
        raise TinyGPTError(f"{file} is an input file, and would be lost. Pass a different --out.")
    check_output_file(file)


def _render_expected_answer(generator: AnswerGenerator, prompt: Prompt) -> RenderedConversation:
    """Render the prompt followed by its expected answer, which is the only supervised turn."""
    history = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt.messages]
    return generator.chat_encoder.render([*history, prompt.expected or {}], prompt.tools)


def _encode_result_lines(
    generator: AnswerGenerator, answers: Sequence[Answer], is_correct: list[bool], context: int
) -> Iterator[bytes]:
    generated_rows = [
        EncodedConversation(answer.prompt_ids + answer.ids, [False] * len(answer.prompt_ids) + [True] * len(answer.ids))
        for answer in answers
    ]
    rendered = [_render_expected_answer(generator, answer.prompt) for answer in answers]
    # An expected row that equals the generated row is not scored again.
    differing_rows = {
        index: row
        for index, row in enumerate(generator.chat_encoder.tokenize(rendered))
        if row != generated_rows[index]
    }
    scores = compute_log_probabilities(generator.model, [*generated_rows, *differing_rows.values()], context)
    expected_scores = dict(zip(differing_rows, scores[len(answers) :], strict=True))
    for index, answer in enumerate(answers):
        yield encode_answer_line(
            answer.prompt.row,
            answer=answer.text,
            correct=is_correct[index],
            log_probability=scores[index],
            expected_log_probability=expected_scores.get(index, scores[index]),
        )


def score_answers(generator: AnswerGenerator, corpus: Corpus, context: int, output_file: Path | None) -> dict[str, Any]:
    """Generate an answer for each row and return the metrics. Write the per-row results to `output_file`, if given."""
    accuracy = Accuracy(has_schema=generator.schema is not None)
    row_count = corpus.stats.document_count
    prompts = (prompt for prompt in read_examples(corpus) if "tool_calls" not in (prompt.expected or ()))
    with write_output_file(output_file) if output_file else nullcontext(Path(os.devnull)) as staged_file:
        with open_progress_bar("Answering") as update, staged_file.open("wb") as file:

            def report_progress(answered_count: int) -> None:
                update(answered_count / row_count, f"{answered_count:,} of {row_count:,}")

            for answers in batched(generator.generate_answers(prompts, report_progress), CHUNK_ROW_COUNT, strict=False):
                is_correct = [
                    accuracy.add((answer.prompt.expected or {})["content"], answer.text) for answer in answers
                ]
                if output_file:
                    file.writelines(_encode_result_lines(generator, answers, is_correct, context))
        if not accuracy.row_count:
            raise TinyGPTError(f"Every answer in {corpus.name} is a tool call, which cannot be matched as text.")
    if output_file:
        log_message(f"Wrote {output_file}")
    if accuracy.row_count < row_count:
        log_message(f"The accuracy excludes {row_count - accuracy.row_count:,} rows whose answer is a tool call.")
    if accuracy.row_count < MIN_ACCURACY_ROWS:
        log_message(
            f"Too few rows to estimate the model's accuracy: {accuracy.row_count}, minimum {MIN_ACCURACY_ROWS}."
        )
    generator.log_warnings()
    if accuracy.error_counts:
        log_message("Most frequent errors (expected -> generated):")
        for error, count in accuracy.error_counts.most_common(MAX_SHOWN_ERRORS):
            log_message(f"{count:7,}  {error}")
    return accuracy.as_dict()
