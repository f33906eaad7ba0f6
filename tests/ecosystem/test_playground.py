"""The playground and the surprisal page in a real browser. Tests wait for conditions, never for fixed delays."""

import json
import os
import re
import shutil
import signal
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import torch
from support import PERSIAN_TEXT, start_python, wait_for_exit
from transformers import AutoConfig, AutoModelForCausalLM
lazy from playwright.sync_api import expect, sync_playwright

import tinygpt
from tinygpt.data.tokenization.tokenizer import TextEncoder, load_tokenizer
from tinygpt.views import playground_handlers
from tinygpt.views.playground import launch_playground

pytestmark = pytest.mark.ecosystem
MARKUP = '<img src=x onerror="document.title=1"><b>b</b> **c** ${1+1} {{2}} $x$'
CLI_WITH_SIGINT_HANDLER = (  # a shell script's background jobs inherit SIG_IGN for SIGINT
    "import signal, tinygpt.cli; signal.signal(signal.SIGINT, signal.default_int_handler); tinygpt.cli.main()"
)
OFFLINE_BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
PHONE = {"viewport": {"width": 360, "height": 720}, "is_mobile": True, "has_touch": True}
TIMEOUT_MS = 180_000
# Computes the minimum WCAG contrast ratio between any text inside an element and its composited background.
MIN_CONTRAST_SCRIPT = """root => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  const computeLuminance = colors => {
    for (const color of colors) { canvas.fillStyle = color; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(value => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const pageColor = matchMedia("(prefers-color-scheme: dark)").matches ? "#121212" : "white";
  const getBackgrounds = element =>
    element ? [...getBackgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : [pageColor];
  const hasText = element => element.checkVisibility() && [...element.childNodes].some(node => node.data?.trim());
  return Math.min(...[...root.querySelectorAll("*")].filter(hasText).map(element => {
    const backgrounds = getBackgrounds(element);
    const ratio = computeLuminance(backgrounds) / computeLuminance([...backgrounds, getComputedStyle(element).color]);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("google-chrome") or shutil.which("chromium")
    assert chromium, "Install Chromium, or set CHROMIUM to its path."
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_BROWSER_FLAGS)


@contextmanager
def open_page(browser, url, **device):
    """Yield the page at `url`. Fail on a script error, a request to another origin or horizontal overflow."""
    errors = []

    def block_request(route):
        errors.append(route.request.url)
        route.abort()

    with browser.new_page(**device) as page:
        page.set_default_timeout(TIMEOUT_MS)
        page.route(re.compile(f"^(?!{re.escape(url)})"), block_request)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert not errors


@contextmanager
def open_playground(browser, model_directory, model=None, **device):
    """Serve the playground in this process, which starts faster and lets a test block the model's forward pass."""
    encoder = TextEncoder(load_tokenizer(model_directory))
    server, url = launch_playground(
        model or tinygpt.load(model_directory), encoder, MARKUP, model_directory / "loss.png", None
    )
    try:
        with open_page(browser, url, **device) as page:
            expect(page.locator(".view:visible")).not_to_have_count(0)
            yield page
            assert page.title() == "TinyGPT"
    finally:
        server.close(verbose=False)


def locate_fresh_view(page, view, selector=""):
    return page.locator(f"#{view}:not([data-stale]) .view {selector}")


def set_slider(page, label, value):
    page.get_by_label(f"number input for {label}").fill(str(value))


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def submit_prompt(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    click_button(page, "Generate")


def select_option(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()
    expect(page.get_by_role("option")).to_have_count(0)  # the list fades out


def build_stock_model(model_type, **shape):
    shape = {"vocab_size": 400, "hidden_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 2048} | shape
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **shape), attn_implementation="eager"
    ).eval()


def test_play_command_serves_completions_on_loopback_only(browser, text_run):
    server = start_python("-c", CLI_WITH_SIGINT_HANDLER, "play", text_run, env={"GRADIO_SERVER_NAME": "127.0.0.2"})
    try:
        url = server.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), wait_for_exit(server)
        with open_page(browser, url) as page:
            expect(locate_fresh_view(page, "chart", ".token")).to_have_count(15)
            for label, partial_input in (("temperature", ""), ("top-p", 0), ("top-k", 500), ("top-k", 2.5)):
                set_slider(page, label, partial_input)
                expect(locate_fresh_view(page, "chart", ".token")).to_have_count(15)
            for label, value in (("temperature", 1), ("top-p", 1), ("min-p", 0), ("top-k", 3)):
                set_slider(page, label, value)
            expect(locate_fresh_view(page, "chart", ".token-status.top-k")).to_have_count(12)
            set_slider(page, "min-p", 1)
            expect(locate_fresh_view(page, "chart", ".token-status.min-p")).to_have_count(2)
            assert page.locator("body").evaluate(MIN_CONTRAST_SCRIPT) >= 4.5
            set_slider(page, "temperature", 0)
            expect(locate_fresh_view(page, "chart", ".summary")).to_contain_text(
                "temperature removes 399, and 1 can be sampled"
            )
            expect(locate_fresh_view(page, "chart", ".token-status.temperature")).to_have_count(14)

            set_slider(page, "new tokens", 20)
            submit_prompt(page, "The value")
            expected = tinygpt.generate(text_run, "The value", greedy=True, max_new_tokens=20)
            expect(locate_fresh_view(page, "completion")).to_have_text(expected)
            for prompt in (MARKUP, PERSIAN_TEXT.split()[0]):
                submit_prompt(page, prompt)
                expect(locate_fresh_view(page, "completion", "b")).to_have_text(prompt)
                expect(page.locator(".busy")).to_have_count(0)
                assert page.locator("#completion img").count() == 0 and page.title() == "TinyGPT"
            word, box = (locate_fresh_view(page, "completion", selector).bounding_box() for selector in ("b", ".text"))
            assert word["x"] + word["width"] == pytest.approx(box["x"] + box["width"], abs=2)
            page.get_by_role("tab", name="Loss").click()
            expect(page.get_by_alt_text("Loss")).to_be_visible()

        sockets = psutil.Process(server.pid).net_connections()
        local_addresses = {socket.laddr.ip for socket in sockets}
        remote_addresses = {socket.raddr.ip for socket in sockets if socket.raddr}
        assert local_addresses | remote_addresses == {"127.0.0.1"}
        wrong_host_request = urllib.request.Request(url, headers={"Host": f"example.test:{urlsplit(url).port}"})
        with pytest.raises(urllib.error.HTTPError, match="400"):
            urllib.request.urlopen(wrong_host_request)
        server.send_signal(signal.SIGINT)
        assert "Traceback" not in wait_for_exit(server)[1]
    finally:
        server.kill()


def test_chat_history_survives_a_mode_change_and_shows_attention(browser, chat_run):
    with open_playground(browser, chat_run, color_scheme="dark") as page:
        set_slider(page, "temperature", 0)
        chat = tinygpt.chat(chat_run, greedy=True)
        transcript = page.locator("#transcript .text")
        expected_texts = []
        for message in (MARKUP, "Say red."):
            submit_prompt(page, message)
            expected_texts += [message, chat.reply(message)]
            expect(transcript).to_have_text(expected_texts)
            expect(page.get_by_label("Prompt")).to_be_empty()
            expect(locate_fresh_view(page, "chart")).to_contain_text("The first token of the last answer")
        assert page.locator("body").evaluate(MIN_CONTRAST_SCRIPT) >= 4.5
        page.get_by_role("tab", name="Attention").click()
        expect(locate_fresh_view(page, "attention", ".tokens")).to_contain_text(
            re.compile(f"Say red.*{expected_texts[-1]}", re.DOTALL)
        )

        submit_prompt(page, "a" * 100_001)
        expect(page.locator("#transcript .failure")).to_contain_text("100,001 characters")
        page.get_by_label("Prompt").clear()
        page.get_by_label("Complete").check()
        expect(transcript.first).to_be_hidden()
        click_button(page, "Clear")
        page.get_by_label("Chat").check()
        expect(locate_fresh_view(page, "attention", ".tokens")).to_contain_text("Say red.")
        expect(transcript).to_have_text(expected_texts)


def test_stale_views_are_marked_and_generation_can_be_stopped(browser, chat_run, monkeypatch):
    def reply_until_cancelled(chat, message, on_text, cancelled):
        while not cancelled.wait(0.02):
            on_text("more\n")

    model = tinygpt.load(chat_run)
    forward_allowed = threading.Event()
    model.register_forward_pre_hook(lambda *_: forward_allowed.wait() and None)
    monkeypatch.setattr(playground_handlers.Chat, "reply", reply_until_cancelled)
    forward_allowed.set()
    with open_playground(browser, chat_run, model, **PHONE) as page:
        page.get_by_label("Complete").check()
        set_slider(page, "new tokens", 3)
        submit_prompt(page, "Say")
        expect(locate_fresh_view(page, "completion", "b")).to_have_text("Say")
        expect(page.locator(".busy")).to_have_count(0)
        expect(locate_fresh_view(page, "chart", ".token")).to_have_count(15)
        forward_allowed.clear()
        try:
            page.get_by_label("Prompt").fill("Say blue")
            for view in ("chart", "completion"):
                expect(page.locator(f"#{view}[data-stale] .view")).to_have_css("opacity", "0.4")
        finally:
            forward_allowed.set()
        expect(locate_fresh_view(page, "chart", ".token")).to_have_count(15)
        expect(locate_fresh_view(page, "completion")).to_have_count(0)

        page.get_by_label("Chat").check()
        for count, button in enumerate(("Stop", "Clear"), 1):
            submit_prompt(page, "Say red.")
            expect(page.locator("#transcript .assistant").nth(count - 1)).to_contain_text("more " * 30)
            expect(page.locator("#transcript .busy")).to_be_visible()
            overflow = "box => box.lastChild.getBoundingClientRect().bottom - box.getBoundingClientRect().bottom"
            assert abs(page.locator("#transcript .scroll").evaluate(overflow)) < 2  # scrolled to the bottom
            click_button(page, button)
            expect(page.locator(".busy")).to_have_count(0)
        expect(locate_fresh_view(page, "chart")).to_contain_text("Type a prompt")  # queued behind the generation
        expect(page.locator("#transcript .text")).to_have_count(0)


@pytest.mark.parametrize("device", [{}, PHONE | {"color_scheme": "dark"}], ids=["desktop", "dark phone"])
def test_attention_view_colors_match_the_model_weights(browser, text_run, device):
    model = build_stock_model("gpt_neox", num_attention_heads=2, intermediate_size=8, initializer_range=0.5)
    words = (PERSIAN_TEXT.split() * 50 if device else MARKUP.split() + ["the", "name"] * 75)[:150]
    text = " ".join(words)
    tokenizer = load_tokenizer(text_run)
    encoding = tokenizer.backend_tokenizer.encode(text)
    with torch.no_grad():
        expected = model(torch.tensor([encoding.ids]), output_attentions=True).attentions[1][0, 1]

    with open_playground(browser, text_run, model, **device) as page:
        page.get_by_label("Prompt").fill(text)
        page.get_by_role("tab", name="Attention").click()
        select_option(page, "layer", "1")
        select_option(page, "head", "1")
        expect(locate_fresh_view(page, "attention", ".tokens")).to_have_text(text)
        spans = locate_fresh_view(page, "attention", ".tokens span")
        segments = spans.all_text_contents()
        query_index = next(index for index in range(90, 120) if segments[index].strip().isalpha())
        if device:
            spans.nth(query_index).tap()
        else:
            spans.nth(query_index).hover()
        expect(spans.nth(query_index)).to_have_attribute("data-selected", "")

        segment_of_character = [index for index, segment in enumerate(segments) for _ in segment]
        segment_of_token = torch.tensor([segment_of_character[start] for start, _ in encoding.offsets])
        query_token_index = (segment_of_token == query_index).nonzero().max()
        weights = torch.zeros(len(segments)).index_add(0, segment_of_token, expected[query_token_index])
        colors = spans.evaluate_all("spans => spans.map(span => getComputedStyle(span).backgroundColor)")
        alphas = [float([*re.findall(r"[\d.]+", color), 1][3]) for color in colors]
        assert alphas == pytest.approx((weights / weights.max()).tolist(), abs=0.02)
        top_percentage = re.search(r"(\d+)%", page.locator(".top-keys").text_content())
        assert int(top_percentage[1]) == pytest.approx(100 * weights.max(), abs=1)
        assert page.locator("body").evaluate(MIN_CONTRAST_SCRIPT) >= 4.5
        first = spans.nth(0).bounding_box()
        third = spans.nth(2).bounding_box()
        assert (first["x"] > third["x"]) == bool(device)  # Persian is right-to-left

        locate_fresh_view(page, "attention", ".tokens").press("ArrowLeft")
        expect(spans.nth(query_index + (1 if device else -1))).to_have_attribute("data-selected", "")
        page.get_by_label("Prompt").fill("word " * 3000)
        expect(locate_fresh_view(page, "attention")).to_contain_text("15,000 characters")


def test_task_model_shows_its_answer_and_alternatives(browser, task_run):
    with open_playground(browser, task_run, **PHONE, color_scheme="dark") as page:
        expect(page.get_by_role("button", name="Generate")).to_be_hidden()
        for prompt in ("please open the abکم", "<b>b</b>"):
            page.get_by_label("Prompt").fill(prompt)
            answer = tinygpt.generate(task_run, prompt)
            attention_text = locate_fresh_view(page, "attention", ".tokens")
            first = locate_fresh_view(page, "answers", ".text").first
            # If the answer exceeds the context length, the page truncates it, while `generate` slides the window.
            expect(first).to_contain_text(answer[:12])
            expect(attention_text).to_contain_text(f"{prompt}<|answer|>{answer[:12]}")
            if prompt.startswith("please"):
                expect(first).to_have_text(answer)
                expect(attention_text).to_have_text(f"<|prompt|>{prompt}<|answer|>{answer}")
            texts = locate_fresh_view(page, "answers", ".text").all_text_contents()
            assert len(set(texts)) == len(texts) == locate_fresh_view(page, "answers", ".probability").count() > 1
        assert page.locator("body").evaluate(MIN_CONTRAST_SCRIPT) >= 4.5


def test_surprisal_page_fits_a_phone_and_sets_direction_per_document(browser, text_run):
    Path("texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in ("The name", "سال ۱\u200c۲")))
    tinygpt.eval(text_run, "texts.jsonl", html="page.html")
    with open_page(browser, Path("page.html").resolve().as_uri(), **PHONE, color_scheme="dark") as page:
        assert "bits per byte" in page.title()
        special_token = page.locator(".special-token").nth(-2)
        main = page.locator("main").bounding_box()
        box = special_token.bounding_box()
        assert box["x"] + box["width"] == pytest.approx(main["x"] + main["width"], abs=2)
        assert page.locator("main .invisible").bounding_box()["width"] > 3  # ZWNJ
        assert page.locator("main span").first.bounding_box()["x"] == pytest.approx(main["x"], abs=2)
        assert page.locator("body").evaluate(MIN_CONTRAST_SCRIPT) >= 4.5
