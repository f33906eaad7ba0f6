"""Fine-tuning with a longer context than the source model was trained with."""

from pathlib import Path

from transformers import PreTrainedModel

from tinygpt.console import log_message
from tinygpt.evaluation.loss import score_tokens
from tinygpt.storage.atomic import read_json, write_json
from tinygpt.storage.cache import get_cache_directory
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training.runtime.checkpoint import BestScore
from tinygpt.training.setup import Setup, open_splits

CONTEXT_FIELDS = {
    "config.json": "max_position_embeddings",
    "generation_config.json": "max_length",
    "tokenizer_config.json": "model_max_length",
}


def restore_source_context(
    run_directory: RunDirectory, setup: Setup, model: PreTrainedModel, best_score: BestScore
) -> BestScore:
    """If the run keeps the weights of step 0, save them with their original context. Return their score there."""
    context = setup.plan.source_context
    if context is None or best_score["step"] > 0:
        return best_score

    def write_configs(staging_directory: Path) -> None:
        for file_name, field in CONTEXT_FIELDS.items():
            write_json(staging_directory / file_name, read_json(run_directory.path / file_name) | {field: context})

    run_directory.save_files(write_configs)
    log_message(
        f"The weights of step 0 are kept, so the saved context stays {context:,} and not {setup.plan.context:,}."
    )
    _, validation = open_splits(get_cache_directory() / setup.tokens_entry, context)
    if not len(validation.rows):
        return best_score
    return best_score | score_tokens(model, validation.subsample_rows(setup.plan.validation_tokens), context).as_dict()
