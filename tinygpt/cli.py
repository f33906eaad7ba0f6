"""The command-line interface. It parses arguments, calls the functions in `tinygpt.commands` and prints results."""

import atexit
import gc
import inspect
import io
import json
import os
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer

import tinygpt
from tinygpt.commands.decorator import accepts_objects, get_option
from tinygpt.console import log_message, strip_control_characters
from tinygpt.errors import Interrupted, TinyGPTError, explain_system_errors
from tinygpt.options import PathLike, format_flag

app = typer.Typer(
    help="Train a GPT on your own text, on the machine you have, and get a normal Hugging Face model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
CHAT_HELP = "Type a message and press Enter. /clear resets the conversation, and /exit quits."
JSON_PARAMETER = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")],
)
SIGNAL_EXIT_STATUS_BASE = 128  # by shell convention, the exit status is 128 + the signal number
MIN_METRIC_NAME_WIDTH = 12
# Importing torch and transformers allocates a million long-lived objects. Less frequent collection saves a second.
GC_THRESHOLDS = (200_000, 50, 100)


def _convert_to_typer_parameter(parameter: inspect.Parameter) -> inspect.Parameter:
    option = get_option(parameter)
    assert option is not None
    value_type = parameter.annotation.__origin__
    member_types = typing.get_args(value_type)
    if any(typing.get_origin(member_type) is Sequence for member_type in member_types):
        value_type = list[str] | None
    elif accepts_objects(parameter) or set(typing.get_args(PathLike)) <= set(member_types):
        value_type = str | None
    if option.positional:
        argument = typer.Argument(help=option.help, show_default=False)
        return parameter.replace(annotation=Annotated[value_type, argument])
    flags = format_flag(parameter.name)
    if value_type == bool | None:
        flags += f"/--no-{flags.removeprefix('--')}"
    typer_option = typer.Option(flags, help=option.help, rich_help_panel=option.group)
    return parameter.replace(annotation=Annotated[value_type, typer_option])


def register_command(
    function: Callable[..., Any], *extra_parameters: inspect.Parameter
) -> Callable[[Callable[..., None]], None]:
    """Register the decorated handler as a subcommand with the name, help text and options of `function`."""

    def register_handler(handler: Callable[..., None]) -> None:
        parameters = [
            _convert_to_typer_parameter(parameter)
            for parameter in inspect.signature(function).parameters.values()
            if get_option(parameter)
        ]
        parameters += extra_parameters

        def run_handler(**options: Any) -> None:
            try:
                handler(**options)
            except Interrupted as interrupt:  # typer would exit without printing the message
                _exit_with_message(str(interrupt), SIGNAL_EXIT_STATUS_BASE + interrupt.signal_number)

        run_handler.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_handler.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        help_text = inspect.cleandoc(function.__doc__ or "").split("\n\n")[0]
        app.command(function.__name__, help=help_text)(run_handler)

    return register_handler


def _write_stdout(text: str) -> None:
    print(strip_control_characters(text) if sys.stdout.isatty() else text, end="", flush=True)


def _read_text_argument(argument: str) -> str:
    """Return `argument`, or the contents of stdin if it is "-"."""
    if argument != "-":
        return argument
    return sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")


@register_command(tinygpt.demo)
def _run_demo(**options: Any) -> None:
    for sample in tinygpt.demo(**options):
        _write_stdout(f"{sample}\n\n")


@register_command(tinygpt.train)
def _run_train(**options: Any) -> None:
    result = tinygpt.train(**options)
    if int(os.environ.get("RANK", 0)) == 0:
        print(result if isinstance(result, str) else result.summary())


@register_command(tinygpt.generate)
def _run_generate(prompt: str, **options: Any) -> None:
    if options["prompts"] is None:
        tinygpt.generate(prompt=_read_text_argument(prompt), **options, on_text=_write_stdout)
        print()
    else:
        print(tinygpt.generate(prompt=prompt, **options))


@register_command(tinygpt.eval, JSON_PARAMETER)
def _run_eval(as_json: bool, **options: Any) -> None:
    metrics = tinygpt.eval(**options)
    lines = [json.dumps(metrics)] if as_json else _format_metrics(metrics)
    _write_stdout("".join(f"{line}\n" for line in lines))


def _format_metrics(metrics: dict[str, Any]) -> Iterator[str]:
    name_width = 2 + max(MIN_METRIC_NAME_WIDTH, *map(len, metrics))
    for name, value in metrics.items():
        if isinstance(value, dict):  # per-field or per-label metrics
            yield f"\nprecision  recall      f1   count  {name.removesuffix('s')}"
            for key, key_metrics in value.items():
                yield "{precision:9.4f}{recall:8.4f}{f1:8.4f}{count:8,}  ".format(**key_metrics) + key
        elif isinstance(value, int):
            yield f"{name:{name_width}}{value:,}"
        else:
            yield f"{name:{name_width}}{value:,.4f}"


@register_command(tinygpt.chat)
def _run_chat(**options: Any) -> None:
    chat = tinygpt.chat(**options)
    log_message(CHAT_HELP)
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        message = line.strip()
        if not line or message == "/exit":
            return
        if message == "/clear":
            chat.turns.clear()
        elif message == "/help":
            log_message(CHAT_HELP)
        elif message:
            chat.reply(message, on_text=_write_stdout)
            _write_stdout("\n")


@register_command(tinygpt.attention)
def _run_attention(text: str, **options: Any) -> None:
    print(tinygpt.attention(text=_read_text_argument(text), **options))


@register_command(tinygpt.play)
def _run_play(**options: Any) -> None:
    tinygpt.play(**options, on_ready=lambda url: print(url, flush=True))


@register_command(tinygpt.export)
def _run_export(**options: Any) -> None:
    print(tinygpt.export(**options))


@register_command(tinygpt.push)
def _run_push(**options: Any) -> None:
    print(tinygpt.push(**options))


@register_command(tinygpt.check)
def _run_check(**options: Any) -> None:
    report = tinygpt.check(**options, on_line=lambda line: _write_stdout(f"{line}\n"))
    if not report.passed:
        sys.exit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(*GC_THRESHOLDS)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")
    try:
        with explain_system_errors():
            app(arguments, prog_name="tinygpt")
    except TinyGPTError as error:
        _exit_with_message(f"Error: {error}", 1)


def run_and_exit() -> None:
    """Run `main`, then exit without interpreter teardown, which takes a second once torch is imported."""
    exit_status: Any = 1

    @atexit.register  # handlers run in reverse order, so this runs after those that the libraries register
    def exit_immediately() -> None:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(exit_status)

    try:
        main()
    except SystemExit as system_exit:
        exit_status = system_exit.code or 0
        raise


def _exit_with_message(message: str, exit_status: int) -> typing.NoReturn:
    log_message(message)
    sys.exit(exit_status)
