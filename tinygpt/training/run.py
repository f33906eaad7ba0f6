"""A run from start to finish: set up, train, and report."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel
lazy from accelerate import Accelerator

from tinygpt.console import format_duration, log_message, open_progress_bar
from tinygpt.data.token_store import Tokens
from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.devices import autocast_to_weight_dtype, disable_cudnn_attention
from tinygpt.errors import Interrupted, TinyGPTError
from tinygpt.evaluation.loss import compute_scoring_batch_tokens
from tinygpt.evaluation.memorization import compute_copied_fraction, generate_sample_line
from tinygpt.options import to_string_list
from tinygpt.storage.atomic import remove_file
from tinygpt.storage.migrations import is_outdated_score
from tinygpt.storage.model_files import MODEL_CARD_FILE
from tinygpt.storage.run_directory import remove_checkpoint
from tinygpt.training.context_extension import restore_source_context
from tinygpt.training.job import Job
from tinygpt.training.lora.merging import BaseModel
from tinygpt.training.model.cpu_kernels import resolve_precision
from tinygpt.training.prepare_model import prepare_model
from tinygpt.training.prepared_model import PreparedModel
from tinygpt.training.recipes import get_recipe
from tinygpt.training.recipes.base import Recipe
from tinygpt.training.report import (
    format_dry_run_report,
    format_memorization_note,
    format_model_card,
    format_plan_summary,
)
from tinygpt.training.result import Result
from tinygpt.training.resume import resume_run
from tinygpt.training.runtime.callbacks import (
    Callback,
    CallbackList,
    HubCallback,
    MetricsCallback,
    SampleCallback,
    TerminalCallback,
    TrackerCallback,
    check_trackers,
)
from tinygpt.training.runtime.checkpoint import BEST_ADAPTER_FILE, BestScore, Checkpointer, serialize_score
from tinygpt.training.runtime.clock import Clock
from tinygpt.training.runtime.distributed import Distributed
from tinygpt.training.runtime.hardware import Hardware, set_up_hardware, use_deterministic_kernels
from tinygpt.training.runtime.progress import Progress
from tinygpt.training.runtime.sharding import copy_to_meta
from tinygpt.training.runtime.step_graphs import GraphedTrainStep, can_capture_steps
from tinygpt.training.setup import Setup, create_run, init_run_directory, open_splits
from tinygpt.training.trainer import Trainer
from tinygpt.training.validation import Validator

MIN_SCORED_TASK_ROWS = 50  # scored even if they exceed plan.validation_tokens
MAX_BLOCKING_SAMPLE_PARAMETERS = 30_000_000  # a larger model would keep the GPUs idle while a CPU generates its sample


def run_training(job: Job, stack: ExitStack, clock: Clock, accelerator: Accelerator | None) -> Result | str:
    """Return the run's result or, for a dry run, the description of its plan."""
    accelerator, hardware = set_up_hardware(accelerator, job.options.precision, job.run_options)
    distributed = stack.enter_context(closing(Distributed(accelerator, hardware.device)))
    if job.run_options.dry_run:
        distributed.run_on_main(job.report_existing_run)
        return distributed.run_on_main(lambda: format_dry_run_report(job, create_run(job, hardware, clock), hardware))
    if finished_result := distributed.run_on_main(lambda: job.open(stack)):
        return finished_result

    job.has_trained = True
    setup = _broadcast_setup(job, hardware, clock, distributed)
    training, validation = _load_splits(setup, clock, distributed)
    stack.enter_context(use_deterministic_kernels(hardware.device, is_enabled=setup.plan.seconds is None))
    stack.enter_context(disable_cudnn_attention(training.loss_mask is not None))
    trainer = _create_trainer(job, setup, hardware, distributed, training, validation)
    stack.enter_context(closing(trainer.loader))
    checkpointer = stack.enter_context(closing(_create_checkpointer(job, setup, hardware, trainer.model)))
    _restore_training_state(checkpointer, trainer.recipe, setup, validation)

    progress = Progress(setup.plan, setup.state, clock, distributed, job.run_options.save_every, checkpointer.is_saving)
    stack.enter_context(progress.defer_signals())
    with open_progress_bar("Training") as update_bar, ThreadPoolExecutor(1) as sample_executor:
        callbacks = CallbackList()
        if distributed.is_main:
            callbacks.append(TerminalCallback(progress, update_bar))
            callbacks.append(_create_sample_callback(setup, trainer.model, validation, progress, sample_executor))
            callbacks.extend(_create_output_callbacks(job, setup, progress))
            _warn_if_time_is_spent(setup, clock)
        _run_training_loop(trainer, progress, checkpointer, callbacks)
    return distributed.run_on_main(lambda: _finish_run(job, setup, training, checkpointer, progress, callbacks))


def _broadcast_setup(job: Job, hardware: Hardware, clock: Clock, distributed: Distributed) -> Setup:
    """Rank 0 creates the Setup. The others receive it without optimizer state, and under FSDP2 without weights."""
    main_setup: Setup | None = None

    def create_shared_setup() -> Setup:
        nonlocal main_setup
        main_setup = _create_or_resume_run(job, hardware, clock)
        if distributed.is_sharded:
            return replace(main_setup, optimizer_state={}, model=copy_to_meta(main_setup.model), adapter_weights={})
        return replace(main_setup, optimizer_state={})

    shared_setup = distributed.run_on_main(create_shared_setup)
    return main_setup or shared_setup


def _create_or_resume_run(job: Job, hardware: Hardware, clock: Clock) -> Setup:
    check_trackers(job.run_options.report_to)
    if not job.record:
        setup = create_run(job, hardware, clock)
        log_message(format_plan_summary(job, setup, hardware))
        init_run_directory(job, setup)
        return setup
    setup = resume_run(job)
    setup.plan = resolve_precision(setup.plan, setup.model, hardware.device, job.options.precision)
    log_message(format_plan_summary(job, setup, hardware))
    message = f"Resuming the run in {job.run_directory.path} from step {setup.state.step:,}"
    if job.seconds:
        message += f", with {format_duration(max(job.seconds - setup.state.seconds, 0))} left"
    log_message(f"{message}.")
    return setup


def _load_splits(setup: Setup, clock: Clock, distributed: Distributed) -> tuple[Tokens, Tokens]:
    """Open the tokens on every machine, which completes the data's preparation. Return training and validation."""
    plan = setup.plan
    training, validation = open_splits(distributed.broadcast_cache_entry(setup.tokens_entry), plan.context)
    if setup.restarts_clock and plan.seconds:
        message = f"Preparing took {format_duration(clock.get_elapsed_seconds())}. The --minutes start now."
        distributed.run_on_main(partial(log_message, message))
        clock.restart()
    if len(validation.rows):
        min_tokens = math.ceil(MIN_SCORED_TASK_ROWS * validation.lengths.mean()) if plan.data_kind == "task" else 0
        validation = validation.subsample_rows(max(plan.validation_tokens, min_tokens))
    return training, validation


def _create_trainer(
    job: Job, setup: Setup, hardware: Hardware, distributed: Distributed, training: Tokens, validation: Tokens
) -> Trainer:
    plan = setup.plan
    recipe = get_recipe(plan.recipe)(job, hardware)
    batches = recipe.create_batches(plan, training, setup.tokenizer)
    model = prepare_model(setup, job, distributed, recipe.create_teacher(plan), training)
    batches.packs_rows = model.packs_rows
    trainer = Trainer(model, recipe, batches, validation, setup.tokenizer, distributed)
    if job.model is None and can_capture_steps(model, hardware):  # a caller's model may depend on Python state
        trainer.run_step = GraphedTrainStep(trainer.train_step, model)
    setup.features = model.features
    if model.features and distributed.is_main:
        log_message(f"{'Enabled':8}{', '.join(model.features)}")
    return trainer


def _create_checkpointer(job: Job, setup: Setup, hardware: Hardware, model: PreparedModel) -> Checkpointer:
    return Checkpointer(
        run_directory=job.run_directory,
        distributed=model.distributed,
        model=model.module,
        optimizer=model.optimizer,
        state=setup.state,
        best_model=model.best_module,
        format_model_card=partial(format_model_card, job, setup, hardware),
        # Label smoothing caps the probabilities until shortly before the end, so no earlier checkpoint may be kept.
        compares_scores=not setup.plan.label_smoothing,
        base=BaseModel(setup.model) if setup.plan.lora_rank else None,
    )


def _restore_training_state(checkpointer: Checkpointer, recipe: Recipe, setup: Setup, validation: Tokens) -> None:
    """For a resumed run, load the optimizer state, and recompute a best score that an earlier release stored."""
    checkpointer.restore_optimizer(setup.optimizer_state)
    setup.optimizer_state = {}  # closes the checkpoint's files
    if checkpointer.best_score and is_outdated_score(checkpointer.best_score):
        setup.validation_leaked |= setup.plan.data_kind == "task"
        rescore = partial(_rescore_best_model, checkpointer, recipe, setup, validation)
        checkpointer.best_score = checkpointer.distributed.run_on_main(rescore)


def _rescore_best_model(
    checkpointer: Checkpointer, recipe: Recipe, setup: Setup, validation: Tokens
) -> BestScore | None:
    if not (checkpointer.best_score and len(validation.rows)):
        return None
    model = checkpointer.best_model
    batch_tokens = compute_scoring_batch_tokens(model, model.device)
    single_process = Distributed(None, model.device)
    validator = Validator(model, TextEncoder(setup.tokenizer), single_process, setup.plan.context, batch_tokens)
    with autocast_to_weight_dtype(model):
        score = recipe.compute_score(setup.plan, validator, validation)
    checkpointer.is_best_unsaved = True  # the stored score and the model card are outdated
    return serialize_score(score) | {name: checkpointer.best_score[name] for name in ("step", "trained_tokens")}


def _create_sample_callback(
    setup: Setup, model: PreparedModel, validation: Tokens, progress: Progress, executor: ThreadPoolExecutor
) -> SampleCallback:
    best_model = model.best_module
    generate_sample = partial(generate_sample_line, best_model, TextEncoder(setup.tokenizer), validation)
    is_offloaded = best_model.device.type != model.device.type
    if is_offloaded and best_model.num_parameters() > MAX_BLOCKING_SAMPLE_PARAMETERS:
        # Greedy decoding, since a thread must not touch the random state that training uses.
        return SampleCallback(progress, partial(generate_sample, is_greedy=True), executor)
    return SampleCallback(progress, generate_sample, executor=None)


def _create_output_callbacks(job: Job, setup: Setup, progress: Progress) -> list[Callback]:
    run_directory = job.run_directory
    callbacks: list[Callback] = [MetricsCallback(run_directory, setup.state, keeps_scores=not setup.validation_leaked)]
    callbacks += [TrackerCallback(name, run_directory, progress) for name in to_string_list(job.run_options.report_to)]
    if job.repo_id:
        callbacks.append(HubCallback(run_directory, job.repo_id))  # last, so that each upload has the newest plot
    return callbacks


def _warn_if_time_is_spent(setup: Setup, clock: Clock) -> None:
    plan = setup.plan
    startup_seconds = clock.get_elapsed_seconds()
    if plan.seconds and not setup.state.step and startup_seconds + plan.finalization_seconds > plan.seconds:
        log_message(f"The time is too short: starting up took {startup_seconds:.1f} s. Give more --minutes.")


def _run_training_loop(trainer: Trainer, progress: Progress, checkpointer: Checkpointer, callbacks: Callback) -> None:
    """Train. After a signal or an error, complete the pending saves before the exception propagates."""
    try:
        trainer.train(progress, checkpointer, callbacks)
    except Interrupted:
        checkpointer.wait_for_save()
        callbacks.on_train_end()
        raise
    except TinyGPTError:
        with suppress(TinyGPTError):  # the first error is the one to report
            checkpointer.wait_for_save()
            if checkpointer.distributed.is_main:
                checkpointer.write_best_model()
        raise


def _finish_run(
    job: Job, setup: Setup, training: Tokens, checkpointer: Checkpointer, progress: Progress, callbacks: Callback
) -> Result:
    """Measure memorization, write the final model card and the result, and remove the checkpoints."""
    assert job.record is not None and checkpointer.best_score is not None
    plan = setup.plan
    model = checkpointer.best_model
    run_directory = job.run_directory
    encoder = TextEncoder(setup.tokenizer)
    _move_large_model_to_gpu(model, checkpointer.distributed.device)
    copied_fraction = compute_copied_fraction(model, encoder, training, plan.context, plan.data_kind == "task")
    score = restore_source_context(run_directory, setup, model, checkpointer.best_score | {"copied": copied_fraction})
    model_card = checkpointer.format_model_card(score)
    run_directory.save_files(lambda directory: (directory / MODEL_CARD_FILE).write_text(model_card))
    _log_final_notes(setup, score, model.config.vocab_size)
    callbacks.on_train_end()

    job.record["result"] = {name: score.get(name) for name in ("bits_per_byte", "loss", "copied", "accuracy")} | {
        "validation_rows": score.get("answers", 0),
        "steps": setup.state.step,
        "tokens": setup.state.tokens,
        "seconds": progress.get_elapsed_seconds(),
    }
    run_directory.write_record(job.record)
    for checkpoint in run_directory.list_checkpoints():
        remove_checkpoint(checkpoint)
    remove_file(run_directory.path / BEST_ADAPTER_FILE)
    return job.get_result()


def _move_large_model_to_gpu(model: PreTrainedModel, device: torch.device) -> None:
    """Sampling from a large model takes long on the host, so move it if it fits in half of the GPU's free memory."""
    if device.type == "cuda" and model.num_parameters() > MAX_BLOCKING_SAMPLE_PARAMETERS:
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if model.get_memory_footprint() < free_bytes / 2:
            model.to(device)


def _log_final_notes(setup: Setup, score: BestScore, vocab_size: int) -> None:
    log_message(format_memorization_note(score["copied"]))
    if setup.plan.seconds and setup.state.step >= setup.plan.steps:
        log_message("Stopped early: more epochs on this data would not improve the model. More data would.")
    if score["step"] == 0:
        log_message("Training did not improve the model, so it is unchanged. Try more time or a lower --learning-rate.")
    elif score.get("loss", 0) > math.log(vocab_size):
        log_message("The model is no better than guessing on held-out text. Try more text, or a lower --learning-rate.")
