"""Helpers for the tests of batches."""

from tinygpt.training.planning import shape
from tinygpt.training.recipes import pretrain


def enable_sampled_softmax_and_bpe_dropout(patch):
    """Lower the planner's thresholds, so that a tiny run on text uses both."""
    patch.setattr(shape, "SAMPLED_LOGITS", 100)
    patch.setattr(pretrain, "NEGATIVE_SAMPLE_COUNT", 30)
    patch.setattr(pretrain, "BPE_DROPOUT_START_EPOCHS", 1e-4)
