"""Run every `sh` and `python` block of the manual, with short budgets."""

import csv
import json
import re
import shlex
import shutil
from io import StringIO
from pathlib import Path

import pytest
from support import ROOT

from tinygpt.training.job import Job

pytestmark = pytest.mark.ecosystem
PAGES = [*sorted(ROOT.glob("README*.md")), *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_code_blocks_run(page, text_file, chat_file, task_file, text_run, run_cli, monkeypatch):
    real_init = Job.__init__

    def init_with_short_budget(job, *arguments):
        real_init(job, *arguments)
        if job.seconds:
            job.seconds = 1

    monkeypatch.setattr(Job, "__init__", init_with_short_budget)
    monkeypatch.setattr("sys.stdin", StringIO("Hello\n"))
    for name in ("book.txt", "other.txt", "names.txt"):
        shutil.copy(text_file, name)
    shutil.copy(chat_file, "chats.jsonl")
    Path("rows.jsonl").write_text(json.dumps({"text": "Some text."}))
    Path("words.tsv").write_text("".join(f"word{number}\t{number}\n" for number in range(40)))
    for name in ("pairs.csv", "test.csv"):
        with open(name, "w") as table:
            rows = (json.loads(line).values() for line in task_file.read_text().splitlines())
            row_limit = 20 if name == "test.csv" else None
            csv.writer(table).writerows([("prompt", "answer"), *rows][:row_limit])
    text = page.read_text()
    namespace = {}
    if not re.search(r"^tinygpt train book.txt *(#.*)?$", text, re.MULTILINE):
        shutil.copytree(text_run, "runs/book")

    for language, block in CODE_BLOCK.findall(text):
        if language == "python":
            exec(block.replace("steps=300", "steps=2, batch_size=1, context=32"), namespace)
            continue
        for line in block.replace("HuggingFaceTB/SmolLM2-135M", "runs/book").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            status, _, stderr = run_cli(*arguments)
            assert (program, status) == ("tinygpt", 0), stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
