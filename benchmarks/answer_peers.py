"""llama.cpp and stock transformers answering a file of prompts greedily, each as a whole program. See answers.py.

python benchmarks/answer_peers.py PEER MODEL PROMPTS.json MAX_NEW_TOKENS SETTINGS_AS_JSON

The prompts come with the chat template already applied, so the peers' times exclude that step.
"""

import ctypes
import json
import os
import sys
from itertools import batched
from pathlib import Path

import numpy as np
lazy import llama_cpp as api
lazy from transformers import AutoModelForCausalLM, AutoTokenizer

THREAD_COUNT = int(os.environ.get("OMP_NUM_THREADS", 2))


def generate_with_transformers(model_directory, prompts, max_new_tokens, batch_size):
    """Generate in batches of `batch_size` prompts of similar length."""
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(model_directory, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    answers = {}
    lengths = list(map(len, tokenizer(prompts).input_ids))
    for batch in batched(sorted(range(len(prompts)), key=lengths.__getitem__), batch_size, strict=False):
        inputs = tokenizer([prompts[index] for index in batch], padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)[:, inputs.input_ids.shape[1] :]
        answers.update(zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
    return [answers[index] for index in range(len(prompts))]


def generate_with_llama_cpp(file, prompts, max_new_tokens, slots, unified, flash):
    """Continuous batching through the C interface, as in llama.cpp's server: a free slot takes the next prompt."""
    llama_model = api.llama_model_load_from_file(file.encode(), api.llama_model_default_params())
    vocab = api.llama_model_get_vocab(llama_model)
    buffer = (api.llama_token * 4096)()
    vocab_size = api.llama_vocab_n_tokens(vocab)
    queue = []
    for index, text in enumerate(prompt.encode() for prompt in prompts):
        queue.append((index, buffer[: api.llama_tokenize(vocab, text, len(text), buffer, len(buffer), False, True)]))
    queue.sort(key=lambda request: len(request[1]))
    eos_ids = {token for token in range(vocab_size) if api.llama_vocab_is_eog(vocab, token)}

    settings = api.llama_context_default_params()
    max_prompt_length = len(queue[-1][1])
    settings.n_seq_max = slots
    settings.n_batch = max(slots * max_prompt_length, 512)
    settings.kv_unified = unified
    settings.n_ctx = slots * (max_prompt_length + max_new_tokens)
    settings.flash_attn_type = flash
    settings.n_threads = settings.n_threads_batch = THREAD_COUNT
    context = api.llama_init_from_model(llama_model, settings)
    batch = api.llama_batch_init(settings.n_batch, 0, 1)
    memory = api.llama_get_memory(context)
    slot_ids = np.arange(slots, dtype=np.int32)
    # NumPy views of the batch, so that Python does minimal work per token.
    batch_tokens, batch_positions, sequence_counts, logits_mask, slot_pointers = (
        np.ctypeslib.as_array(pointer, (settings.n_batch,))
        for pointer in (
            batch.token,
            batch.pos,
            batch.n_seq_id,
            batch.logits,
            ctypes.cast(batch.seq_id, ctypes.POINTER(ctypes.c_uint64)),
        )
    )
    sequence_counts[:] = 1

    output_ids = [[] for _ in prompts]
    active = [None] * slots  # per slot: the row index, the position and the pending token ids
    while queue or any(active):
        tokens = []
        positions = []
        token_slots = []
        last_indices = []
        for slot in range(slots):
            if not active[slot] and queue:
                row, ids = queue.pop()
                active[slot] = row, 0, ids
            if active[slot]:
                _, start, ids = active[slot]
                tokens += ids
                positions += range(start, start + len(ids))
                token_slots += [slot] * len(ids)
                last_indices.append(len(tokens) - 1)
        count = len(tokens)
        batch.n_tokens = count
        batch_tokens[:count] = tokens
        batch_positions[:count] = positions
        slot_pointers[:count] = slot_ids.ctypes.data + slot_ids.itemsize * np.array(token_slots)
        logits_mask[:count] = 0
        logits_mask[last_indices] = 1
        if api.llama_decode(context, batch):
            raise RuntimeError("llama.cpp could not decode")
        logits = np.ctypeslib.as_array(api.llama_get_logits(context), (len(last_indices), vocab_size))
        for token_index, token in zip(last_indices, logits.argmax(axis=1).tolist(), strict=True):
            slot = token_slots[token_index]
            row = active[slot][0]
            if token not in eos_ids:
                output_ids[row].append(token)
            active[slot] = row, positions[token_index] + 1, [token]
            if token in eos_ids or len(output_ids[row]) == max_new_tokens:
                active[slot] = None
                api.llama_memory_seq_rm(memory, slot, -1, -1)

    text = ctypes.create_string_buffer(2**14)
    answers = []
    for ids in output_ids:
        size = api.llama_detokenize(vocab, (api.llama_token * len(ids))(*ids), len(ids), text, len(text), False, False)
        answers.append(text[:size].decode(errors="ignore"))
    return answers


if __name__ == "__main__":
    peer, model, prompts_file, max_new_tokens, settings = sys.argv[1:]
    generate_answers = {"stock": generate_with_transformers, "llama.cpp": generate_with_llama_cpp}[peer]
    prompts = json.loads(Path(prompts_file).read_text())
    print(json.dumps(generate_answers(model, prompts, int(max_new_tokens), **json.loads(settings))))
