"""The `play` command."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

lazy from transformers import PreTrainedTokenizerFast

from tinygpt.commands.decorator import command
from tinygpt.commands.load import Model, Revision, get_model_name, open_model
from tinygpt.console import log_message
from tinygpt.errors import TinyGPTError, require_extra
from tinygpt.options import Device, Option, PathLike
from tinygpt.storage.model_files import LOSS_PLOT_FILE
lazy from tinygpt.data.tokenization.tokenizer import TextEncoder
lazy from tinygpt.models.layouts import is_unedited_tinygpt
lazy from tinygpt.views.playground import launch_playground

DEFAULT_PORT = 7860  # Gradio's default


@command()
def play(
    model: Model,
    *,
    port: Annotated[
        int | None, Option("TCP port. Default: the first free port from 7860.", minimum=1, maximum=65535)
    ] = None,
    revision: Revision = None,
    device: Device = None,
    tokenizer: "PathLike | PreTrainedTokenizerFast | None" = None,
    on_ready: Callable[[str], Any] = print,
) -> None:
    """Serve a web playground for a model on localhost, until Ctrl-C.

    `on_ready` is called with the playground's URL.
    """
    require_extra("gradio", "play")
    loaded_model, loaded_tokenizer = open_model(model, revision, device, tokenizer, is_single_sequence=True)
    if not is_unedited_tinygpt(loaded_model):
        loaded_model.set_attn_implementation("eager")  # the attention view needs the attention weights
    # These variables are meant for other apps, and some would expose this server or the user's files.
    for variable_name in [name for name in os.environ if name.startswith("GRADIO_")]:
        del os.environ[variable_name]
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

    model_name = get_model_name(model)
    title = Path(os.path.abspath(model_name)).name
    loss_plot_path = Path(model_name, LOSS_PLOT_FILE)
    try:
        server, url = launch_playground(loaded_model, TextEncoder(loaded_tokenizer), title, loss_plot_path, port)
    except OSError as error:
        raise TinyGPTError(
            f"Cannot bind port {port or DEFAULT_PORT}: it is in use or not permitted. Pass another --port."
        ) from error
    try:
        with suppress(KeyboardInterrupt):
            log_message("Open this URL in a browser. Ctrl-C stops the server.")
            on_ready(url)
            while True:
                time.sleep(1)
    finally:
        server.close(verbose=False)
