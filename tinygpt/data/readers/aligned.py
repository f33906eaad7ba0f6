"""A parallel corpus: two text files, where line N of the answer file is the answer to line N of the prompt file."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from tinygpt.data.readers.formats import TextFormat, get_file_format
from tinygpt.data.readers.tables import Table
from tinygpt.data.readers.text import build_decoding_error, open_text
from tinygpt.data.records.cells import Row
from tinygpt.errors import TinyGPTError
from tinygpt.options import PathLike, ReadOptions


def find_aligned_files(data_files: list[Path], answer_file: PathLike) -> list[Path]:
    """Return the prompt file and the answer file."""
    answer_path = Path(answer_file).expanduser()
    if not answer_path.is_file():
        raise TinyGPTError(f"--answer-file {answer_path} is not a file.")
    prompt_files = [file for file in data_files if not file.samefile(answer_path)]
    if len(prompt_files) != 1:
        raise TinyGPTError(f"--answer-file needs exactly one other text file as the data, not {len(prompt_files)}.")
    files = [*prompt_files, answer_path]
    for file in files:
        if not isinstance(get_file_format(file), TextFormat):
            raise TinyGPTError(f"--answer-file pairs the lines of two plain text files, and {file} is not one.")
    return files


def open_aligned_table(files: list[Path], options: ReadOptions) -> Table:
    prompt_file, answer_file = files
    options = replace(options, column=None, prompt_column="prompt", answer_column="answer")
    return Table(str(prompt_file), lambda _: _read_line_pairs(prompt_file, answer_file, options.encoding), options)


def _read_line_pairs(prompt_file: Path, answer_file: Path, encoding: str) -> Iterator[Row]:
    prompt_count = answer_count = 0
    for prompt, answer in zip_longest(_read_lines(prompt_file, encoding), _read_lines(answer_file, encoding)):
        prompt_count += prompt is not None
        answer_count += answer is not None
        if prompt_count == answer_count:
            yield {"prompt": prompt, "answer": answer}
    if prompt_count != answer_count:
        raise TinyGPTError(
            f"{prompt_file} has {prompt_count:,} lines and --answer-file {answer_file} has {answer_count:,}. "
            "The line counts must be equal, blank lines included."
        )


def _read_lines(file: Path, encoding: str) -> Iterator[str]:
    with open_text(file, encoding) as lines:
        for line in lines:
            if "\0" in line:
                raise build_decoding_error(file, encoding)
            yield line.removesuffix("\n")
