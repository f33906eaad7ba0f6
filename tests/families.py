"""Small random models of other families, with each family's distinctive features enabled."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SHAPE = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 1,
}
GQA_SHAPE = SHAPE | {"num_key_value_heads": 2}
GEMMA_SHAPE = GQA_SHAPE | {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SHAPE_WITHOUT_CONTEXT = {name: SHAPE[name] for name in SHAPE if name != "max_position_embeddings"}
VISION_SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
FAMILIES = {
    "qwen2": GQA_SHAPE,
    "gemma2": GEMMA_SHAPE | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": GEMMA_SHAPE,
    "gemma3": {
        "text_config": GEMMA_SHAPE,
        "vision_config": VISION_SHAPE | {"image_size": 28},
        "mm_tokens_per_image": 1,
    },
    "mistral": GQA_SHAPE | {"sliding_window": 4},
    "phi": SHAPE,
    "phi3": GQA_SHAPE | {"original_max_position_embeddings": 128},
    "olmo2": GQA_SHAPE,
    "gpt_neox": SHAPE,
    "granite": GQA_SHAPE | {"logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "cohere": GQA_SHAPE | {"logit_scale": 0.5},
    "lfm2": GQA_SHAPE | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "mamba": SHAPE_WITHOUT_CONTEXT | {"state_size": 4},
    "qwen3": GEMMA_SHAPE | {"use_sliding_window": True},
    "llama": GQA_SHAPE | {"hidden_act": "gelu"},
    "gpt2": SHAPE | {"scale_attn_by_inverse_layer_idx": True},
}


def build_stock_model(family, **fields):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **FAMILIES.get(family, SHAPE) | fields))
    for parameter in model.parameters():  # zero biases and small weights would mask errors
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def save_stock_model(family, run, directory=None, **fields):
    """Save a random model with the run's tokenizer. Return the directory, and both as transformers loads them."""
    directory = directory or f"./{family}"
    build_stock_model(family, **fields).save_pretrained(directory)
    AutoTokenizer.from_pretrained(run).save_pretrained(directory)
    return directory, AutoModelForCausalLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
