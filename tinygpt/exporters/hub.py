"""Publishing to the Hugging Face Hub. Every upload is a snapshot of allowlisted files, sent in one commit."""

import hashlib
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

lazy from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, ModelCard
lazy from huggingface_hub.errors import RemoteEntryNotFoundError
lazy from transformers import PreTrainedModel, PreTrainedTokenizerFast

from tinygpt.console import log_message
from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.storage.atomic import list_files
from tinygpt.storage.model_files import MODEL_CARD_FILE, MODEL_NAME_PLACEHOLDER, WEIGHTS_FILE, list_published_files
lazy from tinygpt.models.saving import save_model

RETRY_DELAYS_SECONDS = (1, 3, 9)
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
AUTHORIZATION_STATUSES = (401, 403)
DEFAULT_MAX_SHARD_SIZE = "50GB"  # as in transformers
_CARD_CHECKSUM = re.compile(rb"\n<!-- tinygpt-checksum: [0-9a-f]{16} -->\n")


def _get_status_code(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_transient(error: Exception) -> bool:
    """Return whether a retry may succeed: the server was overloaded, or the request got no response."""
    status = _get_status_code(error)
    if status in TRANSIENT_STATUSES:
        return True
    if status is None and (hasattr(error, "request") or isinstance(error, ConnectionError)):
        return True
    cause = error.__cause__  # the client wraps errors from large-file uploads
    return isinstance(cause, Exception) and _is_transient(cause)


@contextmanager
def _explain_upload_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its own exception types and those of its HTTP library
        message = f"Cannot upload to {repo_id}: {summarize_error(error).rstrip('.')}."
        if _get_status_code(error) in AUTHORIZATION_STATUSES:
            message += " Log in with `hf auth login`, using a token with write access to the repo."
        raise TinyGPTError(message) from error


def ensure_writable_repo(repo_id: str, public: bool, token: str | bool | None = None, create_pr: bool = False) -> str:
    """Create the repo if it does not exist, verify write access, and return its full id."""
    with _explain_upload_errors(repo_id):
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=not public, exist_ok=True).repo_id
        # create_repo also succeeds on a read-only repo. This call needs write access, and sends no file.
        api.preupload_lfs_files(repo_id, [CommitOperationAdd("config.json", b"{}")], create_pr=create_pr)
    return repo_id


def _copy_files(model_directory: Path, snapshot: Path, names: Iterable[str] | None = None) -> None:
    if names is None:
        names = list_published_files(model_directory)
    for name in names:
        if (model_directory / name).is_file():
            (snapshot / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(model_directory / name, snapshot / name)


def _append_checksum(card: bytes) -> bytes:
    """Append a comment with the card's checksum, replacing any previous one."""
    card = _CARD_CHECKSUM.sub(b"", card)
    return card + f"\n<!-- tinygpt-checksum: {hashlib.sha256(card).hexdigest()[:16]} -->\n".encode()


def _download_card(api: HfApi, repo_id: str, revision: str | None) -> bytes | None:
    with tempfile.TemporaryDirectory() as cache_directory, suppress(RemoteEntryNotFoundError):
        return Path(
            str(api.hf_hub_download(repo_id, MODEL_CARD_FILE, revision=revision, cache_dir=cache_directory))
        ).read_bytes()
    return None


def _prepare_card(snapshot: Path, api: HfApi, repo_id: str, revision: str | None, tags: Sequence[str]) -> None:
    """Finalize the snapshot's card. The repo's card is kept if TinyGPT did not upload it, or it was edited since."""
    file = snapshot / MODEL_CARD_FILE
    if not file.is_file() and not tags:
        return
    remote_card = _download_card(api, repo_id, revision)
    is_user_card = bool(remote_card and remote_card != _append_checksum(remote_card))
    if is_user_card and file.is_file():
        log_message(
            f"Kept the {MODEL_CARD_FILE} of {repo_id}, which was written or edited on the Hub. "
            "It may describe a previous model."
        )
        file.unlink()
    if tags:
        text = file.read_bytes() if file.is_file() else remote_card or b"---\nlibrary_name: transformers\n---\n"
        card = ModelCard(text.decode())
        card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or ()), *tags]))
        card.save(file)
    if not is_user_card:
        file.write_bytes(_append_checksum(file.read_bytes().replace(MODEL_NAME_PLACEHOLDER.encode(), repo_id.encode())))


def _commit_snapshot(
    snapshot: Path, repo_id: str, token: str | bool | None = None, tags: Sequence[str] = (), **commit_options: Any
) -> CommitInfo:
    """Upload `snapshot` in one commit, so that the repo never has a partial model. Retry transient errors."""
    commit_options["commit_message"] = commit_options.get("commit_message") or "Upload the model"

    def try_commit() -> CommitInfo:
        _prepare_card(snapshot, HfApi(token=token), repo_id, commit_options.get("revision"), tags)
        operations = [CommitOperationAdd(name, snapshot / name) for name in list_files(snapshot)]
        return HfApi(token=token).create_commit(repo_id, operations, **commit_options)

    with _explain_upload_errors(repo_id):
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                return try_commit()
            except Exception as error:
                if not _is_transient(error):
                    raise
            time.sleep(delay_seconds)
        return try_commit()


def upload_directory(model_directory: Path, repo_id: str, names: Iterable[str] | None = None) -> str:
    """Upload the model's files, or those in `names`, and return the repo's URL."""
    with tempfile.TemporaryDirectory() as snapshot:
        _copy_files(model_directory, Path(snapshot), names)
        _commit_snapshot(Path(snapshot), repo_id)
    return get_repo_url(repo_id)


def get_repo_url(repo_id: str) -> str:
    return f"{HfApi().endpoint}/{repo_id}"


def push_model(
    model: PreTrainedModel,
    repo_id: str,
    *,
    tokenizer: PreTrainedTokenizerFast | None = None,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    commit_message: str | None = None,
    commit_description: str | None = None,
    max_shard_size: int | str | None = DEFAULT_MAX_SHARD_SIZE,
    tags: str | list[str] | None = None,
) -> CommitInfo:
    """Implement `push_to_hub`, making a new repo private and including the tokenizer, model card and loss plot."""
    if isinstance(tags, str):
        tags = [tags]
    tags = [*(model.model_tags or ()), *(tags or ())]
    is_pull_request = create_pr or bool(revision and "refs/pr" in revision)
    with tempfile.TemporaryDirectory() as temporary:
        snapshot = Path(temporary)
        save_model(model, tokenizer, snapshot, max_shard_size or DEFAULT_MAX_SHARD_SIZE)
        repo_id = ensure_writable_repo(repo_id, public=private is False, token=token, create_pr=is_pull_request)
        with _explain_upload_errors(repo_id):
            if revision and not revision.startswith("refs/pr"):
                HfApi(token=token).create_branch(repo_id, branch=revision, exist_ok=True)
        messages = {"commit_message": commit_message, "commit_description": commit_description}
        return _commit_snapshot(snapshot, repo_id, token, tags, revision=revision, create_pr=create_pr, **messages)


class Uploader:
    """Uploads a run's model in a background thread. A failed upload is logged, and retried at the next `start`."""

    def __init__(self, model_directory: Path, repo_id: str) -> None:
        self.model_directory = model_directory
        self.repo_id = repo_id
        self.thread: threading.Thread | None = None
        self.uploaded_mtime = 0

    def start(self) -> None:
        weights_mtime = (self.model_directory / WEIGHTS_FILE).stat().st_mtime_ns
        if weights_mtime == self.uploaded_mtime or (self.thread and self.thread.is_alive()):
            return

        def upload_snapshot() -> None:
            with snapshot, _log_upload_errors("Training continues."):
                _commit_snapshot(Path(snapshot.name), self.repo_id)
                self.uploaded_mtime = weights_mtime

        with _log_upload_errors("Training continues."):
            snapshot = tempfile.TemporaryDirectory()
            _copy_files(self.model_directory, Path(snapshot.name))  # synchronously, before the next save
            self.thread = threading.Thread(target=upload_snapshot, daemon=True)
            self.thread.start()

    def finish(self) -> None:
        """Upload the saved model, if any. A failure is only logged, so that it cannot mask an `Interrupted`."""
        if self.thread:
            self.thread.join()
        retry_command = f"tinygpt push {self.model_directory} {self.repo_id}"
        with _log_upload_errors(f"The model is saved locally. To retry, run: {retry_command}"):
            if (self.model_directory / WEIGHTS_FILE).exists():
                log_message(f"Uploaded to {upload_directory(self.model_directory, self.repo_id)}")


@contextmanager
def _log_upload_errors(hint: str) -> Iterator[None]:
    try:
        yield
    except (TinyGPTError, OSError) as error:
        log_message(f"The upload failed. {error} {hint}")
