"""`model.generate` in TinyGPT's decode loop, compared with transformers' loop on the stock model."""

import logging
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import GPT2_CONFIG_FIELDS, build_random_model, make_random_ids
from transformers import (
    AutoTokenizer,
    DynamicCache,
    GenerationConfig,
    MaxLengthCriteria,
    StoppingCriteria,
    TextIteratorStreamer,
)

import tinygpt
from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.generation import decode
from tinygpt.generation.backends import selection
from tinygpt.generation.backends.eager import DecodeStep
from tinygpt.generation.backends.fast_forward import PACK_AFTER_CALLS, create_fast_linear
from tinygpt.generation.sampling import compute_probabilities
from tinygpt.generation.speculative import Drafter
from tinygpt.models.layouts import convert_to_stock

PADDING_LENGTHS = [0, 2, 5]


def build_untied_model(**config):
    """Untied embeddings prevent a random model from repeating one token, which would hide errors."""
    return build_random_model(tie_word_embeddings=False, **config)


def build_padding_mask(padding_lengths):
    return (torch.arange(6) >= torch.tensor(padding_lengths)[:, None]).long()


def assert_matches_stock_model(model, ids, **settings):
    assert model.generate(ids, **settings).equal(convert_to_stock(model).generate(ids, **settings))


@pytest.fixture
def decode_spy():
    with mock.patch.object(decode, "decode_tokens", wraps=decode.decode_tokens) as spy:
        yield spy


@pytest.fixture
def step_spy():
    with mock.patch.object(DecodeStep, "run_tokens", autospec=True, side_effect=DecodeStep.run_tokens) as spy:
        yield spy


@pytest.mark.parametrize("config", [{"num_key_value_heads": 2}, GPT2_CONFIG_FIELDS])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(10, 30))},
        {"eos_token_id": list(range(10, 30)), "min_new_tokens": 4},
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2},
    ],
)
def test_left_padded_batch_matches_the_stock_model(config, settings):
    settings = settings | {"attention_mask": build_padding_mask(PADDING_LENGTHS), "max_new_tokens": 12}
    assert_matches_stock_model(build_random_model(**config), make_random_ids(3, 6), pad_token_id=0, **settings)


@pytest.mark.parametrize("position_type", ["rope", "learned", "sinusoidal"])
def test_left_padded_rows_match_unbatched_rows(position_type):
    model = build_random_model(position_embedding_type=position_type)
    ids = make_random_ids(3, 6)
    batch = model.generate(ids, attention_mask=build_padding_mask(PADDING_LENGTHS), max_new_tokens=8, pad_token_id=0)
    for row, padding in enumerate(PADDING_LENGTHS):
        assert model.generate(ids[row, padding:][None], max_new_tokens=8)[0].equal(batch[row, padding:])


def test_large_batch_pads_finished_rows_like_the_stock_loop():
    model = build_random_model(num_key_value_heads=2)
    ids = torch.randint(20, model.config.vocab_size, (70, 4))
    mask = (torch.arange(4) >= torch.randint(3, (70, 1))).long()
    options = {"attention_mask": mask, "max_new_tokens": 24, "eos_token_id": list(range(8)), "pad_token_id": 0}
    expected = model.generate(ids, do_sample=False, return_dict_in_generate=True, **options).sequences
    assert model.generate(ids, do_sample=False, **options).equal(expected)
    assert len((expected == 0).sum(1).unique()) > 5


def test_perfect_draft_is_used_without_forcing(step_spy):
    """The deep model's other blocks have zero weights, so its first block alone is a perfect draft."""
    draft = build_random_model(num_hidden_layers=1)
    model = build_random_model(num_hidden_layers=12)
    ids = make_random_ids(1, 5)
    model.load_state_dict({name: 0 * weight for name, weight in model.state_dict().items()} | draft.state_dict())
    expected = model.generate(ids, max_new_tokens=50)
    step_spy.reset_mock()
    assert model.generate(ids, max_new_tokens=50, assistant_model=draft).equal(expected)
    step_models = [call.args[0].model for call in step_spy.call_args_list]
    assert step_models.count(model) <= 10
    assert step_models.count(model) + step_models.count(draft) == 50  # no draft token was rejected


def test_stock_draft_or_verifier_uses_the_stock_loop(decode_spy):
    model = build_random_model()
    stock_model = convert_to_stock(model)
    ids = make_random_ids(1, 5)
    expected = stock_model.generate(ids, max_new_tokens=9)
    for verifier, draft in ((model, stock_model), (stock_model, model)):
        assert verifier.generate(ids, max_new_tokens=9, assistant_model=draft).equal(expected)
    assert not decode_spy.called


def test_sampling_with_a_draft_has_the_verifier_distribution(decode_spy, monkeypatch):
    monkeypatch.setattr(Drafter, "choose_draft_length", lambda _: 2)
    model = build_random_model()
    draft = build_random_model(num_hidden_layers=1)
    ids = make_random_ids(1, 3)
    sample_count = 700
    expected = compute_probabilities(model(ids).logits[:, -1].detach(), temperature=0.5, top_k=6)[0]
    expected /= expected.sum()
    torch.manual_seed(0)
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 6, "max_new_tokens": 2, "assistant_model": draft}
    tokens = torch.stack([model.generate(ids, **settings)[0, 3] for _ in range(sample_count)])
    frequencies = tokens.bincount(minlength=50) / sample_count
    assert decode_spy.call_count == sample_count
    assert ((frequencies - expected).abs() <= 4 * (expected / sample_count).sqrt()).all()


def test_default_call_samples_within_the_context_without_warnings(text_run):
    model = tinygpt.load(text_run)
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    assert model.generation_config.temperature == 1.0
    assert model.generation_config.do_sample is True
    assert model.generation_config.min_p > 0
    log_records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = log_records.append
    logging.getLogger("transformers").addHandler(handler)
    with warnings.catch_warnings(action="error"):
        inputs = tokenizer("The", return_tensors="pt")
        assert model.generate(**inputs).shape[1] == model.config.max_position_embeddings
        assert model.generate(**inputs, max_new_tokens=3).shape[1] == inputs.input_ids.shape[1] + 3
    logging.getLogger("transformers").removeHandler(handler)
    assert not log_records


def test_streamer_and_stop_strings(text_run):
    model = tinygpt.load(text_run)
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    inputs = tokenizer("The", return_tensors="pt")
    streamer = TextIteratorStreamer(tokenizer)
    full_text = tokenizer.decode(model.generate(**inputs, do_sample=False, streamer=streamer)[0])
    assert "".join(streamer) == full_text
    stop_string = full_text[8:11]
    stopped_ids = model.generate(**inputs, do_sample=False, stop_strings=stop_string, tokenizer=tokenizer)
    stopped_text = tokenizer.decode(stopped_ids[0])
    assert full_text.startswith(stopped_text)
    assert stop_string in stopped_text
    assert len(stopped_text) < len(full_text)


@pytest.mark.parametrize(
    ("settings", "is_supported"),
    [
        ({}, True),
        ({"max_new_tokens": 300}, True),
        ({"prompt_lookup_num_tokens": 4, "repetition_penalty": 1.2, "eos_token_id": 7}, True),
        ({"prefix_allowed_tokens_fn": lambda row, ids: [3, 4, 5]}, True),
        ({"position_ids": torch.tensor([[0, 2, 4, 6, 8]])}, False),
        ({"use_cache": False}, False),
        ({"past_key_values": None}, False),  # replaced by a new cache for each call
    ],
)
def test_only_supported_calls_use_the_fast_loop(decode_spy, settings, is_supported):
    def generate_ids(model):
        arguments = {"max_new_tokens": 20} | settings
        if "past_key_values" in arguments:
            arguments["past_key_values"] = DynamicCache()
        return model.generate(make_random_ids(1, 5), **arguments)

    assert generate_ids(build_random_model()).equal(generate_ids(convert_to_stock(build_random_model())))
    assert decode_spy.called == is_supported


def test_right_padded_batch_matches_the_stock_model():
    settings = {"attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]), "max_new_tokens": 12, "pad_token_id": 0}
    assert_matches_stock_model(build_random_model(), make_random_ids(2, 4), **settings)


def test_empty_input_ids_raise_a_clear_error(text_run):
    model = tinygpt.load(text_run)
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    with pytest.raises(ValueError, match="no tokens"):
        model.generate(**tokenizer("", return_tensors="pt"))
    assert model.generate(max_new_tokens=1).shape == (1, 2)


class ModelSubclass(TinyGPTForCausalLM):
    pass


def test_unsupported_model_uses_the_stock_loop_and_warns_once(decode_spy, capsys):
    hook_calls = []
    hooked_model = build_random_model()
    hooked_model.model.layers[0].mlp.register_forward_hook(lambda *_: hook_calls.append(1))
    eager_attention_model = build_random_model()
    eager_attention_model.set_attn_implementation("eager")
    subclass_model = ModelSubclass(build_random_model().config)
    dropout_model = build_random_model(hidden_dropout=0.1).train()
    decode.log_once.cache_clear()
    for model in (hooked_model, eager_attention_model, subclass_model, dropout_model) * 2:
        model.generate(make_random_ids(1, 5), max_new_tokens=3)
    assert len(hook_calls) == 6
    assert not decode_spy.called
    assert capsys.readouterr().err.count("slower") == 4


def test_fast_loop_runs_custom_modules_and_does_not_modify_the_model(decode_spy):
    class DoubledLinear(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = build_untied_model()
    ids = make_random_ids(2, 5)
    model.model.layers[0].mlp.up_proj = DoubledLinear(32, 64)
    model.model.layers[1].mlp.act_fn = torch.nn.Mish()
    attributes_before = [dict(vars(module)) for module in model.modules()]
    assert model.generate(ids, max_new_tokens=20).equal(model.generate(ids, max_new_tokens=20, use_cache=False))
    assert decode_spy.call_count == 1
    assert attributes_before == [vars(module) for module in model.modules()]


def test_length_criterion_takes_precedence_and_huge_max_length_is_not_allocated(decode_spy):
    model = build_random_model()
    ids = make_random_ids(1, 5)
    for length in (3, 8, 40):
        assert_matches_stock_model(model, ids, max_new_tokens=10, stopping_criteria=[MaxLengthCriteria(length)])
    expected = model.generate(ids, max_new_tokens=1)
    assert model.generate(ids, max_length=10**13, eos_token_id=int(expected[0, -1])).equal(expected)
    assert decode_spy.call_count == 5


class PerRowLengthCriteria(StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids.shape[1] >= 9 + 3 * torch.arange(len(input_ids))


def mask_tokens_by_row(input_ids, scores):
    return scores.masked_fill(torch.arange(50) % 5 == torch.arange(len(input_ids))[:, None], -torch.inf)


class RecordingStreamer(list):
    def put(self, ids):
        self.append(ids.tolist())

    def end(self):
        self.append("end")


GENERATE_OPTIONS = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 14)},
    optional={
        "eos_token_id": st.lists(st.integers(1, 49), min_size=1, max_size=15),
        "pad_token_id": st.just(0),
        "min_new_tokens": st.just(1),
        "repetition_penalty": st.floats(1.1, 2),
        "no_repeat_ngram_size": st.integers(1, 3),
        "bad_words_ids": st.just([[3], [7, 8]]),
        "logits_processor": st.just([mask_tokens_by_row]),
        "stopping_criteria": st.just([PerRowLengthCriteria()]),
    },
)


@given(GENERATE_OPTIONS, st.lists(st.integers(0, 5), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_fast_loop_matches_the_stock_loop(options, padding_lengths, do_sample, is_grouped):
    model = build_untied_model(num_key_value_heads=2 if is_grouped else 4)
    ids = make_random_ids(len(padding_lengths), 6)
    options = options | {"attention_mask": build_padding_mask(padding_lengths)}
    if do_sample:
        options |= {"do_sample": True, "top_k": 1, "temperature": 0.5}
    actual_stream = RecordingStreamer()
    expected_stream = RecordingStreamer()
    with mock.patch.object(decode, "decode_tokens", wraps=decode.decode_tokens) as spy:
        tokens = model.generate(ids, streamer=actual_stream, **options)
    assert tokens.equal(convert_to_stock(model).generate(ids, streamer=expected_stream, **options))
    assert spy.called
    assert actual_stream == expected_stream


@pytest.mark.parametrize("uses_autocast", [False, True])
def test_fast_loop_runs_in_bfloat16(decode_spy, uses_autocast):
    model = build_untied_model().to(torch.float32 if uses_autocast else torch.bfloat16)
    ids = make_random_ids(2, 5)
    with torch.autocast("cpu", enabled=uses_autocast):
        assert model.generate(ids, max_new_tokens=3).equal(model.generate(ids, max_new_tokens=3, use_cache=False))
    assert decode_spy.call_count == 1


def test_finished_rows_are_dropped(step_spy):
    settings = {"logits_processor": [mask_tokens_by_row], "stopping_criteria": [PerRowLengthCriteria()]}
    build_random_model().generate(make_random_ids(3, 6), max_new_tokens=20, eos_token_id=50, pad_token_id=0, **settings)
    assert [len(call.args[1]) for call in step_spy.call_args_list] == [3, 3, 3, 2, 2, 2, 1, 1, 1]


def test_generation_config_is_applied_without_warnings(decode_spy, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model = build_random_model()
    model.generation_config.max_length = 64
    ids = make_random_ids(1, 5)
    config = GenerationConfig(max_new_tokens=7, repetition_penalty=2.0)
    tokens = model.generate(ids, config)
    assert decode_spy.called
    assert not caplog.records
    assert tokens.equal(convert_to_stock(model).generate(ids, config))


def test_fast_loop_uses_updated_weights_and_returns_trainable_ids():
    model = build_random_model()
    ids = make_random_ids(1, 5)
    before = model.generate(ids, max_new_tokens=10)
    model(before, labels=before).loss.backward()
    model.model.layers[0].mlp.down_proj.weight.data.neg_()
    after = model.generate(ids, max_new_tokens=10)
    assert after.equal(convert_to_stock(model).generate(ids, max_new_tokens=10))
    assert not after.equal(before)


@given(st.integers(1, 9), st.sampled_from([3, 256, 258]), st.integers(1, 4), st.booleans())
def test_fast_linear_matches_the_layer_for_any_shape(row_count, out_features, thread_count, has_bias):
    layer = torch.nn.Linear(300, out_features, has_bias)
    x = torch.randn(row_count, 3, 300)[:, -1:]
    with torch.no_grad():
        apply_linear = create_fast_linear(layer, thread_count, pack_after=PACK_AFTER_CALLS)
        for inputs in [x] * PACK_AFTER_CALLS + [x[1:], x[:1]]:
            torch.testing.assert_close(apply_linear(inputs), layer(inputs))


def test_backend_depends_on_the_model_and_on_batching():
    model = build_random_model()
    assert type(selection.select_backend(model)) is selection.EagerBackend
    assert type(selection.select_backend(model, is_batched=True)) is selection.PagedBackend
    with torch.autocast("cpu", torch.bfloat16):
        assert type(selection.select_backend(model, is_batched=True)) is selection.EagerBackend
    assert type(selection.select_backend(model.bfloat16(), is_batched=True)) is selection.EagerBackend
