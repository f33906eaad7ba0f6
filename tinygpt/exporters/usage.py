"""The last section of a model card: how to use the model, in each export format."""

from tinygpt.storage.model_files import MODEL_NAME_PLACEHOLDER

USAGE_HEADING = "## Use\n"


def render_python_usage(is_chat: bool, has_own_code: bool) -> str:
    remote_code_argument = ", trust_remote_code=True" if has_own_code else ""
    prompt = '[{"role": "user", "content": "Hello!"}]' if is_chat else '"Your prompt"'
    return f"""{USAGE_HEADING}
```python
from transformers import pipeline

generator = pipeline("text-generation", "{MODEL_NAME_PLACEHOLDER}"{remote_code_argument})
print(generator({prompt}, max_new_tokens=50)[0]["generated_text"])
```
"""


def render_adapter_usage() -> str:
    return f"""{USAGE_HEADING}
```python
from peft import AutoPeftModelForCausalLM
from transformers import GenerationConfig

model = AutoPeftModelForCausalLM.from_pretrained("{MODEL_NAME_PLACEHOLDER}", dtype="float32")
model.generation_config = GenerationConfig.from_pretrained("{MODEL_NAME_PLACEHOLDER}")  # sets the end tokens
```
"""


def render_gguf_usage() -> str:
    return f"{USAGE_HEADING}\n```sh\nllama-server --hf-repo {MODEL_NAME_PLACEHOLDER} --hf-file model.gguf\n```\n"
