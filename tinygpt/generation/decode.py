"""The decode loop. Batches call it directly, and `model.generate` through transformers' `custom_generate` argument.

In the second case transformers still parses the arguments and builds the logits processors and stopping criteria.
Calls that this loop does not support use transformers' loop.
"""

import sys
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, PreTrainedModel, StopStringCriteria

from modeling_tinygpt import TinyGPTAttention, TinyGPTBlock, TinyGPTForCausalLM, TinyGPTModel
from tinygpt.console import log_message
from tinygpt.devices import disable_cudnn_attention
from tinygpt.generation.backends.eager import DecodeStep
from tinygpt.generation.backends.fast_forward import list_modules
from tinygpt.generation.backends.selection import select_backend
from tinygpt.generation.sampling import Sampler
from tinygpt.generation.speculative import Drafter, LookupDrafter, ModelDrafter, verify_draft_token
from tinygpt.models.hooks import has_modified_forward

# The arguments that this loop supports, in addition to the fields of a generation config.
SUPPORTED_ARGUMENTS = {
    *("input_ids", "attention_mask", "tokenizer", "streamer", "assistant_model"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
}
# The fields that request another kind of search, cache or output.
UNSUPPORTED_SETTINGS = (
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "token_healing", "return_dict_in_generate"),
    *("cache_implementation", "prefill_chunk_size", "is_assistant"),
    *("assistant_early_exit", "assistant_ensemble_weight", "use_mtp", "speculation_type"),
)
MIN_OUTPUT_GROWTH = 256  # tokens
DEFAULT_LOOKUP_NGRAM_SIZE = 2
log_once = cache(log_message)


@torch.inference_mode()
def decode_tokens(
    step: DecodeStep,
    sampler: Sampler,
    prompt_ids: Tensor,
    criteria: list,
    pad_token_id: int | None,
    streamer: Any = None,
    drafter: Drafter | None = None,
) -> Tensor:
    """Return `prompt_ids` followed by the generated tokens: one per step or, with a `drafter`, several."""
    max_length, eos_ids, other_criteria = _split_criteria(criteria)
    ids = prompt_ids.long()
    batch_size, length = ids.shape
    max_length = max(max_length, length + 1)  # as in transformers, there is at least one new token
    finished_rows: set[int] = set()
    idle_rows: list[int] = []  # finished, but not yet dropped
    computed_rows = None  # `step.rows` as a tensor, once a row has been dropped
    while length < max_length and len(finished_rows) < batch_size:
        draft_length = min(drafter.choose_draft_length(), max_length - length - 1) if drafter else 0
        if length + draft_length >= ids.shape[1]:  # grown on demand, since max_length may be huge
            ids = F.pad(ids, (0, length + draft_length + MIN_OUTPUT_GROWTH), value=pad_token_id).contiguous()
        draft_scores = drafter.propose_tokens(ids, length, draft_length) if drafter else []
        draft_length = len(draft_scores)
        logits = step(ids, length + draft_length, draft_length + 1)  # (draft_length + 1, rows, vocabulary)

        for accepted_count in range(draft_length + 1):
            scores = sampler.compute_scores(logits[accepted_count], ids, length, computed_rows)
            column = ids.select(1, length)
            if accepted_count < draft_length:
                tokens = verify_draft_token(sampler, scores, column, draft_scores[accepted_count])
                is_accepted = tokens.equal(column)
            else:
                tokens = sampler.choose_tokens(scores)
                is_accepted = False
            if computed_rows is None:
                column.copy_(tokens)
            else:
                column[computed_rows] = tokens
            if idle_rows and pad_token_id is not None:
                column[idle_rows] = pad_token_id
            length += 1
            if streamer is not None:
                streamer.put(column.cpu().clone())
            if eos_ids:
                row_tokens = zip(step.rows, tokens.tolist(), strict=True)
                finished_rows.update(row for row, token in row_tokens if token in eos_ids)
            for criterion in other_criteria:
                should_stop = torch.as_tensor(criterion(ids[:, :length], None)).expand(batch_size)
                finished_rows.update(should_stop.nonzero()[:, 0].tolist())
            if not is_accepted or finished_rows:
                break

        if drafter:
            step.cache.crop(length - 1)  # discard the rejected draft tokens
            drafter.record_round(accepted_count, draft_length, length)
        if finished_rows and pad_token_id is not None and batch_size - len(step.rows) < len(finished_rows) < batch_size:
            idle_rows = [row for row in step.rows if row in finished_rows]
            active_count = batch_size - len(finished_rows)
            multiple = step.row_count_multiple
            kept_idle_count = -active_count % multiple if active_count > multiple else 0
            if dropped_rows := set(idle_rows[kept_idle_count:]):
                step.drop_rows(dropped_rows)  # their remaining ids are already padding
                idle_rows = idle_rows[:kept_idle_count]
                computed_rows = torch.tensor(step.rows, device=ids.device)

    if streamer is not None:
        streamer.end()
    return ids[:, :length]


def _split_criteria(criteria: list) -> tuple[int, set[int], list]:
    """Return the maximum length, the EOS ids and the other criteria. The first two are faster to check in Python."""
    max_length = sys.maxsize
    eos_ids: set[int] = set()
    other_criteria = []
    for criterion in criteria:
        if type(criterion) is MaxLengthCriteria:
            max_length = min(max_length, criterion.max_length)
        elif type(criterion) is EosTokenCriteria:
            eos_ids.update(criterion.eos_token_id.flatten().tolist())
        else:
            other_criteria.append(criterion)
    return max_length, eos_ids, other_criteria


def run_custom_generate(
    draft: TinyGPTForCausalLM | None,
    streamer: Any,
    model: TinyGPTForCausalLM,
    input_ids: Tensor,
    logits_processor: list,
    stopping_criteria: list,
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> Tensor:
    """Run `decode_tokens`. With `draft` and `streamer` bound, this is transformers' `custom_generate` argument."""
    if not input_ids.shape[1]:
        raise ValueError("The prompt has no tokens. For unconditional generation, call generate() without input_ids.")
    config = generation_config
    prompt_ids = input_ids.to(model.device)
    mask = model_kwargs.get("attention_mask")
    mask = torch.ones_like(prompt_ids) if mask is None else mask.to(model.device)
    step = select_backend(model).create_step(mask)
    sampler = Sampler(logits_processor, config.do_sample)
    drafter: Drafter | None = None
    if config.prompt_lookup_num_tokens is not None:
        max_ngram_size = config.max_matching_ngram_size or DEFAULT_LOOKUP_NGRAM_SIZE
        drafter = LookupDrafter(step, config.prompt_lookup_num_tokens, max_ngram_size)
    elif draft is not None:
        drafter = ModelDrafter(step, select_backend(draft).create_step(mask), sampler)

    pad_token_id = _get_pad_token_id(config, stopping_criteria)
    with disable_cudnn_attention(prompt_ids.is_cuda):
        ids = decode_tokens(step, sampler, prompt_ids, stopping_criteria, pad_token_id, streamer, drafter)
    return ids.to(input_ids.device, copy=True)  # a copy made outside inference mode can be used for training


def _get_pad_token_id(config: GenerationConfig, criteria: list) -> int | None:
    """Return None if there is no EOS token. As in transformers, a finished row is then not padded."""
    eos_ids = [criterion.eos_token_id for criterion in criteria if hasattr(criterion, "eos_token_id")]
    if not eos_ids:
        return None
    return int(torch.as_tensor(eos_ids[0]).flatten()[0] if config.pad_token_id is None else config.pad_token_id)


def use_fast_loop(model: TinyGPTForCausalLM, inputs: Tensor | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with which `generate` runs `decode_tokens`, or `kwargs` if the call is unsupported."""
    defaults = vars(model.generation_config)
    settings = defaults | kwargs
    input_ids = kwargs.get("input_ids") if inputs is None else inputs
    passed_names = {name for name, value in kwargs.items() if value is not None and value is not False}
    draft = kwargs.get("assistant_model")
    row_count = 1 if input_ids is None else len(input_ids)
    is_speculative = draft is not None or settings["prompt_lookup_num_tokens"] is not None
    if (
        not passed_names <= SUPPORTED_ARGUMENTS | defaults.keys()
        or any(settings.get(name) for name in UNSUPPORTED_SETTINGS)
        or (settings["num_beams"] or 1) > 1
        or settings["use_cache"] is False
        or (is_speculative and row_count * (settings["num_return_sequences"] or 1) > 1)
        or (settings["stop_strings"] and "tokenizer" not in passed_names)  # transformers reports the missing tokenizer
    ):
        return kwargs
    reason = (
        find_unsupported_feature(model)
        or _find_unsupported_draft_feature(draft, model)
        or _find_unsupported_padding(input_ids, settings)
    )
    if reason:
        log_once(f"generate() uses transformers' own loop, which is slower, because {reason}.")
        return kwargs

    # transformers passes neither the streamer, the draft nor the tokenizer to a custom loop, which has its own cache.
    loop = partial(run_custom_generate, draft, kwargs.get("streamer"))
    kwargs = kwargs | {"custom_generate": loop, "assistant_model": None, "use_cache": False}
    if settings["stop_strings"]:
        criterion = StopStringCriteria(kwargs["tokenizer"], settings["stop_strings"])
        kwargs |= {"stop_strings": None, "stopping_criteria": [criterion, *(kwargs.get("stopping_criteria") or ())]}
    return kwargs


def find_unsupported_feature(model: PreTrainedModel) -> str | None:
    """Return why `decode_tokens` cannot run `model`, or None if it can.

    The KV cache and its masks support only TinyGPT's attention, and `create_fast_forward` would skip hooks.
    """
    if type(model) is not TinyGPTForCausalLM or type(model.model) is not TinyGPTModel:
        return f"{type(model).__name__} is not the installed TinyGPT"
    blocks = model.model.layers
    if any(type(block) is not TinyGPTBlock or type(block.self_attn) is not TinyGPTAttention for block in blocks):
        return "a block or its attention has been replaced"
    if model.config._attn_implementation != "sdpa":
        return f"the attention is {model.config._attn_implementation}, not sdpa"
    if model.training and (model.config.hidden_dropout or model.config.attention_dropout):
        return "dropout is enabled; call model.eval()"
    if "prepare_inputs_for_generation" in vars(model) or any(map(_is_modified_or_compiled, list_modules(model))):
        return "the model has hooks, or a patched or compiled method"
    return None


def _is_modified_or_compiled(module: nn.Module) -> bool:
    return has_modified_forward(module) or module._compiled_call_impl is not None


def _find_unsupported_draft_feature(draft: PreTrainedModel | None, model: PreTrainedModel) -> str | None:
    if draft is None:
        return None
    if draft.device != model.device or draft.config.get_text_config().vocab_size != model.config.vocab_size:
        return "the draft model has a different device or vocabulary size"
    reason = find_unsupported_feature(draft)
    return f"in the draft model, {reason}" if reason else None


def _find_unsupported_padding(input_ids: Tensor | None, settings: dict[str, Any]) -> str | None:
    mask = settings.get("attention_mask")
    pad_id = settings["pad_token_id"]
    eos_ids = settings["eos_token_id"]
    can_infer_mask = mask is None and input_ids is not None and pad_id is not None
    if can_infer_mask and (eos_ids is None or pad_id not in torch.as_tensor(eos_ids)):
        mask = input_ids != pad_id  # as transformers does
    if mask is None or (input_ids is not None and mask.shape == input_ids.shape and _is_left_padded(mask != 0)):
        return None
    return "the prompts are not padded on the left"


def _is_left_padded(is_token: Tensor) -> bool:
    return bool(is_token[..., -1:].all() and (is_token[..., :-1] <= is_token[..., 1:]).all())
