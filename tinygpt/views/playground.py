"""The playground's layout, event wiring and server. It writes no files."""

import base64
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from transformers import PreTrainedModel

from tinygpt.data.tokenization.tokenizer import TextEncoder
from tinygpt.generation.text import get_model_sampling
from tinygpt.options import NEUTRAL_SAMPLING_OPTIONS
from tinygpt.views import token_spans
from tinygpt.views.playground_handlers import MEAN_OF_HEADS, SLIDER_RANGES, TASK_MODE, Playground, clamp_slider_values

LOOPBACK_ADDRESS = "127.0.0.1"
DEFAULT_MAX_NEW_TOKENS = 200
EVENT_OPTIONS: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private", "preprocess": False}
UNQUEUED_EVENT_OPTIONS = EVENT_OPTIONS | {"queue": False}
# These events share one queue, which serializes access to the model and delivers results in order.
QUEUED_EVENT_OPTIONS = EVENT_OPTIONS | {"concurrency_id": "model", "concurrency_limit": 1}


class ViewBinding(NamedTuple):
    view: gr.HTML
    inputs: list[Any]
    handler: Callable[..., str] | None  # None for a view that is marked as stale but not re-rendered


def _create_slider(name: str, value: float, label: str | None = None) -> gr.Slider:
    minimum, maximum, step = SLIDER_RANGES[name]
    value = clamp_slider_values([name], [value])[name]
    return gr.Slider(minimum, maximum, value, step=step, label=label or name.replace("_", "-"), min_width=200)


def _create_view(element_id: str, has_container: bool = False) -> gr.HTML:
    return gr.HTML(elem_id=element_id, container=has_container, padding=has_container, apply_default_css=False)


def _render_loss_plot(path: Path) -> str:
    if not path.is_file():
        return "This model has no loss curve."
    encoded_image = base64.b64encode(path.read_bytes()).decode()
    return f'<img class="loss-plot" alt="Loss" src="data:image/png;base64,{encoded_image}">'


def _bind_views(page: gr.Blocks, bindings: list[ViewBinding]) -> None:
    """On each change of a view's inputs, mark the view as stale in the browser, then re-render it on the server."""

    def get_triggers(inputs: list[Any]) -> list[Any]:
        return [page.load, *(component.change for component in inputs)]

    # Gradio runs an event's listeners sequentially, so the client-side ones are registered before any that block.
    for view, inputs, _ in bindings:
        script = f"(...values) => setExpectedInputs('{view.elem_id}', values.slice(0, {len(inputs)}))"
        gr.on(get_triggers(inputs), None, inputs, js=script)
    for view, inputs, handler in bindings:
        if handler:
            gr.on(get_triggers(inputs), handler, inputs, view, trigger_mode="always_last", **QUEUED_EVENT_OPTIONS)


def _build_page(playground: Playground, model_name: str, loss_plot_path: Path) -> gr.Blocks:
    modes = playground.modes
    can_sample = modes != [TASK_MODE]
    sampling_defaults = NEUTRAL_SAMPLING_OPTIONS | get_model_sampling(playground.model)
    layer_indices = range(getattr(playground.model.config, "num_hidden_layers", 0) or 1)
    head_indices = range(getattr(playground.model.config, "num_attention_heads", 0) or 1)
    with gr.Blocks(title="TinyGPT", analytics_enabled=False, fill_width=True) as page:
        gr.HTML(f"<h2>TinyGPT: <bdi>{escape(model_name)}</bdi></h2>")
        history = gr.Textbox("[]", visible="hidden", container=False)
        is_attention_visible = gr.Checkbox(not can_sample, visible="hidden", container=False)
        with gr.Row():
            with gr.Column(min_width=280):
                mode = gr.Radio(modes, value=modes[0], label="Mode", show_label=False, visible=len(modes) > 1)
                prompt = gr.Textbox(label="Prompt", lines=3, max_lines=6, elem_id="prompt")
                answers = _create_view("answers", has_container=True)
                with gr.Column(elem_id="generation", min_width=280):
                    with gr.Row():
                        generate_button = gr.Button("Generate", variant="primary", min_width=70)
                        stop_button = gr.Button("Stop", min_width=70)
                        clear_button = gr.Button("Clear", min_width=70)
                    completion = _create_view("completion", has_container=True)
                    transcript = _create_view("transcript", has_container=True)
                    max_new_tokens = _create_slider("max_new_tokens", DEFAULT_MAX_NEW_TOKENS, "new tokens")
            with gr.Column(min_width=280), gr.Tabs(selected="chart" if can_sample else "attention"):
                with gr.Tab("Next token", id="chart", visible=can_sample) as chart_tab:
                    with gr.Row():
                        sliders = [_create_slider(name, sampling_defaults[name]) for name in ("temperature", "top_k")]
                    with gr.Row():
                        sliders += [_create_slider(name, sampling_defaults[name]) for name in ("top_p", "min_p")]
                    chart = _create_view("chart")
                with gr.Tab("Attention", id="attention", render_children=True) as attention_tab:
                    with gr.Row():
                        layer = gr.Dropdown(list(layer_indices), label="layer", filterable=False, min_width=100)
                        head = gr.Dropdown(
                            [MEAN_OF_HEADS, *head_indices], label="head", filterable=False, min_width=100
                        )
                    attention = _create_view("attention")
                with gr.Tab("Loss", id="loss") as loss_tab:
                    gr.HTML(_render_loss_plot(loss_plot_path))

        gr.on([page.load, mode.change], None, mode, js="mode => { document.body.dataset.mode = mode; }")
        attention_tab.select(None, None, is_attention_visible, js="() => true")
        gr.on([chart_tab.select, loss_tab.select], None, None, is_attention_visible, js="() => false")
        attention_inputs = [mode, prompt, history, layer, head, is_attention_visible]
        bindings = [ViewBinding(attention, attention_inputs, playground.render_attention_view)]
        if TASK_MODE in modes:
            bindings.append(ViewBinding(answers, [mode, prompt], playground.render_answers_view))
        if can_sample:
            bindings.append(ViewBinding(chart, [mode, prompt, history, *sliders], playground.render_chart_view))
            bindings.append(ViewBinding(completion, [prompt, *sliders, max_new_tokens], None))
            outputs = [completion, transcript, history]
            submit_event = gr.on(
                [generate_button.click, prompt.submit],
                playground.reset_stop_request,
                js="() => scrollToBottom()",
                **UNQUEUED_EVENT_OPTIONS,
            )
            generation_inputs = [mode, history, prompt, *sliders, max_new_tokens]
            submit_event.then(playground.stream_output, generation_inputs, [*outputs, prompt], **QUEUED_EVENT_OPTIONS)
            # Gradio's `cancels` still delivers one last update, which would undo Clear.
            gr.on([stop_button.click, clear_button.click], playground.request_stop, **UNQUEUED_EVENT_OPTIONS)
            clear_button.click(None, None, prompt, js="() => ''")
            clear_button.click(playground.clear_output, mode, outputs, **QUEUED_EVENT_OPTIONS)
        _bind_views(page, bindings)
    return page


def launch_playground(
    model: PreTrainedModel, encoder: TextEncoder, model_name: str, loss_plot_path: Path, port: int | None
) -> tuple[gr.Blocks, str]:
    """Start the server, and return the Gradio app and its URL."""
    page = _build_page(Playground(model, encoder), model_name, loss_plot_path)
    stylesheet = Path(__file__).with_suffix(".css").read_text()
    script = Path(__file__).with_suffix(".js").read_text()
    _, url, _ = page.launch(
        server_name=LOOPBACK_ADDRESS,
        server_port=port,
        share=False,
        run_history=False,
        ssr_mode=False,
        enable_monitoring=False,
        max_file_size=0,
        prevent_thread_lock=True,
        quiet=True,
        footer_links=[],
        head=f"<style>{stylesheet}{token_spans.STYLESHEET}</style><script>{script}</script>",
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]).set(
            body_text_color_subdued="*neutral_500",
            body_text_color_subdued_dark="*neutral_400",
            color_accent="*primary_700",
            button_primary_background_fill="*primary_700",
            button_primary_background_fill_dark="*primary_700",
        ),
        # Prevents DNS rebinding, by which another website could read the model's output.
        app_kwargs={"middleware": [Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK_ADDRESS, "localhost"])]},
    )
    return page, url
