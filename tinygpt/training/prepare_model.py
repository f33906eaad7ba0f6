"""The one function that turns a plain model into the one that trains."""

import copy
from functools import partial
from typing import cast

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.console import log_message
from tinygpt.data.token_store import Tokens
from tinygpt.errors import summarize_error
from tinygpt.training.affixes import Affixes
from tinygpt.training.job import Job
from tinygpt.training.lora.layers import add_adapters, copy_adapters, use_fused_matmul
from tinygpt.training.loss import compute_causal_lm_loss, has_custom_loss
from tinygpt.training.model.cpu_kernels import apply_bmm_attention, apply_fused_kernels
from tinygpt.training.model.dropout import DropoutMasks, apply_seeded_dropout, disable_dropout
from tinygpt.training.model.given_model import supports_shift_labels
from tinygpt.training.model.loss_check import check_training_loss, compute_reference_loss, has_unscaled_logits
from tinygpt.training.model.packed_attention import apply_packed_attention
from tinygpt.training.model.packing_check import verify_packing
from tinygpt.training.model.teacher import Teacher
from tinygpt.training.optimizer import MuonAdamW
from tinygpt.training.planning.plan import Plan
from tinygpt.training.prepared_model import LossSite, PreparedModel
from tinygpt.training.runtime.distributed import Distributed
from tinygpt.training.runtime.memory import MemoryPlan
from tinygpt.training.runtime.sharding import copy_to_meta, shard_model
from tinygpt.training.setup import Setup


def prepare_model(
    setup: Setup, job: Job, distributed: Distributed, teacher: Teacher | None, training: Tokens
) -> PreparedModel:
    """Apply each change to the model, in the order below. The result's `features` lists what was enabled."""
    plan = setup.plan
    device = distributed.device
    features = []

    # 1. The reference loss, from the unmodified model. A custom loss may be anything, so it has none.
    is_tinygpt = isinstance(setup.model, TinyGPTForCausalLM)
    keeps_custom_loss = has_custom_loss(setup.model) and not teacher
    needs_loss_check = not keeps_custom_loss and (not is_tinygpt or plan.lora_rank > 0)
    reference_loss = distributed.run_on_main(partial(compute_reference_loss, setup.model)) if needs_loss_check else None

    # 2. Adapters. The copy for the best weights is made here, so that it has none of the later changes.
    # Under FSDP2, `module` is on the meta device until step 8, and only that copy has weights.
    module, best_module = _create_modules(setup, distributed)
    loss_site: LossSite = "forward"
    if needs_loss_check:
        probed_module = best_module if distributed.is_sharded else module
        loss_site = distributed.run_on_main(partial(choose_loss_site, probed_module, plan))

    # 3. Kernels.
    is_fused = device.type == "cpu" and apply_fused_kernels(module, plan)
    if is_fused:
        features.append("fused CPU kernels")
        if plan.lora_rank and not keeps_custom_loss:
            use_fused_matmul(module, best_module, plan)
    # A caller's model may have attention dropout or an edited attention, which the packed kernel would ignore.
    has_packed_attention = job.model is None and apply_packed_attention(module, plan.context, device)
    if device.type == "cpu" and not has_packed_attention:
        apply_bmm_attention(module)

    # 4. Dropout. Its masks are seeded by the modules' indices, which the kernels have changed.
    if not is_tinygpt and job.model is None:
        disable_dropout(module)
    dropout_masks = DropoutMasks(plan.dropout, module.config.hidden_size, plan.seed, device) if plan.dropout else None
    if dropout_masks:
        apply_seeded_dropout(module, dropout_masks)

    # 5. Gradient checkpointing, for the micro-batches that need it.
    memory = MemoryPlan(module, plan.context, bool(teacher), distributed, job.run_options)

    # 6. Compilation.
    is_compiled = plan.compile and _compile_blocks(module, device)
    if is_compiled:
        features.append("torch.compile")

    # 7. The loss.
    loss_function = module.loss_function if keeps_custom_loss else partial(compute_causal_lm_loss, is_fused=is_fused)
    module.loss_function = torch.compile(loss_function, dynamic=False) if is_compiled else loss_function
    if keeps_custom_loss and distributed.is_main:
        log_message("Training uses the model's own loss, with no label smoothing and no loss on prompts.")
    if loss_site == "output_layer":
        features.append("chunked loss")

    # 8. The optimizer, then placement on the device: DDP wraps the model, and FSDP2 shards both.
    optimizer = _create_optimizer(module, setup, device)
    if distributed.is_sharded:
        wrapped_module = shard_model(module, optimizer, best_module, distributed)
    else:
        wrapped_module = distributed.prepare(module, optimizer)
    model = PreparedModel(
        module=module.train(),
        wrapped_module=wrapped_module,
        best_module=best_module,
        optimizer=optimizer,
        plan=plan,
        distributed=distributed,
        memory=memory,
        loss_site=loss_site,
        dropout_masks=dropout_masks,
        teacher=teacher,
        features=features,
    )

    # 9. Checks of the result, on the device.
    if reference_loss is not None:
        check_training_loss(module, reference_loss, model.compute_probe_loss)
    model.packs_rows = plan.packs_rows and has_packed_attention and not teacher and verify_packing(model, training)
    if model.packs_rows:
        features.append("packed rows")
    return model


def _create_modules(setup: Setup, distributed: Distributed) -> tuple[PreTrainedModel, PreTrainedModel | None]:
    """Return the model to train, and on rank 0 a copy to hold the best weights."""
    if distributed.is_sharded:
        full_module = _apply_adapters(setup).eval() if distributed.is_main else None
        return distributed.run_on_main(lambda: copy_to_meta(cast(PreTrainedModel, full_module))), full_module
    module = _apply_adapters(setup)
    if not setup.plan.lora_rank:
        return module, copy.deepcopy(module).eval() if distributed.is_main else None
    module.to(distributed.device)  # before the copy, so that the two share the frozen weights there
    return module, copy_adapters(module).eval() if distributed.is_main else None


def _apply_adapters(setup: Setup) -> PreTrainedModel:
    if not setup.plan.lora_rank:
        return setup.model
    module = add_adapters(setup.model, setup.plan, setup.new_special_ids)
    module.load_state_dict(setup.adapter_weights, strict=False)
    return module


def choose_loss_site(module: PreTrainedModel, plan: Plan) -> LossSite:
    # In fp16 the gradients must wait for the loss scale, or they would underflow.
    if plan.lora_rank and plan.precision != "fp16" and has_unscaled_logits(module):
        return "output_layer"
    return "forward" if supports_shift_labels(module) else "logits"


def _compile_blocks(module: PreTrainedModel, device: torch.device) -> bool:
    """Return whether torch.compile works on `device`. Identical blocks share one compiled graph."""
    try:
        torch.compile(lambda x: x + 1)(torch.ones(2, device=device))
    except Exception as error:  # there is no C++ compiler, or no Triton
        log_message(f"Cannot compile here, so training continues in eager mode: {summarize_error(error)}")
        return False
    for block in module.modules():
        if isinstance(block, GradientCheckpointingLayer):
            block.compile(dynamic=False)
    return True


def _create_optimizer(module: PreTrainedModel, setup: Setup, device: torch.device) -> MuonAdamW:
    plan = setup.plan
    return MuonAdamW(
        module,
        muon=plan.optimizer == "muon",
        matrix_lr=plan.learning_rate,
        embedding_lr=plan.embedding_lr,
        weight_decay=plan.weight_decay,
        dtype=torch.bfloat16 if plan.precision == "bf16" else torch.float32,
        batch_tokens=plan.batch_tokens,
        affixes=Affixes(setup.tokenizer, module.config.vocab_size, device) if plan.shares_affixes else None,
        uses_ema=plan.averages_weights,
    )
