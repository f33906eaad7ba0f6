"""Compare the attention masks of a decoder-only, an encoder-only and an encoder-decoder model.

python examples/tour/7_three_families.py MODEL [--bert HooshvareLab/bert-base-parsbert-uncased] [--t5 NAME]
"""

import argparse

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

import tinygpt

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--bert", default="google-bert/bert-base-multilingual-cased")
parser.add_argument("--t5", default="google-t5/t5-small")
arguments = parser.parse_args()
torch.set_grad_enabled(False)


def tokenize_text(model_name, text):
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    return tokenizer, tokenizer(text.format(mask=tokenizer.mask_token or ""), return_tensors="pt").input_ids


# A decoder has a causal mask, so it can generate autoregressively.
print("Decoder:", tinygpt.generate(arguments.model, "The old man looked at the", max_new_tokens=12, seed=0))
_, ids = tokenize_text(arguments.model, "The old man looked at the")
decoder_output = tinygpt.load(arguments.model)(ids, output_attentions=True)

# An encoder is bidirectional, so it can predict a masked token: "The capital of Iran is the city of [MASK]."
tokenizer, ids = tokenize_text(arguments.bert, "پایتخت ایران شهر {mask} است.")
model = AutoModelForMaskedLM.from_pretrained(arguments.bert, attn_implementation="eager")
bert_output = model(ids, output_attentions=True)
word = tokenizer.decode(bert_output.logits[ids == tokenizer.mask_token_id].argmax(dim=-1))
print("Encoder:", f"پایتخت ایران شهر [{word}] است.")

# An encoder-decoder encodes the input bidirectionally, and generates the output with cross-attention to it.
tokenizer, ids = tokenize_text(arguments.t5, "translate English to German: The house is small.")
model = AutoModelForSeq2SeqLM.from_pretrained(arguments.t5, attn_implementation="eager")
generated_ids = model.generate(ids, max_new_tokens=12)
print("Encoder-decoder:", tokenizer.decode(generated_ids[0], skip_special_tokens=True))
t5_output = model(ids, decoder_input_ids=generated_ids, output_attentions=True)

figure = Figure(figsize=(12, 2.8), layout="constrained")
PANELS = {
    "our decoder": decoder_output.attentions,
    "BERT": bert_output.attentions,
    "T5: encoder": t5_output.encoder_attentions,
    "T5: decoder": t5_output.decoder_attentions,
    "T5: across": t5_output.cross_attentions,
}
for axes, (title, layer_weights) in zip(figure.subplots(1, 5), PANELS.items(), strict=True):
    attention_mask = torch.cat(layer_weights).sum(dim=(0, 1)) > 0  # a masked position has weight 0 in every head
    axes.pcolormesh(attention_mask, cmap="Blues", vmin=0, vmax=1.4, edgecolors="white")
    axes.set(title=title, aspect="equal", xticks=[], yticks=[], ylim=(len(attention_mask), 0))
figure.savefig("three_families.png", dpi=80)
