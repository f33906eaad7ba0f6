"""The `train` command."""

import os
from contextlib import ExitStack, closing
from typing import Annotated, Any

lazy from accelerate import Accelerator
lazy from transformers import PreTrainedModel

from tinygpt.commands.decorator import command, select_options
from tinygpt.options import Option, Paths, RunOptions, TrainOptions
from tinygpt.storage.model_names import check_model_name
from tinygpt.training.runtime.clock import Clock
lazy from tinygpt.training.job import Job, Result
lazy from tinygpt.training.model.given_model import update_given_model
lazy from tinygpt.training.run import run_training


@command(TrainOptions, RunOptions)
def train(
    data: Annotated[
        Paths | Any,
        Option("Training text or conversations: files, directories, globs or Hub datasets.", positional=True),
    ],
    *,
    model: "PreTrainedModel | None" = None,
    accelerator: "Accelerator | None" = None,
    **options: Any,
) -> "Result | str":
    """Train a model, or resume the unfinished run that the same command started.

    Return the run's `Result`, which is also path-like (the run directory), or for a dry run the plan as a string.
    `data` may also be a Dataset, a data frame or a list of rows. `model` is a model instance to train; it is updated
    in place with the best weights. `accelerator` replaces the `Accelerator` that would be created.
    """
    # OpenMP reads this when torch is imported. By default idle threads spin for milliseconds, which slows a busy host.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    with ExitStack() as stack:
        clock = stack.enter_context(closing(Clock()))
        job = Job(data, select_options(TrainOptions, options), select_options(RunOptions, options), model)
        result: Result | str | None = None
        # A single process validates the job before the slow imports. Distributed processes must first join their
        # process group, or an error in one rank would deadlock the others.
        is_single_process = accelerator is None and int(os.environ.get("WORLD_SIZE", 1)) == 1
        if is_single_process and not job.run_options.dry_run:
            result = job.open(stack)
            base_model_name = None if job.record else job.options.from_
            source_model_name = job.options.draft_for or base_model_name
            if not result and source_model_name:
                check_model_name(os.fspath(source_model_name))
        result = result or run_training(job, stack, clock, accelerator)
    if model is not None and not job.run_options.dry_run and job.run_directory.weights_path.exists():
        update_given_model(model, job.run_directory.path, job.has_trained)
    return result
