"""The cases of the configuration matrix. As a script, it trains and resumes those of one launcher in one launch.

Usage: matrix_cases.py LAUNCHER DATA_PATHS_JSON [CASE_NAME ...]
"""

import json
import shutil
import sys
import traceback
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from families import FAMILIES
from sharded_launcher import assert_blocks_are_sharded, create_sharded_accelerator
from support import patch_step_hook
from transformers import AutoConfig, AutoModelForCausalLM

import tinygpt
from tinygpt.kernels.training import modules
from tinygpt.training.runtime.checkpoint import Checkpointer

AXES = {
    "kind": ("text", "chat", "task", "fine_tuning", "lora", "draft"),
    "precision": ("fp32", "bf16", "fp16", "int16"),
    "family": ("tinygpt", "qwen2", "mistral", "phi3", "gemma3"),
    "launcher": ("single", "ddp", "fsdp2"),
}
UNSUPPORTED_PAIRS = (("draft", "mistral"), ("draft", "phi3"), ("draft", "gemma3"))
STEP_COUNT = 4
CHECKPOINT_STEP = 2


class Case(NamedTuple):
    kind: str
    precision: str
    family: str
    launcher: str

    @property
    def name(self):
        return "-".join(self)

    @property
    def device(self):
        """int16 exists only on a CPU, and several processes cannot share one GPU."""
        uses_cuda = self.launcher == "single" and self.precision != "int16" and torch.cuda.is_available()
        return "cuda" if uses_cuda else "cpu"


def build_cases():
    cases = []
    for (kind_index, kind), (family_index, family) in product(enumerate(AXES["kind"]), enumerate(AXES["family"])):
        precision = AXES["precision"][(kind_index + family_index) % 4]
        launcher = AXES["launcher"][(kind_index + 2 * family_index + 2) % 3]
        cases.append(Case(kind, precision, family, launcher))
    # Interactions of three axes: LoRA in 16 bits for each family, and a vision tower that gets no gradient.
    cases += [Case("lora", *values, "single") for values in product(("bf16", "fp16"), AXES["family"])]
    cases += [Case("fine_tuning", "fp32", "gemma3", launcher) for launcher in ("ddp", "fsdp2")]
    # Drafts for the two families that support them, in the precisions and launchers that the others left uncovered.
    cases += [Case("draft", "fp32", "qwen2", "ddp"), Case("draft", "int16", "tinygpt", "fsdp2")]
    return list(dict.fromkeys(cases))


CASES = [case for case in build_cases() if (case.kind, case.family) not in UNSUPPORTED_PAIRS]


def build_options(case, data_paths):
    """Return the arguments of `tinygpt.train`. The pretrained models are in `base_models/`."""
    options = {"data": data_paths.get(case.kind, data_paths["text"]), "precision": case.precision}
    options |= {"device": case.device, "steps": STEP_COUNT, "save_every": CHECKPOINT_STEP}
    options |= {"context": 64, "batch_size": 4}
    base_model = f"./base_models/{case.family}"
    if case.kind == "draft":
        return options | {"draft_for": base_model, "context": 32, "layers": 1, "width": 32}
    if (case.kind, case.family) == ("fine_tuning", "tinygpt"):
        options["data"] = data_paths["chat"]  # the base was trained on the text, so four steps cannot improve on it
    if case.kind in ("fine_tuning", "lora"):
        return options | {"from_": base_model, "lora": case.kind == "lora"}
    if case.family == "tinygpt":
        return options | {"layers": 2, "width": 32, "vocab_size": 400}
    torch.manual_seed(0)
    config = AutoConfig.for_model(case.family, **FAMILIES[case.family])
    return options | {"model": AutoModelForCausalLM.from_config(config)}


def train_case(case, data_paths, output_directory):
    accelerator = create_sharded_accelerator() if case.launcher == "fsdp2" else None
    tinygpt.train(**build_options(case, data_paths), out=output_directory, accelerator=accelerator)
    if accelerator:
        assert_blocks_are_sharded(accelerator)


def run_case(case, data_paths):
    """Train `complete`, copy it after its checkpoint as a kill would leave it, and resume the copy, `resumed`."""
    complete = Path(case.name, "complete")
    resumed = Path(case.name, "resumed")
    resumed_steps = []
    matmul_dtypes = set()

    def copy_after_checkpoint(step):
        is_main_process = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        if step == CHECKPOINT_STEP + 1 and is_main_process:
            shutil.copytree(complete, resumed)

    def save_and_wait(checkpointer, save_checkpoint=Checkpointer.save_checkpoint):
        save_checkpoint(checkpointer)
        checkpointer.wait_for_save()  # FSDP2 writes in the background

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpointer, "save_checkpoint", save_and_wait)
        patch_step_hook(patch, copy_after_checkpoint)
        train_case(case, data_paths, complete)
    with pytest.MonkeyPatch.context() as patch:
        patch_step_hook(patch, resumed_steps.append)
        apply_linear = modules.Linear.apply

        def record_matmul_dtype(inputs, dtype, *arguments):
            if resumed_steps:  # not during the kernels' self-check
                matmul_dtypes.add(str(dtype))
            return apply_linear(inputs, dtype, *arguments)

        patch.setattr(modules.Linear, "apply", record_matmul_dtype)
        train_case(case, data_paths, resumed)
    return {"resumed_steps": resumed_steps, "fused_matmul_dtypes": sorted(matmul_dtypes)}


def run_cases(launcher, data_paths, names):
    for case in CASES:
        if case.launcher != launcher or (names and case.name not in names):
            continue
        try:
            outcome = run_case(case, data_paths)
        except Exception:
            outcome = {"error": traceback.format_exc()}
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        Path(f"{case.name}.rank{rank}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    run_cases(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:])
