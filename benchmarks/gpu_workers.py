"""The processes that gpu.py times. They use only TinyGPT's public functions, so they also run on an earlier release.

python benchmarks/gpu_workers.py FUNCTION ARGUMENTS_AS_JSON
"""

import json
import statistics
import sys
import tempfile
import time
from itertools import batched
from pathlib import Path

import torch
lazy from datasets import Dataset
lazy from peft import LoraConfig
lazy from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
lazy from trl import SFTConfig, SFTTrainer

import tinygpt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
PEER_TEMPLATE = (
    "{% for m in messages %}{{ m.role + ':\\n' + m.content + (eos_token if m.role == 'assistant' else '\\n') }}"
    "{% endfor %}{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)
STOCK_BATCH_SIZE = 2048
NEW_TOKEN_COUNT = 200


def read_rows(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def get_peak_gpu_gb():
    return torch.cuda.max_memory_reserved() / 1e9 if DEVICE == "cuda" else 0.0


def measure_seconds(function):
    start = time.perf_counter()
    function()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def train_all(runs):
    """`training_seconds` runs from the end of the plan to the last step, with evaluations and graph captures."""
    tinygpt.train([{"text": f"Dry run {index} performs the imports."} for index in range(100)], steps=1, dry_run=True)
    results = []
    for data, options in runs:
        test_file = options.pop("test_file", None)
        run = tinygpt.train(data, **options)
        preparation_seconds = run.seconds - (time.time() - (run.folder / "tokenizer.json").stat().st_mtime)
        results.append(
            {
                "directory": str(run.folder),
                "steps": run.steps,
                "training_seconds": read_rows(run.folder / "metrics.jsonl")[-1]["seconds"] - preparation_seconds,
                "gpu_gb": get_peak_gpu_gb(),
                "bits_per_byte": tinygpt.eval(run, test_file)["bits_per_byte"] if test_file else None,
            }
        )
    return results


def save_random_model(shape, tokenizer_name, directory):
    fields = dict(zip(SHAPE_FIELDS, shape[1:], strict=True))
    config = AutoConfig.for_model(shape[0], **fields, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(directory)
    AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(directory)


def train_with_trl(data, base, batch_size, step_count):
    """TRL's fastest settings without the flash-attn package: bf16, rows grouped by length, no recomputation."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = PEER_TEMPLATE
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{row['instruction']}\n\n{row['context']}".strip()}],
            "completion": [{"role": "assistant", "content": row["response"]}],
        }
        for row in read_rows(data)
    ]
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length
    with tempfile.TemporaryDirectory() as directory:
        settings = SFTConfig(
            directory,
            use_cpu=DEVICE == "cpu",
            bf16=DEVICE == "cuda",
            gradient_checkpointing=False,
            per_device_train_batch_size=batch_size,
            train_sampling_strategy="group_by_length",
            max_length=2048,
            max_steps=step_count,
            optim="adamw_torch_fused",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        trainer = SFTTrainer(
            AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16"),
            settings,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
        )
        seconds = measure_seconds(trainer.train)
        trainer.save_model(directory)
    return {"training_seconds": seconds, "gpu_gb": get_peak_gpu_gb()}


def time_one_prompt(run_directory):
    with tempfile.TemporaryDirectory() as directory:
        stock = AutoModelForCausalLM.from_pretrained(
            tinygpt.export(run_directory, to="transformers", out=f"{directory}/stock")
        )
        models = {"stock": stock.to(DEVICE), "ours": tinygpt.optimize(tinygpt.load(run_directory, device=DEVICE))}
        input_ids = torch.arange(300, 316, device=DEVICE)[None]
        settings = {"max_new_tokens": NEW_TOKEN_COUNT, "do_sample": False, "eos_token_id": None}

        def measure(model):
            return statistics.median(measure_seconds(lambda: model.generate(input_ids, **settings)) for _ in range(3))

        return {name: measure(model) for name, model in models.items()}


def time_prompts(run_directory, prompts_file):
    model = tinygpt.load(run_directory, device=DEVICE)
    prompts = [row["prompt"] for row in read_rows(prompts_file)]
    tinygpt.generate(model, prompts[:2], max_new_tokens=2)
    return measure_seconds(lambda: tinygpt.generate(model, prompts, max_new_tokens=64))


def answer_with_stock(directory, prompts_file):
    """Greedy answers from stock `generate`, in batches of similar length."""
    model = AutoModelForCausalLM.from_pretrained(directory).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(directory, padding_side="left")
    chats = [[{"role": "user", "content": row["prompt"]}] for row in read_rows(prompts_file)]
    answers = {}

    def answer_all():
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        for indices in batched(order, STOCK_BATCH_SIZE, strict=False):
            inputs = tokenizer([prompts[index] for index in indices], padding=True, return_tensors="pt").to(DEVICE)
            ids = model.generate(**inputs, max_new_tokens=64, do_sample=False)[:, inputs.input_ids.shape[1] :]
            answers.update(zip(indices, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))

    model.generate(torch.ones(1, 2, dtype=torch.long, device=DEVICE), max_new_tokens=2)
    seconds = measure_seconds(answer_all)
    return {"seconds": seconds, "answers": [answers[index] for index in range(len(chats))]}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
