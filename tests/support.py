"""Constants, model builders, subprocess helpers and a mock Hub server that test modules share."""

import base64
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import torch
from safetensors.torch import load_file

from modeling_tinygpt import TinyGPTConfig, TinyGPTForCausalLM
from tinygpt.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
PERSIAN_TEXT = "می\u200cخواهم کتاب\u200cها را بخوانم؛ سال ۱۴۰۲ بود.\n"
TINY_OPTIONS = {
    "steps": 12,
    "layers": 2,
    "width": 32,
    "context": 32,
    "batch_size": 8,
    "vocab_size": 400,
    "precision": "fp32",
    "device": "cpu",
}
GPT2_CONFIG_FIELDS = {
    "position_embedding_type": "learned",
    "norm_type": "layernorm",
    "hidden_act": "gelu_pytorch_tanh",
    "use_qk_norm": False,
    "attention_bias": True,
    "mlp_bias": True,
}
PROCESS_TIMEOUT_SECONDS = 600
WAIT_TIMEOUT_SECONDS = 300
POLL_INTERVAL_SECONDS = 0.02
# A program with this prefix cannot import TinyGPT, as if it were not installed.
BLOCK_TINYGPT_IMPORTS = (
    "import sys\nsys.modules.update(tinygpt=None, modeling_tinygpt=None, configuration_tinygpt=None)\n"
)


def patch_step_hook(patch, callback):
    """Call `callback(step)` at the start of entry training step, counting from 1."""
    real_get_micro_batches = Trainer.get_micro_batches

    def get_micro_batches(trainer, step, *arguments):
        callback(step + 1)
        return real_get_micro_batches(trainer, step, *arguments)

    patch.setattr(Trainer, "get_micro_batches", get_micro_batches)


def build_flags(**options):
    return [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", str(value))]


def randomize_weights(model):
    """Randomize every parameter: gains of one and biases of zero would hide a wrong weight mapping."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        mean = 1.0 if is_gain else 0.0
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.2 + mean
    return model.eval()


def build_random_model(**config_fields):
    shape = {
        "vocab_size": 50,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "max_position_embeddings": 64,
    }
    return randomize_weights(TinyGPTForCausalLM(TinyGPTConfig(**shape | config_fields)))


def make_random_ids(*shape, vocab_size=50):
    return torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(1))


def extract_released_run(version):
    """Extract the runs saved by release `version` into the working directory, and return the finished text run."""
    with zipfile.ZipFile(ROOT / "tests" / "released_runs" / f"{version}.zip") as archive:
        archive.extractall(version)
    return Path(version, "finished")


def read_directory_files(directory):
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


def load_run_weights(directory):
    return load_file(Path(directory, "model.safetensors"))


def read_run_metrics(directory):
    return [json.loads(line) for line in Path(directory, "metrics.jsonl").read_text().splitlines()]


def start_python(*arguments, env=None):
    command = [sys.executable, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=os.environ | (env or {}), encoding="utf-8", **pipes)


def wait_for_exit(process, expected_status=0, stdin_text=""):
    try:
        stdout, stderr = process.communicate(stdin_text, timeout=PROCESS_TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert expected_status is None or process.returncode == expected_status, stderr
    return stdout, stderr


def run_python(*arguments, env=None, expected_status=0, stdin_text=""):
    return wait_for_exit(start_python(*arguments, env=env), expected_status, stdin_text)


def wait_until(condition, process):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(POLL_INTERVAL_SECONDS)


def find_free_port():
    """Return a free port below the ephemeral range, so that the OS does not assign it before the caller binds it."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 20_000 + secrets.randbelow(10_000)))
            return probe.getsockname()[1]


class MockHubServer(ThreadingHTTPServer):
    """The subset of the Hub's API that the real client needs to upload a model and to download a model or dataset."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.repos = {}
        self.private = {}
        self.commit_count = 0
        self.commits_to_fail = 0
        self.failure_status = 500  # an HTTP status, or None to close the connection
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_environment(self, token="writer"):
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": token,
            "HF_HOME": str(Path("hf-home").absolute()),
            "HF_HUB_DISABLE_XET": "1",
        }


class _HubHandler(BaseHTTPRequestHandler):
    SHA = "a" * 40

    def log_message(self, *_):
        pass

    def send_reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def list_entries(self, parts):
        files = self.server.repos["/".join(parts[2:4])]
        return [{"type": "file", "path": name, "size": len(data), "oid": self.SHA} for name, data in files.items()]

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        parts = self.path.split("?")[0].strip("/").split("/")
        if token not in ("reader", "writer"):
            return self.send_reply(401, {"error": "Invalid credentials"})
        if parts[1] == "validate-yaml":
            return self.send_reply(200, {})
        if "paths-info" in parts:
            return self.send_reply(
                200, [entry for entry in self.list_entries(parts) if entry["path"] in unquote(body.decode())]
            )
        if parts[1] == "repos":
            request = json.loads(body)
            repo = f"{request['organization'] or 'me'}/{request['name']}"
            exists = repo in hub.repos
            hub.repos.setdefault(repo, {})
            hub.private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
            return self.send_reply(409 if exists else 200, {"url": f"{hub.url}/{repo}"})
        repo = "/".join(parts[2:4])
        if token == "reader":
            return self.send_reply(403, {"error": "This token may only read"})
        if parts[4] == "preupload":
            files = [
                {"path": entry["path"], "uploadMode": "regular", "shouldIgnore": False}
                for entry in json.loads(body)["files"]
            ]
            return self.send_reply(200, {"files": files})
        if hub.commits_to_fail:
            hub.commits_to_fail -= 1
            if hub.failure_status:
                self.send_reply(hub.failure_status, {"error": "Simulated failure"})
            return None
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.repos[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        hub.commit_count += 1
        self.send_reply(200, {"commitUrl": f"{hub.url}/{repo}/commit/{self.SHA}", "commitOid": self.SHA})

    def do_GET(self):
        parts = self.path.split("?")[0].strip("/").split("/")
        if parts[0] == "api":
            files = self.server.repos.get("/".join(parts[2:4]))
            if files is None or len(parts) > 6:
                return self.send_reply(404, X_Error_Code="EntryNotFound")
            if "tree" in parts:
                return self.send_reply(200, self.list_entries(parts))
            return self.send_reply(
                200, {"id": "/".join(parts[2:4]), "sha": self.SHA, "siblings": [{"rfilename": name} for name in files]}
            )
        if parts[0] == "datasets":
            parts = parts[1:]
        data = self.server.repos.get("/".join(parts[:2]), {}).get("/".join(parts[4:]))
        if data is None:
            return self.send_reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=self.SHA)
        self.send_reply(200, data, ETag=f'"{hash(data) % 2**64:x}"', X_Repo_Commit=self.SHA)

    do_HEAD = do_GET
