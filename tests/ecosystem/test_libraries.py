import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from families import build_stock_model, save_stock_model
from support import make_random_ids
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import tinygpt

pytestmark = pytest.mark.ecosystem
TRAINER_ARGUMENTS = {
    "output_dir": "out",
    "max_steps": 20,
    "learning_rate": 0.01,
    "use_cpu": True,
    "bf16": False,
    "logging_steps": 1,
}
QUESTION = [{"role": "user", "content": "Say cat."}]


def build_answer(text):
    return [{"role": "assistant", "content": text}]


def train_and_get_losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def make_rows():
    return [{"input_ids": ids, "labels": ids} for ids in make_random_ids(8, 16)]


def test_trainer(text_run):
    trainer = Trainer(
        tinygpt.load(text_run),
        TrainingArguments(**TRAINER_ARGUMENTS),
        train_dataset=make_rows(),
        eval_dataset=make_rows(),
    )
    first_loss, *_, last_loss = train_and_get_losses(trainer)
    assert trainer.evaluate()["eval_loss"] < last_loss < first_loss / 2
    trainer.save_model("saved")
    assert tinygpt.load("saved").lm_head.weight.equal(trainer.model.lm_head.weight)


def test_lora_trains_saves_reloads_and_merges(text_run):
    from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model

    model = get_peft_model(tinygpt.load(text_run), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    first_loss, *_, last_loss = train_and_get_losses(
        Trainer(model, TrainingArguments(**TRAINER_ARGUMENTS), train_dataset=make_rows())
    )
    assert last_loss < first_loss - 0.5
    model.eval().save_pretrained("adapter")
    AutoPeftModelForCausalLM.from_pretrained("adapter").merge_and_unload().save_pretrained("merged")
    ids = make_random_ids(1, 8)
    for directory in ("merged", "adapter"):
        assert_close(tinygpt.load(directory)(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
    assert model.generate(input_ids=ids, do_sample=False).equal(tinygpt.load("merged").generate(ids, do_sample=False))


def test_trl_sft(chat_run):
    from trl import SFTConfig, SFTTrainer

    dataset = Dataset.from_list([{"messages": QUESTION + build_answer("It is dog.")}] * 8)
    config = SFTConfig(**TRAINER_ARGUMENTS, assistant_only_loss=True, gradient_checkpointing=True)
    trainer = SFTTrainer(tinygpt.load(chat_run), config, train_dataset=dataset)
    trainer.train()
    trainer.save_model("saved")
    assert tinygpt.chat("saved", greedy=True).reply("Say cat.") == "It is dog."


def test_trl_dpo(chat_run):
    from trl import DPOConfig, DPOTrainer

    dataset = Dataset.from_list(
        [{"prompt": QUESTION, "chosen": build_answer("It is dog."), "rejected": build_answer("It is cat.")}] * 8
    )
    first_loss, *_, last_loss = train_and_get_losses(
        DPOTrainer(tinygpt.load(chat_run), args=DPOConfig(**TRAINER_ARGUMENTS), train_dataset=dataset)
    )
    assert first_loss == pytest.approx(0.693, abs=0.01) and last_loss < 0.3


def test_trl_dpo_adapter_for_another_family_loads(text_run):
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    directory, *_ = save_stock_model("gemma2", text_run, final_logit_softcapping=30.0)
    chosen = build_answer("It is dog.")
    rejected = build_answer("It is cat.")
    dataset = Dataset.from_list([{"prompt": QUESTION, "chosen": chosen, "rejected": rejected}] * 8)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    trainer = DPOTrainer(
        tinygpt.load(directory), args=DPOConfig(**TRAINER_ARGUMENTS), train_dataset=dataset, peft_config=lora
    )
    trainer.train()
    trainer.save_model("adapter")

    def compute_margin(model):
        chosen_loss = tinygpt.eval(model, [{"messages": QUESTION + chosen}])["loss"]
        rejected_loss = tinygpt.eval(model, [{"messages": QUESTION + rejected}])["loss"]
        return rejected_loss - chosen_loss

    assert compute_margin("adapter") > compute_margin(directory) + 0.5


def test_lm_eval_finds_the_context_and_agrees_with_eval(text_run):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    Path("rows.jsonl").write_text(json.dumps({"text": "The value is bound to a name."}))
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    model = HFLM(str(text_run), device="cpu")
    lm_eval_score = lm_eval.simple_evaluate(model, tasks=[task])["results"]["mine"]["bits_per_byte,none"]
    assert model.max_length == 32
    assert lm_eval_score == pytest.approx(tinygpt.eval(text_run, "rows.jsonl")["bits_per_byte"], rel=1e-4)


def test_torch_compile_with_no_graph_break(text_run):
    model = AutoModelForCausalLM.from_pretrained(text_run)
    inputs = AutoTokenizer.from_pretrained(text_run)("The value", return_tensors="pt")
    with torch.no_grad():
        assert_close(torch.compile(model, fullgraph=True)(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=0)


def test_another_family_works_with_torch_compile_and_a_static_cache():
    model = build_stock_model("olmo2", num_hidden_layers=1)
    ids = make_random_ids(1, 4)
    expected = model.generate(ids, max_new_tokens=5)
    model.forward = torch.compile(model.forward)
    assert model.generate(ids, max_new_tokens=5, cache_implementation="static").equal(expected)
