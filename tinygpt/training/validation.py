"""Validation during training: the loss and, for a task, the exact match of the text that greedy decoding produces.

Only batched forward passes are used, which every rank can run in lockstep under DDP and FSDP2.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from tinygpt.data.batches import IGNORE_INDEX, Batch, iterate_scoring_batches
from tinygpt.data.token_store import Tokens
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.evaluation.loss import Score, compute_logits
from tinygpt.models.loaded import get_eos_ids
from tinygpt.training.runtime.distributed import Distributed

MAX_SCORE_GROUPS = 256  # the paired test compares sums over groups of consecutive rows or tokens
MAX_STALLED_PASSES = 4  # consecutive passes that add only padding whitespace or part of a UTF-8 character


@dataclass
class PendingAnswer:
    """A row whose greedy output is still a prefix of the expected text."""

    row: int
    prompt_ids: list[int]
    expected_text: str
    generated_ids: list[int]
    draft_ids: list[int]  # a proposed continuation, which the next forward pass verifies
    matched_length: int = 0  # characters of expected_text
    stalled_passes: int = 0


@dataclass
class Validator:
    model: PreTrainedModel
    encoder: TextEncoder
    distributed: Distributed
    context: int
    batch_tokens: int

    def compute_score(self, tokens: Tokens, is_task: bool) -> Score:
        losses, predicted_ids, is_scored = self._predict_tokens(tokens)
        if tokens.loss_mask is None:
            unit_losses = losses[is_scored]
        else:
            unit_losses = np.array([losses[start:end].sum() for start, end, _ in tokens.rows])
        score = Score(
            float(losses.sum()), int(is_scored.sum()), tokens.byte_count, group_losses=_sum_groups(unit_losses)
        )
        if not is_task:
            return score
        is_correct = self._match_answers(tokens, predicted_ids)
        return replace(score, answer_count=len(is_correct), group_matches=_sum_groups(is_correct))

    def _predict_tokens(self, tokens: Tokens) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, for each of `tokens.ids`, its loss, the argmax given the preceding ids, and whether it is scored."""
        batches = list(iterate_scoring_batches(tokens, self.context, self.batch_tokens))
        target_indices = {id(batch): torch.from_numpy(indices) for batch, indices in batches}

        def predict_batches(local_batches: list[Batch]) -> Tensor:
            outputs = torch.zeros(3, len(tokens.ids), dtype=torch.float64)
            for batch in local_batches:
                device_batch = batch.to(self.distributed.device)
                logits = compute_logits(self.model, device_batch)
                losses = F.cross_entropy(logits, device_batch.targets.flatten(), reduction="none")
                is_scored = batch.targets.flatten() != IGNORE_INDEX
                indices = target_indices[id(batch)][is_scored]
                outputs[0, indices] = losses.cpu()[is_scored].double()
                outputs[1, indices] = logits.argmax(dim=1).cpu()[is_scored].double()
                outputs[2, indices] = 1
            return outputs

        outputs = self.distributed.sum_over_batches(
            self.model, [batch for batch, _ in batches], predict_batches
        ).numpy()
        return outputs[0], outputs[1].astype(np.int64), outputs[2].astype(bool)

    def _match_answers(self, tokens: Tokens, predicted_ids: np.ndarray) -> np.ndarray:
        """Return, for each row, whether greedy decoding produces the expected text, in any tokenization.

        This is speculative decoding with the expected answer as the draft. The loss pass is the first verification,
        and decides most rows: either the whole draft is accepted, or the text diverges from the expected text.
        """
        assert tokens.loss_mask is not None
        pending = []
        for row, (start, end, _) in enumerate(tokens.rows):
            ids = tokens.ids[start:end]
            loss_mask = tokens.loss_mask[start:end]
            draft_ids = ids[loss_mask].tolist()
            expected_text = self.encoder.backend.decode(draft_ids).strip()
            pending.append(PendingAnswer(row, ids[: loss_mask.argmax()].tolist(), expected_text, [], draft_ids))

        is_correct = np.zeros(len(pending), bool)
        while True:
            assert tokens.loss_mask is not None
            undecided = []
            for answer, (start, end, _) in zip(pending, tokens.rows, strict=True):
                is_match = self._advance_answer(answer, predicted_ids[start:end][tokens.loss_mask[start:end]].tolist())
                if is_match is None:
                    undecided.append(answer)
                else:
                    is_correct[answer.row] = is_match
            if not undecided:
                return is_correct
            pending = undecided
            tokens = _pack_drafts(pending)
            _, predicted_ids, _ = self._predict_tokens(tokens)

    def _advance_answer(self, answer: PendingAnswer, predicted_ids: list[int]) -> bool | None:
        """Accept predictions up to the first mismatch. Return whether the answer is correct, or None if undecided."""
        eos_ids = get_eos_ids(self.model) or [self.encoder.tokenizer.eos_token_id]
        for predicted_id, draft_id in zip(predicted_ids, answer.draft_ids, strict=True):
            answer.generated_ids.append(predicted_id)
            if predicted_id != draft_id or predicted_id in eos_ids:
                break
        text = self.encoder.backend.decode(answer.generated_ids)
        free_positions = self.context - len(answer.prompt_ids) - len(answer.generated_ids)
        if answer.generated_ids[-1] in eos_ids or free_positions <= 0:
            return text.strip() == answer.expected_text

        prefix = text.rstrip("\ufffd").lstrip()  # the first bytes of a character decode as U+FFFD
        if not answer.expected_text.startswith(prefix) and prefix.rstrip() != answer.expected_text:
            return False
        remainder = answer.expected_text[len(prefix) :]
        if text.endswith("\ufffd") and remainder.isascii() and "\ufffd" not in answer.expected_text:
            return False
        matched_length = len(answer.expected_text) - len(remainder)
        answer.stalled_passes = 0 if matched_length > answer.matched_length else answer.stalled_passes + 1
        answer.matched_length = matched_length
        answer.draft_ids = [*self.encoder.encode_batch([remainder])[0], eos_ids[0]][:free_positions]
        return False if answer.stalled_passes > MAX_STALLED_PASSES else None


def _pack_drafts(answers: list[PendingAnswer]) -> Tokens:
    """Return one row per answer, in which only the draft is scored."""
    ids: list[int] = []
    is_draft: list[bool] = []
    rows = []
    for answer in answers:
        start = len(ids)
        accepted_ids = answer.prompt_ids + answer.generated_ids
        ids += accepted_ids + answer.draft_ids
        is_draft += [False] * len(accepted_ids) + [True] * len(answer.draft_ids)
        rows.append((start, len(ids), 0))
    return Tokens(np.array(ids), np.array(rows), (), np.array(is_draft))


def _sum_groups(values: np.ndarray) -> list[float]:
    return [round(float(group.sum()), 4) for group in np.array_split(values, min(len(values), MAX_SCORE_GROUPS))]
