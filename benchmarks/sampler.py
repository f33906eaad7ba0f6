"""Word statistics of a model's output under several sampling settings, compared with held-out text.

    python benchmarks/sampler.py MODEL CORPUS_DIRECTORY [TEMPERATURE,MIN_P,TOP_P,REPETITION_PENALTY ...]

MODEL was trained on the first 90% of the corpus, and the prompts come from the rest. With no settings given, it
measures the presets and checks the model's default against its targets.
"""

import re
import statistics
import sys
from collections import Counter

import torch
from common import read_corpus, report_result

import tinygpt
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer
from tinygpt.generation.text import PRESETS, build_generate_arguments
from tinygpt.options import SamplingOptions

PROMPT_COUNT = 100
PROMPT_TOKENS = 16
NEW_TOKENS = 200
TOP_WORD_COUNT = 20


def split_words(text):
    return re.findall(r"[\w\u200c]+", text.lower())


def measure_word_statistics(name, texts, counts):
    """Return the frequency of the top words relative to the training text, and the fraction of unseen words."""
    words_by_text = [split_words(text)[1:-1] for text in texts]  # the first and the last may be truncated
    words = [word for text_words in words_by_text for word in text_words]
    top_words = dict(counts.most_common(TOP_WORD_COUNT))
    frequency_ratio = statistics.mean(word in top_words for word in words) / (sum(top_words.values()) / counts.total())
    unseen_fraction = statistics.mean(word not in counts for word in words)
    ngrams_by_text = [
        list(zip(*(text_words[start:] for start in range(4)), strict=False)) for text_words in words_by_text
    ]
    repeated_fraction = 1 - sum(len(set(ngrams)) for ngrams in ngrams_by_text) / sum(map(len, ngrams_by_text))
    print(
        f"{name:14} top words {frequency_ratio:.2f}x, unseen words {unseen_fraction:5.1%}, "
        f"repeated 4-grams {repeated_fraction:5.1%}"
    )
    return frequency_ratio, unseen_fraction


def main(name, corpus, *settings):
    model = tinygpt.load(name)
    encoder = TextEncoder(load_tokenizer(name))
    text = read_corpus(corpus)
    split_index = len(text) * 9 // 10
    counts = Counter(split_words(text[:split_index]))
    ids = torch.tensor(encoder.encode_prompt(text[split_index:]))
    window_length = PROMPT_TOKENS + NEW_TOKENS
    stride = (len(ids) - window_length) // PROMPT_COUNT
    windows = ids.unfold(0, window_length, stride)[:PROMPT_COUNT]
    _, held_out_unseen = measure_word_statistics(
        "held-out text", encoder.backend.decode_batch(windows[:, PROMPT_TOKENS:].tolist()), counts
    )

    choices = {preset or "default": SamplingOptions(preset=preset) for preset in PRESETS}
    if settings:
        names = ("temperature", "min_p", "top_p", "repetition_penalty")
        choices = {
            setting: SamplingOptions(**dict(zip(names, map(float, setting.split(",")), strict=False)))
            for setting in settings
        }
    for label, options in choices.items():
        torch.manual_seed(0)
        output_ids = model.generate(
            windows[:, :PROMPT_TOKENS],
            attention_mask=torch.ones(PROMPT_COUNT, PROMPT_TOKENS),
            max_new_tokens=NEW_TOKENS,
            **build_generate_arguments(model, options),
        )
        frequency_ratio, unseen_fraction = measure_word_statistics(
            label, encoder.backend.decode_batch(output_ids[:, PROMPT_TOKENS:].tolist()), counts
        )
        if label == "default":
            report_result("  top words, against the corpus", frequency_ratio, at_most=1.4)
            report_result("  fraction of unseen words", unseen_fraction, at_most=held_out_unseen)


if __name__ == "__main__":
    main(*sys.argv[1:])
