"""Extraction of zip and tar archives into a temporary directory, with limits on size, member count and nesting."""

import lzma
import ntpath
import re
import shutil
import stat
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import IO

from tinygpt.data.readers.text import get_format_suffix, open_bytes
from tinygpt.data.warnings import UnreadableFileError
from tinygpt.errors import TinyGPTError, summarize_error

MAX_EXTRACTED_BYTES = 20 * 10**9
MAX_MEMBER_COUNT = 200_000
MAX_ARCHIVE_DEPTH = 3
MAX_FILE_NAME_BYTES = 255
_ZIP_ENCRYPTED_FLAG = 0x1
_TAR_TRAILER_READ_BYTES = 2**20

type Member = tuple[str, IO[bytes] | None]  # the name, and the content if the member is a regular file


@dataclass
class ExtractionTotals:
    """The cumulative size of an archive and of all the archives nested in it."""

    byte_count: int = 0
    member_count: int = 0

    def add(self, archive: Path, byte_count: int, member_count: int) -> None:
        self.byte_count += byte_count
        self.member_count += member_count
        if self.byte_count > MAX_EXTRACTED_BYTES or self.member_count > MAX_MEMBER_COUNT:
            raise TinyGPTError(
                f"{archive} exceeds the archive limit of {MAX_EXTRACTED_BYTES:,} extracted bytes or "
                f"{MAX_MEMBER_COUNT:,} members. Extract it, and pass the directory."
            )


def extract_archive(archive: Path, output_directory: Path, totals: ExtractionTotals, depth: int) -> list[str]:
    """Write the regular files, only inside `output_directory`. Return the names of other members, such as links."""
    if depth > MAX_ARCHIVE_DEPTH:
        raise TinyGPTError(f"{archive} exceeds the limit of {MAX_ARCHIVE_DEPTH} nested archives. Extract it first.")
    read_members = _read_zip_members if get_format_suffix(archive) == ".zip" else _read_tar_members
    skipped_names = []
    with open_bytes(archive) as stream:
        try:
            for name, content in read_members(archive, stream, totals):
                if content is None:
                    skipped_names.append(name)
                    continue
                output_path = output_directory.joinpath(*_sanitize_path(name))
                output_path.parent.mkdir(parents=True, exist_ok=True)
                with content, output_path.open("xb") as output:
                    shutil.copyfileobj(content, output)
        except FileExistsError as error:
            raise TinyGPTError(f"{archive} has two members named {name}. Extract it, and keep one.") from error
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, ValueError) as error:
            raise TinyGPTError(f"{archive} is corrupt, or is not an archive: {summarize_error(error)}") from error
        except NotImplementedError as error:
            message = f"Cannot extract {archive}: {summarize_error(error)}. Extract it with another program."
            raise TinyGPTError(message) from error
    return skipped_names


def _sanitize_path(name: str) -> list[str]:
    """Return the components of `name`, without a root, a drive or '..' on any operating system."""
    path = PureWindowsPath(name)
    relative_parts = path.parts[1:] if path.anchor else path.parts
    parts = [part.replace(":", "_") for part in relative_parts if part.strip(". ")]
    if sys.platform == "win32":  # Windows forbids these characters, and device names
        parts = [re.sub(r'[\x00-\x1f*?"<>|]', "_", part).rstrip(". ") for part in parts]
        parts = [f"_{part}" if ntpath.isreserved(part) else part for part in parts]
    return list(map(_truncate_file_name, parts))


def _truncate_file_name(name: str) -> str:
    """Keep both ends of an overlong name. A name in a legacy code page can exceed the limit once it is UTF-8."""
    if len(name.encode(errors="replace")) <= MAX_FILE_NAME_BYTES:
        return name
    return name[:30] + name[-30:]


def _read_zip_members(archive: Path, stream: IO[bytes], totals: ExtractionTotals) -> Iterator[Member]:
    with zipfile.ZipFile(stream) as zip_file:
        members = [member for member in zip_file.infolist() if not member.filename.endswith(("/", "\\"))]
        declared_size = sum(member.file_size for member in members)  # zipfile never reads past it
        totals.add(archive, declared_size, len(members))
        if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in members):
            raise UnreadableFileError("password-protected", "Extract it, and pass the directory.")
        for member in members:
            unix_mode = member.external_attr >> 16
            yield member.filename, None if stat.S_ISLNK(unix_mode) else zip_file.open(member)


def _read_tar_members(archive: Path, stream: IO[bytes], totals: ExtractionTotals) -> Iterator[Member]:
    with tarfile.open(fileobj=stream, mode="r:") as tar_file:
        for member in tar_file:
            totals.add(archive, member.size, 1)
            if not member.isdir():
                yield member.name, tar_file.extractfile(member) if member.isfile() else None
        stream.seek(tar_file.offset)
    # tarfile treats a corrupt header as the end. Reading the trailer also verifies a compressed file's checksum.
    if not stream.read(_TAR_TRAILER_READ_BYTES).startswith(bytes(tarfile.BLOCKSIZE)):
        raise tarfile.ReadError("it is truncated")
