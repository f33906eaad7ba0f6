"""The `generate` command on one prompt: streaming, the sliding window and the sampling options."""

import re
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PERSIAN_TEXT, ROOT, build_random_model
from transformers import AutoTokenizer

import tinygpt
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer
from tinygpt.generation.text import TextStream, generate_completion, generate_text, stream_text
from tinygpt.options import SamplingOptions


@pytest.fixture(scope="module")
def encoder(text_run):
    return TextEncoder(load_tokenizer(text_run))


@given(
    st.text(st.sampled_from("ab \n😀é" + PERSIAN_TEXT)), st.lists(st.text("ab😀", min_size=1, max_size=3), max_size=2)
)
def test_stream_emits_complete_characters_and_ends_before_a_stop_string(encoder, text, stop_strings):
    chunks = []
    stream = TextStream(encoder, [], stop_strings, chunks.append)
    for token_id in encoder.encode_batch([text])[0]:
        stream.add_token(token_id)
    result = stream.finish_text()
    assert result == "".join(chunks)
    assert text.startswith(result)
    assert not any(stop in result for stop in stop_strings)
    assert result == text or any(text[len(result) :].startswith(stop) for stop in stop_strings)


@pytest.mark.parametrize("prompt", ["", "The", "a long prompt " * 100, PERSIAN_TEXT, "<|endoftext|>"])
def test_command_generates_past_the_context_length(text_run, run_cli, prompt):
    status, stdout, stderr = run_cli("generate", text_run, prompt, "--max-new-tokens", 150, "--seed", 1)
    assert (status, stderr) == (0, "")
    assert stdout == tinygpt.generate(text_run, prompt, max_new_tokens=150, seed=1) + "\n"
    assert stdout.startswith(prompt)
    assert len(stdout) > len(prompt) + 80


def test_single_document_model_starts_with_a_newline(text_run):
    start_id = tinygpt.load(text_run).generate(max_new_tokens=1)[0, 0]
    assert AutoTokenizer.from_pretrained(text_run).decode(start_id).endswith("\n")
    assert all(len(text) > 20 for text in tinygpt.generate(text_run, samples=10, seed=0, max_new_tokens=30))


def test_window_slides_with_learned_positions(text_file):
    run = tinygpt.train(text_file, steps=3, layers=1, width=16, context=8, positions="learned", vocab_size=300)
    assert len(tinygpt.generate(run, "The quick brown fox", max_new_tokens=40, greedy=True)) > 50


def test_pinned_tokens_stay_when_the_window_slides(text_run, encoder):
    model = tinygpt.load(text_run)
    prompt_ids = list(range(20, 40))
    with mock.patch.object(model, "generate", wraps=model.generate) as spy:
        generate_completion(model, encoder, prompt_ids, SamplingOptions(greedy=True), max_new_tokens=60, pinned_count=5)
    windows = [call.args[0][0].tolist() for call in spy.call_args_list]
    assert len(windows) > 3
    assert all(window[:5] == prompt_ids[:5] and len(window) < 32 for window in windows)
    assert windows[-1][5:10] != prompt_ids[5:10]


def test_sampling_stop_and_beam_options(text_run):
    greedy_text = tinygpt.generate(text_run, "The", greedy=True, max_new_tokens=20)
    for options in (
        {"temperature": 0},
        {"top_k": 1},
        {"min_p": 1},
        {"top_p": 1e-9},
        {"greedy": True, "draft": text_run},
    ):
        assert tinygpt.generate(text_run, "The", max_new_tokens=20, **options) == greedy_text
    stop = greedy_text[10:13]
    assert tinygpt.generate(text_run, "The", greedy=True, stop=stop) == "The" + greedy_text[3:].split(stop)[0]
    assert len(set(tinygpt.generate(text_run, "The", samples=3, seed=0, max_new_tokens=20))) == 3
    model = tinygpt.load(text_run)
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    beam_ids = model.generate(**tokenizer("The", return_tensors="pt"), num_beams=3, do_sample=False, max_new_tokens=9)
    assert tinygpt.generate(text_run, "The", beams=3, max_new_tokens=9) == tokenizer.decode(beam_ids[0])


def test_presets_match_the_documentation_and_options_override_them(text_run):
    def sample_text(**options):
        return tinygpt.generate(text_run, "The", seed=0, max_new_tokens=30, **options)

    assert sample_text(preset="deterministic") == sample_text(greedy=True) == sample_text(preset="creative", top_k=1)
    assert sample_text(preset="balanced") == sample_text() != sample_text(preset="creative")
    table = re.findall(r"\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \|", (ROOT / "docs/generation.md").read_text("utf-8"))
    assert len(table) == 3
    for preset, temperature, min_p in table:
        assert sample_text(preset=preset) == sample_text(temperature=float(temperature), min_p=float(min_p))
    for conflicting_options in ({"preset": "creative", "greedy": True}, {"preset": "deterministic", "top_p": 0.5}):
        with pytest.raises(tinygpt.TinyGPTError, match="not sample"):
            sample_text(**conflicting_options)


def test_load_accepts_any_torch_device(text_run):
    assert tinygpt.load(text_run, device="meta").device.type == "meta"
    with pytest.raises(tinygpt.TinyGPTError, match="gpu is not available"):
        tinygpt.load(text_run, device="gpu")


def test_closing_a_text_stream_cancels_generation(encoder):
    model = build_random_model(vocab_size=400)
    model.generation_config.suppress_tokens = [encoder.tokenizer.eos_token_id]
    results = []

    def write_text(on_text, cancelled):
        options = SamplingOptions(max_new_tokens=10**9)
        results.append(generate_text(model, encoder, [5], options, on_text, cancelled=cancelled))

    stream = stream_text(write_text)
    first_text = next(filter(None, stream))
    stream.close()  # joins the thread
    assert results[0].startswith(first_text)
    assert list(stream_text(lambda *_: "complete"))[-1] == "complete"
