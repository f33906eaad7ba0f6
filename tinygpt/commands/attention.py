"""The `attention` command."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

lazy from transformers import PreTrainedTokenizerFast

from tinygpt.commands.decorator import command
from tinygpt.commands.load import Revision, check_model, get_model_name, is_name_or_path
from tinygpt.console import log_message
from tinygpt.errors import TinyGPTError
from tinygpt.options import Option, PathLike
from tinygpt.storage.outputs import check_output_file, write_output_file
from tinygpt.views.labels import check_text_length
lazy from tinygpt.data.tokenization.tokenizer import TextEncoder
lazy from tinygpt.evaluation.attention import compute_attention
lazy from tinygpt.models.loaded import copy_for_inference
lazy from tinygpt.models.loading import load_backbone, resolve_tokenizer
lazy from tinygpt.views.attention import plot_attention, save_figure

IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


@command()
def attention(
    model: Annotated[
        PathLike | Any, Option("Directory or Hub ID of a TinyGPT or transformers model.", positional=True)
    ],
    text: Annotated[str, Option("Input text, or - to read it from stdin.", positional=True)],
    *,
    out: Annotated[PathLike, Option("Output image: .png, .svg or .pdf.")] = "attention.png",
    overwrite: Annotated[bool, Option("Replace --out if it is an unmodified output of this command.")] = False,
    layer: Annotated[int | None, Option("Zero-based layer index. Default: all layers.", minimum=0)] = None,
    head: Annotated[int | None, Option("Zero-based head index. Default: all heads.", minimum=0)] = None,
    part: Annotated[
        Literal["encoder", "decoder", "cross"] | None,
        Option("Attention type of an encoder-decoder model such as T5. Default: encoder."),
    ] = None,
    revision: Revision = None,
    tokenizer: "PathLike | PreTrainedTokenizerFast | None" = None,
) -> Path:
    """Plot the attention weights of each layer and head as heat maps.

    Return the path of the image.
    """
    text.encode()  # raises on lone surrogates, which represent undecodable bytes in argv
    output_path = Path(out).expanduser()
    if output_path.suffix.lower() not in IMAGE_SUFFIXES:
        raise TinyGPTError(f"--out must end in one of {', '.join(IMAGE_SUFFIXES)}.")
    check_output_file(output_path, overwrite)
    check_text_length(text)
    if os.path.isfile(text):
        log_message(f"Plotting the literal text {text!r}. To read that file instead, pass: - < {text}")
    check_model(model)

    if is_name_or_path(model):
        loaded_model = load_backbone(get_model_name(model), revision)
    else:
        loaded_model = copy_for_inference(model)
        loaded_model.set_attn_implementation("eager")  # other implementations do not return attention weights
    encoder = TextEncoder(resolve_tokenizer(loaded_model, tokenizer, revision))
    attention_maps = compute_attention(loaded_model, encoder, text, part)
    del loaded_model  # frees memory for a large figure
    figure = plot_attention(attention_maps, layer, head)
    with write_output_file(output_path, overwrite) as staged_file:
        save_figure(figure, staged_file)
    return output_path
