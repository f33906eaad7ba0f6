"""Replay the training step as a CUDA graph: one launch in place of hundreds, with no compiler.

A graph repeats fixed kernels on fixed addresses. So each distinct shape of the step's arguments gets its own graph and
input tensors, and numbers that change between steps, such as the learning rate, become tensors.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tinygpt.console import log_message
from tinygpt.cuda_graphs import capture_graph
from tinygpt.data.batches import Batch
from tinygpt.errors import summarize_error
from tinygpt.training.planning.plan import StepSchedule
from tinygpt.training.prepared_model import PreparedModel
from tinygpt.training.runtime.hardware import Hardware

FEATURE_NAME = "CUDA graphs"
GRAPH_MEMORY_FRACTION = 0.5  # of a micro-batch's limit: an eager step may need memory beside the graphs' pool
MAX_GRAPH_COUNT = 64  # further shapes run eagerly
MAX_PENDING_STEPS = 2  # queued on the GPU; with more, a time budget would not see the GPU's progress
LOSS_TOLERANCE = 1e-3  # relative
UPDATE_TOLERANCE = 0.1  # relative; the order of atomic additions differs between runs

type TrainingTensors = dict[
    str, list[Tensor]
]  # all that a step updates: "weight", and each key of the optimizer's state
type TrainStep = Callable[[list[Batch], StepSchedule], Tensor]


def supports_graphs(hardware: Hardware) -> bool:
    """fp16's loss scaler reads the gradients' state on the host, and collectives are not captured."""
    is_single_device = hardware.process_count == 1 and not hardware.is_sharded
    return hardware.device.type == "cuda" and hardware.precision != "fp16" and is_single_device


def get_max_graph_tokens(model: PreparedModel) -> int:
    """A larger batch runs eagerly. It keeps the GPU busy for much longer than its launches take."""
    memory = model.memory
    return min(int(GRAPH_MEMORY_FRACTION * memory.checkpointing_threshold), memory.micro_batch_tokens)


def can_capture_steps(model: PreparedModel, hardware: Hardware) -> bool:
    """A sampled softmax, which a run that began on a CPU may have, changes its shape at every step."""
    plan = model.plan
    is_supported = supports_graphs(replace(hardware, precision=plan.precision))
    return is_supported and plan.batch_tokens <= get_max_graph_tokens(model) and not plan.negative_sample_count


class GraphStream:
    """The CUDA stream and the memory pool that a run's graphs share."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()
        self.pending_steps: deque[torch.cuda.Event] = deque()

    @contextmanager
    def activate(self) -> Iterator[None]:
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        torch.cuda.empty_cache()  # the pool cannot reuse the blocks that eager steps left in the allocator's cache
        return capture_graph(function, self.pool)

    def limit_pending_steps(self) -> None:
        self.pending_steps.append(torch.cuda.current_stream().record_event())
        if len(self.pending_steps) > MAX_PENDING_STEPS:
            self.pending_steps.popleft().synchronize()


@dataclass
class StaticInputs:
    """The device tensors that one graph reads."""

    batch: Batch
    schedule: StepSchedule
    scalars: Tensor  # holds the schedule's tensors, so that one copy updates them

    @classmethod
    def allocate(cls, batch: Batch, schedule: StepSchedule, device: torch.device) -> StaticInputs:
        scalars = torch.empty(3, device=device)
        lr_factor, momentum, target_count = scalars
        tensors = {name: torch.empty_like(tensor, device=device) for name, tensor in batch.get_tensors().items()}
        schedule = replace(schedule, lr_factor=lr_factor, momentum=momentum, target_count=target_count)
        return cls(replace(batch, **tensors), schedule, scalars)  # type: ignore[arg-type]

    def copy_from(self, batch: Batch, schedule: StepSchedule) -> None:
        scalars = torch.tensor([schedule.lr_factor, schedule.momentum, schedule.target_count], dtype=torch.float32)
        sources = [scalars, *batch.get_tensors().values()]
        for target, source in zip([self.scalars, *self.batch.get_tensors().values()], sources, strict=True):
            target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


@dataclass
class StepGraph:
    inputs: StaticInputs
    run_eagerly: Callable[[], Tensor]  # on `inputs`
    replay: Callable[[], Tensor]
    is_verified: bool = False


class GraphedTrainStep:
    """Wraps a `TrainStep`, with one graph for each shape of the batch.

    The first step of a shape runs eagerly and is captured. The second runs both ways, on a batch and a schedule that
    the capture has not seen, and the results are compared. Later steps are only replayed.
    """

    def __init__(self, train_step: TrainStep, model: PreparedModel) -> None:
        self.train_step = train_step
        self.model = model
        self.optimizer = model.optimizer
        self.stream = GraphStream()
        self.graphs: dict[Hashable, StepGraph] = {}
        self.is_enabled = True
        model.features.append(FEATURE_NAME)

    def __call__(self, batches: list[Batch], schedule: StepSchedule) -> Tensor:
        if not self.is_enabled:
            return self.train_step(batches, schedule)
        try:
            return self._run_step(batches, schedule)
        except torch.OutOfMemoryError as error:
            self._disable(error)  # frees the graphs' pool for the trainer's retry
            raise

    def _run_step(self, batches: list[Batch], schedule: StepSchedule) -> Tensor:
        batch = batches[0]
        if len(batches) > 1 or batch.input_ids.numel() > get_max_graph_tokens(self.model):
            return self.train_step(batches, schedule)
        key = (schedule.label_smoothing, *((name, tensor.shape) for name, tensor in batch.get_tensors().items()))
        if not (graph := self.graphs.get(key)):
            return self._run_and_capture(key, batch, schedule)
        graph.inputs.copy_from(batch, schedule)
        if not graph.is_verified:
            return self._run_and_verify(graph)
        loss = graph.replay()
        self.stream.limit_pending_steps()
        return loss

    def _run_and_capture(self, key: Hashable, batch: Batch, schedule: StepSchedule) -> Tensor:
        inputs = StaticInputs.allocate(batch, schedule, self.model.device)
        inputs.copy_from(batch, schedule)
        run_eagerly = partial(self.train_step, [inputs.batch], inputs.schedule)
        with self.stream.activate():
            loss = run_eagerly()  # also initialises libraries and compiles, which a capture must not do
            try:
                if len(self.graphs) < MAX_GRAPH_COUNT:
                    self.graphs[key] = StepGraph(inputs, run_eagerly, self.stream.capture(run_eagerly))
            except Exception as error:  # such as a model that reads a tensor's value on the host
                self._disable(error)
        return loss

    def _run_and_verify(self, graph: StepGraph) -> Tensor:
        """Run the step eagerly, repeat it through the graph, and keep the eager result."""
        state = self._get_state()
        before = _copy_to_host(state)
        loss = graph.run_eagerly()
        expected = _copy_to_host(state)
        try:
            _copy_into(state, before)
            _compare_losses(graph.replay(), loss)
            _compare_updates(before, expected, _copy_to_host(state))
            graph.is_verified = True
        except ArithmeticError as error:
            self._disable(error)
        finally:
            _copy_into(state, expected)
        return loss

    def _disable(self, error: Exception) -> None:
        log_message(f"Training continues without CUDA graphs, and therefore more slowly: {summarize_error(error)}")
        self.model.features.remove(FEATURE_NAME)
        self.is_enabled = False
        self.graphs.clear()
        self.optimizer.zero_grad()

    def _get_state(self) -> TrainingTensors:
        state: TrainingTensors = defaultdict(list)
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                for key, tensor in {"weight": weight.detach(), **self.optimizer.get_state(weight, group)}.items():
                    state[key].append(tensor)
        return state


def _copy_to_host(state: TrainingTensors) -> TrainingTensors:
    return {key: [tensor.to("cpu", copy=True) for tensor in tensors] for key, tensors in state.items()}


def _copy_into(state: TrainingTensors, source: TrainingTensors) -> None:
    for key, tensors in state.items():
        for tensor, value in zip(tensors, source[key], strict=True):
            tensor.copy_(value)


def _compare_losses(actual: Tensor, expected: Tensor) -> None:
    if not (actual - expected).abs().item() <= LOSS_TOLERANCE * expected.abs().item():
        raise ArithmeticError(f"the loss is {actual.item():.5g} replayed and {expected.item():.5g} eagerly.")


def _compare_updates(before: TrainingTensors, expected: TrainingTensors, actual: TrainingTensors) -> None:
    """Compare the gradients, through `exp_avg`, and the norm of the weights' update.

    The update's direction is not compared: Adam and Muon amplify the rounding noise in near-zero gradients.
    """

    def compute_distance(first: TrainingTensors, second: TrainingTensors, key: str) -> float:
        return math.hypot(*(torch.dist(*pair).item() for pair in zip(first[key], second[key], strict=True)))

    error = compute_distance(actual, expected, "exp_avg")
    change = compute_distance(before, expected, "exp_avg")
    if not error <= UPDATE_TOLERANCE * change:
        raise ArithmeticError(f"the gradient averages differ by {error:.2g} after a change of {change:.2g}.")
    actual_norm, expected_norm = (compute_distance(before, after, "weight") for after in (actual, expected))
    if not abs(actual_norm - expected_norm) <= UPDATE_TOLERANCE * expected_norm:
        raise ArithmeticError(f"the update's norm is {actual_norm:.2g} replayed and {expected_norm:.2g} eagerly.")
