import json
import math
import shutil
from pathlib import Path

import openpyxl
import pytest
import torch.nn.functional as F
from support import PERSIAN_TEXT, TINY_OPTIONS, build_flags, read_directory_files, run_python
from transformers import AutoTokenizer, BertConfig

import tinygpt
from tinygpt.models.layouts import convert_to_stock

INPUT_FILES = {
    "empty.txt": b"",
    "short.txt": b"too short",
    "binary.txt": bytes(range(256)) * 20,
    "arabic.txt": "سلام دنیا ".replace("ی", "ي").encode("cp1256") * 300,
    "broken.jsonl": b'{"text": "fine"}\n{"text": "fine"}\n{"text": oops}\n',
    "ragged.csv": b"text\none,two\n",
    "cut.txt.gz": b"\x1f\x8b\x08\0\0\0\0\0\0\x03abc",
    "occupied/notes.txt": b"user content",
}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.txt", "'missing.txt' does not exist"),
        ("train typo/book.pdf", "does not exist"),
        ("train occupied/*.csv", "does not exist"),
        ("train empty.txt", "at least 1,000"),
        ("train short.txt", "holds 9 bytes"),
        ("train binary.txt", "binary.txt is not utf-8"),
        ("train arabic.txt", "--encoding"),
        ("train arabic.txt --encoding klingon", "klingon"),
        ("train broken.jsonl", "broken.jsonl, line 3"),
        ("train ragged.csv", "ragged.csv"),
        ("train cut.txt.gz", "cut.txt.gz"),
        ("train TEXT_FILE --column text", "--column does not apply"),
        ("train ragged.csv --documents line", "each row is a document"),
        ("eval MODEL TEXT_FILE --split test", "for a Hub dataset"),
        ("train TEXT_FILE --minutes 0", "--minutes must be greater than 0"),
        ("train TEXT_FILE --minutes nan", "finite"),
        ("train TEXT_FILE --minutes 1 --steps 5", "cannot be given together"),
        ("train TEXT_FILE --size 3m", "3m"),
        ("train TEXT_FILE --colour", "--colour"),
        ("train TEXT_FILE --width 30 --heads 4", "multiple"),
        ("train TEXT_FILE --from MODEL --layers 3", "cannot be given together"),
        ("train TEXT_FILE --from runs/nothing", "no model directory"),
        ("train TEXT_FILE --tokenizer occupied", "Cannot load a tokenizer"),
        ("train TEXT_FILE --tokenizer runs/typo", "no tokenizer at"),
        ("train TEXT_FILE --revision main", "--revision needs --from"),
        ("export MODEL --to transformers --out bert --overwrite", "not an earlier export"),
        ("train TEXT_FILE --val TEXT_FILE", "besides the validation data"),
        ("train TEXT_FILE --report-to diary", "tensorboard"),
        ("train TEXT_FILE --out occupied --overwrite", "not a TinyGPT run"),
        ("train TEXT_FILE --out short.txt", "is a file"),
        ("generate occupied", "no config.json"),
        ("generate ./nothing", "no model directory"),
        ("generate bert", "Cannot load the weights of bert"),
        ("generate MODEL --top-p 2", "at most 1"),
        ("generate MODEL --greedy --temperature 0.5", "do not sample"),
        ("eval MODEL empty.txt", "contains no text"),
        ("eval MODEL TEXT_FILE --context 999", "model's context length is 32"),
        ("export MODEL --to transformers --out occupied --overwrite", "not an earlier export"),
        ("export MODEL --to transformers --out new --dtype q8_0", "gguf"),
        ("push occupied me/model", "not a model directory"),
    ],
)
def test_invalid_input_prints_an_error_and_modifies_no_files(run_cli, text_file, text_run, arguments, message):
    Path("occupied").mkdir()
    for name, data in INPUT_FILES.items():
        Path(name).write_bytes(data)
    BertConfig().save_pretrained("bert")
    before = read_directory_files(".")
    status, out, err = run_cli(
        *({"TEXT_FILE": text_file, "MODEL": text_run}.get(word, word) for word in arguments.split())
    )
    assert status in (1, 2) and out == ""
    assert message in err and "Traceback" not in err
    assert read_directory_files(".") == before


def test_corrupt_weights_error_names_the_model(run_cli, text_run):
    shutil.copytree(text_run, "copy")
    Path("copy/model.safetensors").write_bytes(Path("copy/model.safetensors").read_bytes()[:5000])
    status, _, err = run_cli("generate", "copy")
    assert status == 1 and "Cannot load the weights of copy" in err


def test_help_and_missing_paths_import_no_slow_libraries():
    for arguments, status in (
        (["--help"], 0),
        (["train", "--help"], 0),
        (["train", "missing.txt"], 1),
        (["eval", "./missing", "missing.txt"], 1),
    ):
        _, imports = run_python("-X", "importtime", "-m", "tinygpt", *arguments, expected_status=status)
        assert " typer\n" in imports and " torch\n" not in imports and " transformers\n" not in imports


def test_training_logs_its_plan_and_opens_no_network_connection(text_file):
    Path("rows.jsonl").write_text(json.dumps({"text": PERSIAN_TEXT}) + "\n")
    script = (
        "import os, sys\nfrom tinygpt.cli import main\n"
        "sys.addaudithook(lambda name, _: name in ('socket.connect', 'socket.getaddrinfo') and os._exit(9))\nmain()"
    )
    out, err = run_python("-c", script, "train", text_file, "rows.jsonl", *build_flags(**TINY_OPTIONS))
    assert out.startswith(str(Path("runs/book"))) and out.count("\n") == 1
    assert all(part in err for part in ("layers 2, width 32", "Muon", "fp32", "bits per byte"))
    assert "Warning" not in err and "\x1b" not in err


def test_generate_reads_the_prompt_from_stdin(text_run):
    out, _ = run_python(
        "-m",
        "tinygpt",
        "generate",
        text_run,
        "-",
        "--greedy",
        stdin_text=PERSIAN_TEXT,
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert out == tinygpt.generate(text_run, PERSIAN_TEXT.strip(), greedy=True) + "\n"


def test_eval_matches_the_stock_model_over_the_same_windows(run_cli, text_run):
    text = "The value of an expression is bound to a name. " * 9 + PERSIAN_TEXT
    Path("text.txt").write_text(text, encoding="utf-8")
    tokenizer = AutoTokenizer.from_pretrained(text_run)
    stock_model = convert_to_stock(tinygpt.load(text_run))
    ids = tokenizer(tokenizer.eos_token + text, return_tensors="pt").input_ids[0]
    windows = zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    nats = sum(
        F.cross_entropy(stock_model(inputs[None]).logits[0], targets, reduction="sum").item()
        for inputs, targets in windows
    )
    loss = nats / (len(ids) - 1)
    byte_count = len(text.encode())
    assert json.loads(run_cli("eval", text_run, "text.txt", "--json")[1]) == pytest.approx(
        {
            "loss": loss,
            "perplexity": math.exp(loss),
            "bits_per_byte": nats / math.log(2) / byte_count,
            "tokens": len(ids) - 1,
            "bytes": byte_count,
        },
        rel=1e-4,
    )


@pytest.mark.parametrize("training_sheet", ["train", "data"])
def test_eval_requires_a_split_for_a_workbook_with_several_splits(run_cli, text_run, training_sheet):
    texts = {training_sheet: "The value of an expression.", "test": "A name."}
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for sheet_name, text in texts.items():
        sheet = workbook.create_sheet(sheet_name)
        sheet.append(["text"])
        sheet.append([text])
    workbook.save("book.xlsx")

    for sheet_name, text in texts.items():
        status, out, _ = run_cli("eval", text_run, "book.xlsx", "--split", sheet_name, "--json")
        assert status == 0 and json.loads(out) == tinygpt.eval(text_run, [{"text": text}])
    status, out, err = run_cli("eval", text_run, "book.xlsx")
    assert (status, out) == (1, "") and "--split" in err and "'test'" in err
    with pytest.raises(tinygpt.TinyGPTError, match="--split"):
        tinygpt.eval(text_run, "book.xlsx")

    workbook.remove(workbook[training_sheet])
    workbook.save("single_split.xlsx")
    assert tinygpt.eval(text_run, "single_split.xlsx") == tinygpt.eval(text_run, "book.xlsx", split="test")


def test_demo_trains_and_prints_samples(run_cli):
    status, out, _ = run_cli("demo", "--minutes", 0.05)
    assert status == 0 and "The assignment statement" in out and Path("runs/demo/model.safetensors").exists()


@pytest.mark.parametrize(
    "invalid_path", ["x" * 100_000, "a line of prose, *with* [marks]/and more? " * 3000, "a\0b/\0"], ids=len
)
@pytest.mark.parametrize(
    "call",
    [
        "train(INVALID_PATH)",
        "train(TEXT_FILE, out=INVALID_PATH, **TINY)",
        "train(TEXT_FILE, val=INVALID_PATH, **TINY)",
        "train(TEXT_FILE, from_=INVALID_PATH)",
        "train(TEXT_FILE, tokenizer=INVALID_PATH, **TINY)",
        "load(INVALID_PATH)",
        "generate(INVALID_PATH)",
        "generate(MODEL, draft=INVALID_PATH)",
        "generate(MODEL, tokenizer=INVALID_PATH)",
        "eval(MODEL, INVALID_PATH)",
        "eval(MODEL, TEXT_FILE, html=INVALID_PATH + '.html')",
        "attention(MODEL, 'a', out=INVALID_PATH + '.png')",
        "attention(MODEL, INVALID_PATH * 100)",
        "export(MODEL, to='gguf', out=INVALID_PATH)",
        "export(MODEL, to='transformers', out=INVALID_PATH)",
        "push(INVALID_PATH, 'me/model')",
    ],
)
def test_invalid_path_raises_a_short_error_in_the_python_api(text_file, text_run, call, invalid_path):
    namespace = {
        "INVALID_PATH": invalid_path,
        "TEXT_FILE": text_file,
        "MODEL": text_run,
        "TINY": TINY_OPTIONS,
        "tinygpt": tinygpt,
    }
    with pytest.raises(tinygpt.TinyGPTError) as error_info:
        eval(f"tinygpt.{call}", namespace)
    assert len(str(error_info.value)) <= 2000


def test_generate_continues_a_very_long_prompt(text_run):
    prompt = "The value " * 20_000
    assert len(tinygpt.generate(text_run, prompt, max_new_tokens=5, greedy=True)) > len(prompt)


@pytest.mark.parametrize("to", ["transformers", "gguf"])
def test_export_to_a_full_disk_raises_and_leaves_no_files(text_run, to):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    tinygpt.export(text_run, to=to, out="first")  # completes the lazy imports, which write bytecode files
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(tinygpt.TinyGPTError):
            tinygpt.export(text_run, to=to, out="second")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path().iterdir()] == ["first"]


@pytest.mark.slow
def test_commands_print_no_third_party_log_output(chat_run):
    Path("text.txt").write_text(PERSIAN_TEXT)
    commands = [
        ["generate", str(chat_run), "It"],
        ["eval", str(chat_run), "text.txt"],
        ["attention", str(chat_run), "It is"],
        ["export", str(chat_run), "--to", "transformers", "--out", "stock"],
        ["export", "stock", "--to", "gguf", "--out", "a.gguf"],
        ["generate", "stock", "It", "--greedy"],
    ]
    script = f"""
from contextlib import suppress
from tinygpt.cli import main
for arguments in {commands!a}:
    with suppress(SystemExit):
        main(arguments)
"""
    out, err = run_python("-c", script)
    assert "a.gguf" in out and err == ""
