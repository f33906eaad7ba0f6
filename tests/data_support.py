"""Builders of messages, files, chat templates and tokenizers for the data tests."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

FUNCTION_CALL = {"name": "find", "arguments": {"what": "جو"}}
TOOL_CALL = {"type": "function", "function": FUNCTION_CALL}
TOOL_DEFINITION = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}


def build_user_message(content):
    return {"role": "user", "content": content}


def build_assistant_message(content, **fields):
    return {"role": "assistant", "content": content} | fields


def write_file(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return name


def build_chat_template(question, answer, prompt=""):
    """In `question` and `answer`, @ is a placeholder for the message content."""
    question, answer = (text.replace("@", "{{ m.content }}") for text in (question, answer))
    turn = "{% if m.role == 'user' %}" + question + "{% else %}" + answer + "{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


def build_sentencepiece_tokenizer(is_legacy):
    """Like Llama 2's: a BOS token, and a space before the text or, if `is_legacy`, also after each special token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=list("[]/INST<>s1س\n"))
    backend.train_from_iterator(["a b ab ba aab"] * 3, trainer)
    if is_legacy:
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    text = "{{ bos_token }}" + build_chat_template("[INST] @ [/INST]", " @{{ eos_token }}")
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=text)
