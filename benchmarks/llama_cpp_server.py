"""llama.cpp through its C interface, with its own sampler, so that Python does minimal work. peers.py starts it.

python benchmarks/llama_cpp_server.py FILE FORMAT FLASH_ATTENTION THREADS
"""

import json
import sys

import llama_cpp as api
import numpy as np


def quantize_file(file, weight_format):
    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{weight_format.upper()}")
    if api.llama_model_quantize(file.encode(), f"{file}.{weight_format}".encode(), settings):
        raise RuntimeError("llama.cpp could not quantize")
    return f"{file}.{weight_format}"


def generate_ids(prompt, count, sampling=None):
    context = runner.ctx
    sampler = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    if sampling:
        api.llama_sampler_chain_add(sampler, api.llama_sampler_init_temp(sampling["temperature"]))
        api.llama_sampler_chain_add(sampler, api.llama_sampler_init_min_p(sampling["min_p"], 1))
    api.llama_sampler_chain_add(
        sampler, api.llama_sampler_init_dist(0) if sampling else api.llama_sampler_init_greedy()
    )
    api.llama_memory_clear(api.llama_get_memory(context), False)
    pending_ids = (api.llama_token * len(prompt))(*prompt)
    output_ids = []
    for _ in range(count):
        if api.llama_decode(context, api.llama_batch_get_one(pending_ids, 1 if output_ids else len(prompt))):
            raise RuntimeError("llama.cpp could not decode")
        pending_ids[0] = api.llama_sampler_sample(sampler, context, -1)
        output_ids.append(pending_ids[0])
    api.llama_sampler_free(sampler)
    return output_ids


def compute_loss(windows):
    """Return the sum of each window's mean loss, from its third token on, as quantisation.py does for TinyGPT."""
    total = 0.0
    for ids in windows:
        runner.reset()
        runner.eval(ids[:-1])
        log_probabilities = runner.logits_to_logprobs(runner.scores[1 : len(ids) - 1])
        total -= float(log_probabilities[np.arange(len(ids) - 2), ids[2:]].mean())
    return total


file, weight_format, flash_attention, threads = sys.argv[1:]
settings = {"flash_attn": flash_attention == "1", "verbose": False}
settings |= dict.fromkeys(("n_threads", "n_threads_batch"), int(threads))
discard_log = api.llama_log_callback(lambda *_: None)
api.llama_log_set(discard_log, None)
if weight_format.startswith("q4"):
    file = quantize_file(file, weight_format)
runner = api.Llama(file, n_ctx=256, logits_all=True, **settings)
for line in sys.stdin:
    request = json.loads(line)
    handle_request = compute_loss if "windows" in request else generate_ids
    print(json.dumps(handle_request(**request)), flush=True)
