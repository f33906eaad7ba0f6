"""Trains the tokenizer and encodes the splits. Both results are cached."""

from pathlib import Path

from transformers import PreTrainedTokenizerFast

from tinygpt.data.splits import Splits
from tinygpt.data.token_store import report_encoding_warnings, write_tokens
from tinygpt.data.tokenization.task_tokenizer import train_task_tokenizer
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer, train_tokenizer
from tinygpt.storage.cache import get_or_create_entry, make_entry_name

SAMPLE_BYTES_PER_TOKEN = 500  # a token too rare to occur in this sample does not justify an embedding row
MAX_SAMPLE_BYTES = 2**26


def prepare_tokenizer(splits: Splits, vocab_size: int) -> PreTrainedTokenizerFast:
    """Return a tokenizer trained on a sample of the training split."""

    def write_entry(directory: Path) -> None:
        sample_bytes = min(vocab_size * SAMPLE_BYTES_PER_TOKEN, MAX_SAMPLE_BYTES)
        documents = [document for block in splits.iter_training_blocks(sample_bytes, "Sampling") for document in block]
        if splits.stats.is_task:
            prompts = [message["content"] for row in documents for message in (row.messages or ())[:-1]]
            answers = [row.messages[-1]["content"].strip() for row in documents if row.messages]
            tokenizer = train_task_tokenizer(prompts, answers, vocab_size, splits.stats.has_word_prompts)
        else:
            tokenizer = train_tokenizer([document.text for document in documents], vocab_size)
        tokenizer.save_pretrained(directory)

    return load_tokenizer(get_or_create_entry(make_entry_name("tokenizer", splits.cache_key, vocab_size), write_entry))


def prepare_tokens(splits: Splits, tokenizer: PreTrainedTokenizerFast, max_bytes: int) -> Path:
    """Return the cache directory that contains both encoded splits, with the prefixes `train` and `val`."""
    encoder = TextEncoder(tokenizer)

    def write_entry(directory: Path) -> None:
        training_blocks = splits.iter_training_blocks(max_bytes, "Tokenizing")
        for prefix, blocks in (("train", training_blocks), ("val", splits.held_out.blocks)):
            write_tokens(blocks, encoder, splits.stats.is_chat, directory / prefix, defer_warnings=True)

    entry_name = make_entry_name(
        "tokens",
        splits.cache_key,
        min(max_bytes, splits.byte_count),
        encoder.backend.to_str(),
        encoder.document_separator_ids,
        tokenizer.chat_template,
    )
    tokens_directory = get_or_create_entry(entry_name, write_entry)
    report_encoding_warnings(tokens_directory / "train", tokens_directory / "val")
    return tokens_directory
