"""Time real training steps on an accelerator, where the achieved FLOP/s depends strongly on the model's size."""

import time
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from modeling_tinygpt import TinyGPTForCausalLM
from tinygpt.options import TrainOptions
from tinygpt.training.loss import compute_causal_lm_loss
from tinygpt.training.optimizer import MuonAdamW
from tinygpt.training.planning.shape import (
    DEFAULT_CONTEXT,
    GPU_BATCH_TOKENS,
    VOCABULARY_PER_WIDTH,
    Budget,
    StepTiming,
    count_parameters,
    create_config,
)
from tinygpt.training.runtime.hardware import DTYPES, Hardware
from tinygpt.training.runtime.memory import is_out_of_memory
from tinygpt.training.runtime.step_graphs import GraphStream, supports_graphs

PROBE_SHAPES = ((2, 128), (4, 256), (8, 512), (18, 1024))  # layers and width; other sizes are interpolated
PROBE_LAYER_COUNT = 2  # a deeper model is timed with this many layers, and a vocabulary scaled to match
TIMED_STEP_COUNT = 3
MIN_TOKENS_PER_PARAMETER = 2  # larger shapes are not timed once the budget gives fewer


def measure_step_speed(budget: Budget, hardware: Hardware) -> Budget:
    """Return the budget with the speed of each probe shape that it could train."""
    assert budget.seconds
    timings: list[StepTiming] = []
    flops = 0.0
    for layer_count, width in PROBE_SHAPES:
        vocab_size = VOCABULARY_PER_WIDTH[False] * width
        parameter_count = count_parameters(create_config(TrainOptions(), vocab_size, layer_count, width))
        try:
            step_seconds, fixed_seconds = _time_shape(layer_count, width, vocab_size, hardware)
        except RuntimeError as error:
            if not timings or not is_out_of_memory(error):
                raise
            break
        tokens_per_second = GPU_BATCH_TOKENS / step_seconds * hardware.process_count
        shape_flops = 6 * parameter_count * tokens_per_second
        flops = flops or shape_flops
        timings.append(StepTiming(parameter_count, shape_flops / flops, fixed_seconds))
        if budget.seconds * tokens_per_second < MIN_TOKENS_PER_PARAMETER * parameter_count:
            break
    return replace(budget, flops=flops, step_timings=tuple(timings))


def _time_shape(layer_count: int, width: int, vocab_size: int, hardware: Hardware) -> tuple[float, float]:
    """Return the seconds of a step of GPU_BATCH_TOKENS tokens, and of a step of one row."""
    depth_ratio = layer_count / PROBE_LAYER_COUNT
    config = create_config(TrainOptions(), int(vocab_size / depth_ratio) // 64 * 64, PROBE_LAYER_COUNT, width)
    with torch.device("meta"):  # so that no random number generator advances
        model = TinyGPTForCausalLM(config)
    model.to_empty(device=hardware.device).tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.copy_(torch.arange(tensor.numel(), device=hardware.device).sin().view_as(tensor) / 50)
    model.loss_function = compute_causal_lm_loss  # type: ignore[assignment]
    dtype = DTYPES[hardware.precision]
    optimizer = MuonAdamW(
        model,
        muon=True,
        matrix_lr=0.0,
        embedding_lr=0.0,
        weight_decay=0.0,
        dtype=torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,
        batch_tokens=GPU_BATCH_TOKENS,
        is_distributed=False,
    )

    def time_step(token_count: int) -> float:
        ids = torch.arange(token_count, device=hardware.device).view(-1, DEFAULT_CONTEXT) % config.vocab_size

        def run_step() -> Tensor:
            with torch.autocast(hardware.device.type, dtype, enabled=dtype != torch.float32):
                loss = model(input_ids=ids, labels=ids, shift_labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        timed_step = run_step
        if supports_graphs(hardware):
            with suppress(RuntimeError), (stream := GraphStream()).activate():  # training reports a failed capture
                run_step()
                timed_step = stream.capture(run_step)
        timed_step().item()
        start_time = time.perf_counter()
        losses = [timed_step() for _ in range(TIMED_STEP_COUNT)]
        losses[-1].item()
        return (time.perf_counter() - start_time) / TIMED_STEP_COUNT * depth_ratio

    return time_step(GPU_BATCH_TOKENS), time_step(DEFAULT_CONTEXT)
