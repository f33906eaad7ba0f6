import math
import re
import warnings
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import RendererAgg
from support import PERSIAN_TEXT
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BertTokenizer,
)

import tinygpt
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer
from tinygpt.evaluation.attention import Attention, compute_attention
from tinygpt.generation.sampling import WARPERS
from tinygpt.models.layouts import convert_to_stock
from tinygpt.models.loading import load_backbone
from tinygpt.views.attention import plot_attention
from tinygpt.views.labels import ZERO_WIDTH_JOINER, build_token_labels
from tinygpt.views.next_token import compute_distribution, render_chart
from tinygpt.views.task_answers import generate_greedy_answer, rank_answers, render_answers
from tinygpt.views.token_spans import decode_segments
lazy from tinygpt.views.playground_handlers import Playground

MARKUP = '<script>alert("x")</script> &amp; $x^$ \\frac'


def load_attention(model, text, part=None):
    return compute_attention(load_backbone(str(model)), TextEncoder(load_tokenizer(model)), text, part)


def test_attention_weights_match_the_stock_model(text_run):
    stock_model = convert_to_stock(tinygpt.load(text_run))
    attention = load_attention(text_run, "The value of a name")
    stock_model.set_attn_implementation("eager")
    inputs = AutoTokenizer.from_pretrained(text_run)("The value of a name", return_tensors="pt")
    expected = torch.cat(stock_model(**inputs, output_attentions=True).attentions).detach()
    np.testing.assert_allclose(attention.weights, expected, atol=1e-5)
    plotted = plot_attention(attention, layer=1, head=0).axes[0].collections[0].get_array()
    np.testing.assert_allclose(plotted.clip(0), expected[1, 0], atol=1e-5)
    assert "".join(build_token_labels(*attention.keys)) == "Thevalueofaname"


@given(st.text(st.sampled_from("ab \n\t😀é\x00语" + PERSIAN_TEXT), min_size=1, max_size=7))
def test_labels_contain_only_characters_of_the_source_text(text_run, text):
    encoding = TextEncoder(load_tokenizer(text_run)).backend.encode(text)
    labels = build_token_labels(text, encoding.offsets)
    label_characters = re.sub(r" \d+/\d+|ZWNJ|\[U\+0000]|[␣↵⇥\u200d]", "", "".join(labels))
    assert len(labels) == len(encoding.ids) and all(labels)
    assert set(filter(str.isalpha, text)) <= set(label_characters) <= set(text)


def test_persian_labels_preserve_cursive_joins_and_right_to_left_order():
    spans = [(0, 2), (2, 3), (3, 4)]
    assert build_token_labels("کتاب", spans) == [f"کت{ZERO_WIDTH_JOINER}", f"{ZERO_WIDTH_JOINER}ا", "ب"]
    figure = plot_attention(Attention(np.ones((1, 1, 3, 3)) / 3, ("کتاب", spans), ("کتاب", spans)))
    figure.draw_without_rendering()
    key_x = {label.get_text(): label.get_window_extent().x0 for label in figure.axes[0].texts if label.get_rotation()}
    first, _, last = map(key_x.get, build_token_labels("کتاب", spans))
    assert first > last
    widths = [figure.text(0, 0, text).get_window_extent().width for text in ("ببببب", "\u200c".join("ببببب"))]
    assert widths[0] < 0.7 * widths[1]  # joined letters are narrower than isolated forms


@pytest.mark.parametrize("text", ["a", "The name is a long word", "کتاب خوب", "word " * 14])
def test_all_labels_are_within_the_figure_bounds(text):
    spans = [(index, index + 4) for index in range(len(text))]
    figure = plot_attention(Attention(np.ones((1, 1, len(text), len(text))), (text, spans), (text, spans)))
    bounds = figure.get_tightbbox()
    assert min(bounds.x0, bounds.y0) >= 0
    assert bounds.x1 <= figure.get_figwidth() and bounds.y1 <= figure.get_figheight()


def test_long_text_is_averaged_and_layout_allocates_no_full_size_canvas(monkeypatch, capsys):
    canvas_sizes = []
    original_init = RendererAgg.__init__

    def record_canvas_size(renderer, width, height, dpi):
        canvas_sizes.append((width, height))
        original_init(renderer, width, height, dpi)

    monkeypatch.setattr(RendererAgg, "__init__", record_canvas_size)
    weights = np.random.default_rng(0).random((2, 2, 500, 500))
    tokens = ("a " * 250, [(index, index + 1) for index in range(500)])
    figure = plot_attention(Attention(weights, tokens, tokens))
    np.testing.assert_allclose(figure.axes[0].collections[0].get_array(), weights.mean(axis=(0, 1)))
    assert "heads and layers are averaged" in capsys.readouterr().err
    assert canvas_sizes == [(1, 1)] and figure.bbox.width * figure.bbox.height < 45e6


@pytest.mark.parametrize("text", [PERSIAN_TEXT, MARKUP[-12:], "语\U00013000हि😀"])
def test_labels_have_no_missing_glyphs_and_are_not_parsed_as_math(text_run, run_cli, text):
    with warnings.catch_warnings(action="error"):  # matplotlib warns about each missing glyph
        status, out, _ = run_cli("attention", text_run, text[:14], "--out", "new/map.png")
    assert (status, out.strip()) == (0, str(Path("new/map.png")))
    assert Path("new/map.png").read_bytes().startswith(b"\x89PNG")


def test_attention_overwrites_only_its_own_unmodified_output(text_run):
    options = {"layer": 0, "head": 0}
    image_path = tinygpt.attention(text_run, "a", **options)
    with pytest.raises(tinygpt.TinyGPTError, match="--overwrite"):
        tinygpt.attention(text_run, "b", **options)
    previous_bytes = image_path.read_bytes()
    assert tinygpt.attention(text_run, "b c", overwrite=True, **options).read_bytes() != previous_bytes
    image_path.write_bytes(b"edited")
    with pytest.raises(tinygpt.TinyGPTError, match="was modified"):
        tinygpt.attention(text_run, "b", overwrite=True, **options)
    assert image_path.read_bytes() == b"edited"


def test_bert_attention_is_bidirectional_and_t5_has_three_attention_types(text_run):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ک", "##تاب", "خوب"]
    BertTokenizer({token: index for index, token in enumerate(vocabulary)}).save_pretrained("bert")
    shape = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    AutoModel.from_config(AutoConfig.for_model("bert", **shape), add_pooling_layer=False).save_pretrained("bert")
    attention = load_attention("bert", "کتاب خوب")
    assert build_token_labels(*attention.keys) == [
        "[CLS]",
        f"ک{ZERO_WIDTH_JOINER}",
        f"{ZERO_WIDTH_JOINER}تاب",
        "خوب",
        "[SEP]",
    ]
    assert (attention.weights > 0).all()
    assert build_token_labels(*load_attention("bert", "خوب [MASK]").keys) == ["[CLS]", "خوب", "[MASK]", "[SEP]"]

    config = AutoConfig.for_model(
        "t5", vocab_size=400, d_ff=8, decoder_start_token_id=1, eos_token_id=0, num_layers=2, **shape
    )
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained("t5")
    load_tokenizer(text_run).save_pretrained("t5")
    encoder, decoder, cross = (load_attention("t5", "The name", part).weights for part in (None, "decoder", "cross"))
    assert (encoder > 0).all() and not np.triu(decoder, 1).any()
    assert cross.shape[2:] == (decoder.shape[2], encoder.shape[2])
    assert tinygpt.attention("t5", "The name", part="cross").stat().st_size > 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "empty"),
        (["word " * 50], "most"),
        (["word " * 3000], "15,000 characters"),
        (["a", "--layer", 2], "0 to 1"),
        (["a", "--part", "cross"], "T5"),
        (["a", "--out", "book.txt"], ".png"),
    ],
)
def test_attention_rejects_invalid_arguments(text_run, run_cli, arguments, message):
    status, _, err = run_cli("attention", text_run, *arguments)
    assert status == 1 and message in err and not list(Path().iterdir())


class SurprisalPageParser(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags = []
        self.segments = []  # (text, bits)
        self.feed(Path(file).read_text().split('<main class="tokens">')[1])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.bits = float(dict(attributes).get("title", "0").split()[0])

    def handle_data(self, text):
        self.segments.append((text, self.bits))


def test_surprisal_page_contains_the_text_and_sums_to_the_score(text_run):
    text = (PERSIAN_TEXT + MARKUP + " 😀\n") * 3
    Path("text.txt").write_text(text)
    for _ in range(2):
        score = tinygpt.eval(text_run, "text.txt", html="page.html")
    page = SurprisalPageParser("page.html")
    assert "".join(segment for segment, _ in page.segments).removesuffix("<|endoftext|>") == text
    assert set(page.tags) <= {"div", "span"}
    assert sum(bits for _, bits in page.segments) == pytest.approx(score["bits_per_byte"] * score["bytes"], rel=0.002)


def test_surprisal_page_scores_only_answers_in_conversations(chat_run, chat_file):
    score = tinygpt.eval(chat_run, chat_file, html="page.html")
    page = SurprisalPageParser("page.html")
    assert not any(bits for segment, bits in page.segments if "Say" in segment)
    expected = score["loss"] * score["tokens"] / math.log(2)
    assert sum(bits for _, bits in page.segments) == pytest.approx(expected, abs=0.05 * score["tokens"])


@pytest.mark.parametrize("name", ["corpus.html", "corpus.txt"])
def test_surprisal_page_never_overwrites_an_unrelated_file(text_run, text_file, name):
    Path(name).write_text("user content")
    with pytest.raises(tinygpt.TinyGPTError, match="--html"):
        tinygpt.eval(text_run, text_file, html=name)
    assert Path(name).read_text() == "user content"


@given(st.integers(0, 99), st.floats(0.3, 2), st.integers(1, 60), st.floats(0.05, 1), st.floats(0.001, 1))
def test_removal_masks_match_the_transformers_logits_warpers(seed, temperature, top_k, top_p, min_p):
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    logits = torch.randn(1, 80, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 2
    distribution = compute_distribution(logits[0], **settings)
    for name, warper_class in WARPERS.items():
        was_kept = logits.isfinite()
        logits = warper_class(settings[name])(None, logits)
        if name != "temperature":
            assert distribution.removal_masks[name.replace("_", "-")].equal((was_kept & logits.isinf())[0])
    torch.testing.assert_close(distribution.sampling_probabilities, logits[0].softmax(dim=-1))


@given(st.integers(0, 99), st.sampled_from([0, 0.01, 0.05, 0.2, 1]), st.integers(0, 20), st.floats(0.05, 1))
def test_chart_summary_accounts_for_every_token(text_run, seed, temperature, top_k, top_p):
    logits = 4 * torch.randn(400, generator=torch.Generator().manual_seed(seed))
    distribution = compute_distribution(logits, temperature, top_k=top_k, top_p=top_p)
    html = render_chart(TextEncoder(load_tokenizer(text_run)), distribution)
    removed_counts = {name: int(count) for name, count in re.findall(r"([\w-]+) removes (\d+)", html)}
    kept_count = int(re.search(r"<b>(\d+)", html)[1])
    statuses = re.findall(r'class="token-status[^>]*>([^<]*)', html)
    assert sum(removed_counts.values()) + kept_count == 400
    assert sum("%" in status for status in statuses) == min(kept_count, 15) and "0.0%" not in statuses
    for status in statuses:
        if "%" not in status:
            assert statuses.count(status) <= removed_counts[status.removeprefix("removed by ")]


@given(st.text(st.sampled_from("ab <&\n😀é\u0301\ufffd语" + PERSIAN_TEXT), min_size=1, max_size=12))
def test_segments_cover_the_text_and_every_token(text_run, text):
    tokenizer = TextEncoder(load_tokenizer(text_run)).backend
    ids = tokenizer.encode(text).ids
    segments = decode_segments(tokenizer, ids)
    assert "".join(segment.text for segment in segments) == text
    assert [index for segment in segments for index in range(segment.start, segment.end)] == list(range(len(ids)))
    assert [tokenizer.decode(ids[segment.start : segment.end]) for segment in segments if segment.text.isascii()] == [
        segment.text for segment in segments if segment.text.isascii()
    ]


def test_answer_probabilities_match_the_model_loss(task_run):
    model = tinygpt.load(task_run)
    tokenizer = load_tokenizer(task_run)
    encoder = TextEncoder(tokenizer)
    prompt = tokenizer.encode("<|prompt|>please open the abcd<|answer|>")
    ranked = rank_answers(model, encoder, prompt, generate_greedy_answer(model, encoder, prompt))
    texts, probabilities = zip(*ranked, strict=True)
    assert texts[0] == tinygpt.generate(task_run, "please open the abcd") and len(set(texts)) == 5
    assert list(probabilities[1:]) == sorted(probabilities[1:], reverse=True) and sum(probabilities) <= 1
    for text, probability in ranked:
        ids = tokenizer.encode(f"{text}<|endoftext|>")
        loss = model(torch.tensor([prompt + ids]), labels=torch.tensor([[-100] * len(prompt) + ids])).loss.item()
        assert probability >= 0.999 * math.exp(-loss * len(ids))  # other tokenizations add probability
        assert text != texts[0] or probability == pytest.approx(math.exp(-loss * len(ids)), rel=0.1)
    assert "<script" not in render_answers([("a", 0.5), (MARKUP, 0.1)], is_truncated=False)


@pytest.mark.parametrize(
    ("model_type", "prompt", "expected"),
    [
        ("mistral", "The name", "data-weights"),
        ("gemma2", "The name", "data-weights"),
        ("mistral", "😀" * 400, "data-weights"),
        ("mistral", "😀" * 600, "at most 2,048"),
        ("mamba", "The name", "does not return token-to-token attention"),
    ],
    ids=["mistral", "gemma", "long", "too long", "no attention"],
)
def test_playground_supports_any_causal_model(text_run, model_type, prompt, expected):
    shape = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        model_type, vocab_size=400, num_hidden_layers=2, max_position_embeddings=4096, **shape
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    playground = Playground(model, TextEncoder(load_tokenizer(text_run)))
    assert "can be sampled" in playground.render_chart_view("Complete", prompt, "[]", 1, 0, 1, 0)
    assert expected in playground.render_attention_view("Complete", prompt, "[]", 1, 1, True)
