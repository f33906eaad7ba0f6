"""llama.cpp and CTranslate2 on TinyGPT's weights. Each is a function from a prompt's ids to the ids that follow."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from subprocess import PIPE

import torch
from common import BENCHMARKS_DIRECTORY

from tinygpt.console import silence_transformers
from tinygpt.exporters.gguf import write_gguf
from tinygpt.generation.text import DEFAULT_SAMPLING
from tinygpt.models.layouts import convert_to_stock

LLAMA_CPP_FORMATS = ("float32", "float16", "q8_0", "q4_0", "q4_k_m")


def start_server(*command):
    """Start a peer in a subprocess, since two OpenMP pools in one process slow both. Return its request function."""
    server = subprocess.Popen([sys.executable, *map(str, command)], stdin=PIPE, stdout=PIPE, text=True)

    def send_request(**request):
        print(json.dumps(request), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    return send_request


def start_llama_cpp(model, tokenizer, weight_format, flash_attention):
    """Start llama_cpp_server.py and return its request function. llama.cpp's quantizer produces the 4-bit files."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "model.gguf")
        dtype = "float32" if weight_format.startswith("q4") else weight_format
        write_gguf(model, tokenizer, file, dtype, is_chat=False)
        send_request = start_server(
            BENCHMARKS_DIRECTORY / "llama_cpp_server.py",
            file,
            weight_format,
            int(flash_attention),
            torch.get_num_threads(),
        )
        send_request(prompt=[10], count=1)  # wait until it has loaded the file
    return send_request


def start_llama_cpp_variants(model, tokenizer):
    """Start every format with and without flash attention, which is faster only at some shapes."""

    def generate(send_request, prompt, count, is_sampled):
        return send_request(prompt=prompt, count=count, sampling=DEFAULT_SAMPLING if is_sampled else None)

    return {
        ("llama.cpp", weight_format, flash): partial(generate, start_llama_cpp(model, tokenizer, weight_format, flash))
        for weight_format in LLAMA_CPP_FORMATS
        for flash in (False, True)
    }


CTRANSLATE2_SERVER = """
import ctranslate2, json, sys
runner = ctranslate2.Generator(sys.argv[1], intra_threads=int(sys.argv[2]))
for line in sys.stdin:
    print(runner.generate_batch(**json.loads(line))[0].sequences_ids[0], flush=True)
"""


def start_ctranslate2(model, tokenizer, weights):
    """Start CTranslate2. It has no min-p, so it samples with top-k."""
    from ctranslate2.converters import TransformersConverter

    def generate(prompt, count, is_sampled):
        request = {"start_tokens": [tokenizer.convert_ids_to_tokens(prompt)], "include_prompt_in_result": False}
        if is_sampled:
            request |= {"sampling_topk": 50, "sampling_temperature": DEFAULT_SAMPLING["temperature"]}
        return send_request(**request, min_length=count, max_length=count)

    with tempfile.TemporaryDirectory() as directory, silence_transformers():
        convert_to_stock(model).save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        converted = TransformersConverter(directory).convert(f"{directory}/converted", quantization=weights)
        send_request = start_server("-c", CTRANSLATE2_SERVER, converted, torch.get_num_threads())
        generate([10], 1, False)  # wait until it has loaded the files
    return generate


def wrap_generate(model, **settings):
    """Wrap a transformers model in the same interface."""

    def generate(prompt, count, is_sampled):
        sampling = DEFAULT_SAMPLING if is_sampled else {"do_sample": False}
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, **sampling, **settings)
        return ids[0, len(prompt) :].tolist()

    return generate
