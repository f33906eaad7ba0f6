"""The rows of a Parquet file."""

import glob
from collections.abc import Iterator
from pathlib import Path

from tinygpt.data.readers.table_formats.in_memory import load_dataset, read_dataset_rows
from tinygpt.data.records.cells import Row
from tinygpt.data.warnings import WarningLog
from tinygpt.errors import TinyGPTError, summarize_error
from tinygpt.options import ReadOptions


def read_parquet_rows(file: Path, options: ReadOptions, warnings: WarningLog) -> Iterator[Row]:
    try:
        # Streaming makes no cached copy of the file, which could become stale.
        data_files = glob.escape(str(file.absolute()))
        yield from read_dataset_rows(load_dataset("parquet", data_files=data_files, split="train", streaming=True))
    except Exception as error:  # pyarrow and datasets each have their own exception classes
        raise TinyGPTError(f"Cannot read {file} as parquet: {summarize_error(error)}") from error
