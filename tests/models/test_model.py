"""The model and its config, against stock transformers models and closed-form results."""

import itertools
import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from model_support import LLAMA3_ROPE
from support import (
    BLOCK_TINYGPT_IMPORTS,
    GPT2_CONFIG_FIELDS,
    ROOT,
    build_random_model,
    make_random_ids,
    randomize_weights,
    run_python,
)
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache, StaticCache

from modeling_tinygpt import TinyGPTConfig, TinyGPTForCausalLM
from tinygpt import TinyGPTError
from tinygpt.models.layouts import convert_config_from_stock, convert_from_stock, convert_to_stock

SHAPE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
LLAMA_SHAPE = SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2}
STOCK_CONFIGS = [
    ("qwen3", LLAMA_SHAPE | {"head_dim": 16, "tie_word_embeddings": True}),
    ("qwen3", LLAMA_SHAPE | {"head_dim": 8, "attention_bias": True}),
    ("llama", LLAMA_SHAPE | {"rope_parameters": LLAMA3_ROPE}),
    ("llama", LLAMA_SHAPE | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
    ("llama", LLAMA_SHAPE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("gpt2", SHAPE | {"bos_token_id": 0, "eos_token_id": 0}),
    ("gpt2", SHAPE | {"bos_token_id": 0, "eos_token_id": 0, "activation_function": "relu", "n_inner": 40}),
]
ARCHITECTURE_OPTIONS = {
    "position_embedding_type": ("rope", "learned", "sinusoidal"),
    "norm_type": ("rmsnorm", "layernorm"),
    "hidden_act": ("silu", "gelu", "gelu_pytorch_tanh", "relu"),
    "use_qk_norm": (True, False),
    "attention_bias": (False, True),
    "mlp_bias": (False, True),
    "num_key_value_heads": (4, 2),
    "head_dim": (None, 6),
    "tie_word_embeddings": (True, False),
}


@pytest.mark.parametrize(("model_type", "config_fields"), STOCK_CONFIGS)
def test_logits_equal_the_stock_model_in_both_directions(model_type, config_fields):
    stock = randomize_weights(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config_fields)))
    ids = make_random_ids(2, 40)
    converted = convert_from_stock(stock)
    assert_close(converted(ids).logits, stock(ids).logits, atol=1e-4, rtol=0)
    round_tripped = convert_to_stock(converted)
    assert type(round_tripped) is type(stock)
    assert_close(round_tripped.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert_close(round_tripped(ids).logits, stock(ids).logits, atol=1e-4, rtol=0)


@torch.no_grad()
@pytest.mark.slow
def test_every_architecture_is_causal_and_matches_its_cached_pass():
    ids = make_random_ids(1, 6)
    batch = torch.cat((ids, torch.cat((ids[:, :4], (ids[:, 4:] + 1) % 50), dim=1)))
    for values in itertools.product(*ARCHITECTURE_OPTIONS.values()):
        model = build_random_model(num_hidden_layers=1, **dict(zip(ARCHITECTURE_OPTIONS, values, strict=True)))
        logits, changed_logits = model(batch, use_cache=False).logits
        assert_close(logits[:4], changed_logits[:4], atol=1e-5, rtol=0, msg=str(values))
        assert not logits[4].allclose(changed_logits[4])
        cache = DynamicCache()
        parts = [model(part, past_key_values=cache).logits[0] for part in ids.split([3, 2, 1], dim=1)]
        assert_close(torch.cat(parts), logits, atol=1e-4, rtol=0, msg=str(values))


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@pytest.mark.parametrize("argument", ["cache", "past_key_values"])
@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_cached_logits_match_for_each_cache_argument_and_backend(backend, argument, is_static):
    model = build_random_model(num_key_value_heads=2)
    ids = make_random_ids(2, 9)
    expected = model(ids).logits
    model.set_attn_implementation(backend)
    cache = StaticCache(model.config, max_cache_len=16) if is_static else DynamicCache()
    parts = [model(part, **{argument: cache}).logits for part in ids.split([4, 1, 3, 1], dim=1)]
    assert_close(torch.cat(parts, dim=1), expected, atol=1e-4, rtol=0)


def test_sinusoids_match_their_formula():
    model = build_random_model(position_embedding_type="sinusoidal")
    position_embeddings = model(inputs_embeds=torch.zeros(1, 20, 32), output_hidden_states=True).hidden_states[0][0]
    expected = [
        [(math.cos if i % 2 else math.sin)(position / 10_000 ** (i // 2 * 2 / 32)) for i in range(32)]
        for position in range(20)
    ]
    assert_close(position_embeddings, torch.tensor(expected))


def test_loss_shifts_labels_once_and_skips_padding():
    model = build_random_model()
    ids = make_random_ids(2, 8)
    labels = ids.masked_fill(torch.arange(8) >= 6, -100)
    output = model(ids, labels=labels)
    assert_close(output.loss, F.cross_entropy(output.logits[:, :5].flatten(0, 1), ids[:, 1:6].flatten()))


@pytest.mark.parametrize(
    "loss_kwargs", [{}, {"num_items_in_batch": torch.tensor(40)}, {"shift_labels": make_random_ids(2, 8)}]
)
def test_loss_matches_transformers_and_can_be_replaced(loss_kwargs):
    model = build_random_model()
    ids = make_random_ids(2, 8)
    assert_close(
        model(ids, labels=ids, **loss_kwargs).loss, convert_to_stock(model)(ids, labels=ids, **loss_kwargs).loss
    )
    model.loss_function = lambda *_, **__: torch.tensor(7.0)
    assert model(ids, labels=ids).loss == 7


@pytest.mark.parametrize(("config_fields", "std"), [({}, 0.7 / 8), ({"initializer_range": 0.01}, 0.01)])
def test_initialisation_scales_with_width_and_zeroes_output_projections(config_fields, std):
    torch.manual_seed(0)
    config = TinyGPTConfig(hidden_size=64, tie_word_embeddings=False, mlp_bias=True, **config_fields)
    for name, weight in TinyGPTForCausalLM(config).named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "bias")):
            assert not weight.any(), name
        elif "norm" in name:
            assert (weight == 1).all(), name
        else:
            assert weight.std().item() == pytest.approx(std, rel=0.05), name


def test_loading_initialises_only_the_missing_weights():
    model = build_random_model()
    missing_name = "model.layers.0.mlp.down_proj.weight"
    model.save_pretrained(
        "saved", state_dict={name: weight for name, weight in model.state_dict().items() if name != missing_name}
    )
    expected = model.state_dict() | {missing_name: torch.zeros(32, 64)}
    assert_close(AutoModelForCausalLM.from_pretrained("saved").state_dict(), expected, atol=0, rtol=0)


def test_checkpoint_includes_two_short_code_files():
    build_random_model().save_pretrained("saved")
    files = sorted(Path("saved").glob("*.py"))
    assert [file.name for file in files] == ["configuration_tinygpt.py", "modeling_tinygpt.py"]
    assert sum(len(file.read_text().splitlines()) for file in files) <= 500


STANDALONE_TRAINING_SCRIPT = """
import json, logging, torch, transformers
from unittest import mock
from modeling_mine import TinyGPTConfig, TinyGPTForCausalLM

torch.manual_seed(0)
shape = {"vocab_size": 20, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
rows = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(32)[:, None] + torch.arange(8)) % 20]
settings = {"max_steps": 30, "learning_rate": 1e-2, "logging_steps": 1, "gradient_accumulation_steps": 2}
arguments = transformers.TrainingArguments("out", use_cpu=True, save_strategy="no", **settings)
trainer = transformers.Trainer(model := TinyGPTForCausalLM(TinyGPTConfig(**shape)), arguments, train_dataset=rows)
trainer.train()
model.generation_config.max_length = 256
model.save_pretrained("saved")

loaded = transformers.AutoModelForCausalLM.from_pretrained("saved", trust_remote_code=True)
logging.getLogger("transformers").addHandler(handler := mock.Mock(level=logging.WARNING))
tokens = loaded.generate(torch.tensor([[3]]), max_new_tokens=4)[0].tolist()
with mock.patch.object(transformers.PreTrainedModel, "push_to_hub") as push:
    loaded.push_to_hub("me/mine")
losses = [entry["loss"] for entry in trainer.state.log_history[:30]]
activation, private = type(loaded.model.layers[0].mlp.act_fn).__name__, push.call_args.kwargs["private"]
print(json.dumps([losses[0], losses[-1], tokens, activation, private, handler.handle.call_count]))
"""


@pytest.mark.slow
def test_edited_copy_trains_under_trainer_and_reloads_without_tinygpt():
    for name in ("configuration", "modeling"):
        source = (ROOT / f"{name}_tinygpt.py").read_text().replace("configuration_tinygpt", "configuration_mine")
        source = source.replace('model_type = "tinygpt"', 'model_type = "mine"')
        Path(f"{name}_mine.py").write_text(source.replace("ACT2FN[config.hidden_act]", "nn.Mish()"))
    stdout, _ = run_python("-c", BLOCK_TINYGPT_IMPORTS + STANDALONE_TRAINING_SCRIPT)
    first_loss, last_loss, *rest = json.loads(stdout.splitlines()[-1])
    assert first_loss < math.log(20) + 1.5 and last_loss < 0.5
    assert rest == [[3, 4, 5, 6, 7], "Mish", True, 0]
    assert {file.name for file in Path("saved").glob("*.py")} == {"configuration_mine.py", "modeling_mine.py"}
    assert json.loads(Path("saved/config.json").read_text())["auto_map"] == {
        "AutoConfig": "configuration_mine.TinyGPTConfig",
        "AutoModel": "modeling_mine.TinyGPTModel",
        "AutoModelForCausalLM": "modeling_mine.TinyGPTForCausalLM",
    }


def test_attentions_hidden_states_and_inputs_embeds():
    model = build_random_model()
    ids = make_random_ids(2, 7)
    output = model(ids, output_attentions=True, output_hidden_states=True)
    attentions = torch.stack(output.attentions)
    assert attentions.shape == (2, 2, 4, 7, 7) and len(output.hidden_states) == 3
    assert attentions.triu(1).count_nonzero() == 0
    assert_close(attentions.sum(-1), torch.ones(2, 2, 4, 7))
    assert_close(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, output.logits, atol=1e-4, rtol=0)


def test_packed_documents_do_not_attend_to_each_other():
    model = build_random_model()
    ids = make_random_ids(1, 9)
    packed = model(ids, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), use_cache=False).logits
    assert_close(packed[:, 4:], model(ids[:, 4:]).logits, atol=1e-4, rtol=0)


def test_gradient_checkpointing_gives_the_same_gradients():
    reference = build_random_model().train()
    checkpointed = build_random_model().train()
    ids = make_random_ids(2, 8)
    checkpointed.activation_checkpointing_enable()
    calls = []
    checkpointed.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    for model in (reference, checkpointed):
        model(ids, labels=ids).loss.backward()
    assert len(calls) == 2
    assert_close(
        [weight.grad for weight in checkpointed.parameters()], [weight.grad for weight in reference.parameters()]
    )


def test_resizing_keeps_the_tie_and_the_old_logits():
    model = build_random_model()
    ids = make_random_ids(1, 5)
    original_logits = model(ids).logits
    model.resize_token_embeddings(60)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(model(ids).logits[..., :50], original_logits)


@pytest.mark.parametrize(
    "config_fields", [{}, GPT2_CONFIG_FIELDS, {"position_embedding_type": "sinusoidal"}, {"tie_word_embeddings": False}]
)
def test_save_and_load_round_trip(config_fields):
    model = build_random_model(**config_fields)
    ids = make_random_ids(2, 8)
    model.save_pretrained("saved")
    loaded = AutoModelForCausalLM.from_pretrained("saved")
    assert loaded(ids).logits.equal(model(ids).logits)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == model.config.tie_word_embeddings
    assert AutoModel.from_pretrained("saved")(ids).last_hidden_state.equal(model.model(ids).last_hidden_state)


@pytest.mark.slow
def test_compiles_with_no_graph_break():
    model = build_random_model()
    ids = make_random_ids(2, 8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(ids, labels=ids, use_cache=False).loss, model(ids, labels=ids).loss)
    assert_close(compiled(ids, attention_mask=torch.ones_like(ids)).logits, model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config_fields", "reason"),
    [
        ({"hidden_size": 30}, "multiple of num_attention_heads"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"head_dim": 7}, "must be even"),
        ({"num_hidden_layers": 0}, "at least 1"),
        ({"num_attention_heads": 0}, "at least 1"),
        ({"norm_type": "batchnorm"}, "one of rmsnorm"),
        ({"hidden_dropout": 1.0}, "below 1"),
    ],
)
def test_invalid_config_is_rejected(config_fields, reason):
    with pytest.raises(ValueError, match=reason):
        TinyGPTConfig(**config_fields)


@pytest.mark.parametrize(
    ("model_type", "config_fields", "name"),
    [
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 0}, "sliding-window"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_unconvertible_config_error_names_the_field(model_type, config_fields, name):
    with pytest.raises(TinyGPTError, match=name):
        convert_config_from_stock(AutoConfig.for_model(model_type, **config_fields))
