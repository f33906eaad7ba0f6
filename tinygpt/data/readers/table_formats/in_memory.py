"""Rows of built-in Python values from a `datasets` dataset (local or on the Hub), a data frame or a list."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

lazy import datasets

from tinygpt.data.readers.table_formats.json_rows import convert_to_row
from tinygpt.data.records.cells import Row, check_nesting_depth, deduplicate_names
from tinygpt.errors import TinyGPTError, summarize_error

BATCH_ROW_COUNT = 256
MAX_LISTED_KEYS = 10
_MEDIA_FEATURE = re.compile(r"\b(Audio|Image|Video|Pdf)\(")  # decoding these is slow, and needs more packages


def load_dataset(path: str, subset: str | None = None, **options: Any) -> datasets.Dataset | datasets.IterableDataset:
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # otherwise it sends a request, even for local files
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # the caller reports errors
    return datasets.load_dataset(path, subset, **options)


@cache
def load_hub_dataset(name: str, subset: str | None, split: str, revision: str | None) -> datasets.Dataset:
    try:
        return load_dataset(name, subset, split=split, revision=revision)
    except Exception as error:
        raise TinyGPTError(
            f"{name} is not a file or directory, nor could it be read from the Hub: {summarize_error(error)}"
        ) from error


def read_dataset_rows(dataset: datasets.Dataset | datasets.IterableDataset) -> Iterator[Row]:
    """Yield rows in which a class label is its name, and an image, audio or video cell is empty bytes."""
    features = dataset.features or {}
    media_cells = {name: b"" for name, feature in features.items() if _MEDIA_FEATURE.search(repr(feature))}
    if media_cells:
        if hasattr(dataset, "decode"):  # a streaming dataset decodes even the removed columns
            dataset = dataset.decode(False)
        dataset = dataset.remove_columns(list(media_cells))
    for batch in dataset.with_format(None).iter(BATCH_ROW_COUNT):
        columns = [_convert_column(cells, features.get(name)) for name, cells in batch.items()]
        yield from (dict(zip(batch, cells, strict=True)) | media_cells for cells in zip(*columns, strict=True))


def _convert_column(cells: list[Any], feature: Any) -> list[Any]:
    if isinstance(feature, datasets.ClassLabel):  # -1 means unlabeled
        return [None if cell is None or cell < 0 else feature.names[cell] for cell in cells]
    if isinstance(getattr(feature, "feature", None), datasets.ClassLabel):  # a list of class labels
        return [cell and _convert_column(cell, feature.feature) for cell in cells]
    return [_convert_to_builtin(cell, is_arrow=True) for cell in cells]


def read_in_memory_rows(data: Any) -> Iterator[Row]:
    """Yield the rows of a `datasets.Dataset`, a pandas or polars data frame, or a list of dicts."""
    if isinstance(data, Mapping):
        keys = ", ".join(map(str, list(data)[:MAX_LISTED_KEYS]))
        raise TinyGPTError(f"The data is a dict with the keys {keys}. Pass one split of it, or a list of rows.")
    if hasattr(data, "features") and hasattr(data, "with_format"):
        yield from read_dataset_rows(data)
    elif hasattr(data, "itertuples"):
        yield from _read_pandas_rows(data)
    else:
        is_polars = hasattr(data, "iter_rows")
        for row_number, row in enumerate(data.iter_rows(named=True) if is_polars else data, start=1):
            _check_row_depth(row, row_number)
            cells = convert_to_row(dict(row) if isinstance(row, Mapping) else _convert_to_builtin(row), "The data")
            yield {str(name): _convert_to_builtin(cell, is_arrow=is_polars) for name, cell in cells.items()}


def _read_pandas_rows(frame: Any) -> Iterator[Row]:
    if any(frame.index.names):  # a named index is a column
        frame = frame.reset_index(allow_duplicates=True)
    # pandas stores an integer column with a missing value as floats, which convert_dtypes reverses.
    columns = [column.convert_dtypes() if column.hasnans else column for _, column in frame.items()]
    columns = [column.astype(object).where(column.notna(), None) for column in columns]
    names = deduplicate_names(frame.columns)
    for row_number, cells in enumerate(zip(*columns, strict=True), start=1):
        _check_row_depth(cells, row_number)
        yield dict(zip(names, map(_convert_to_builtin, cells), strict=True))


def _check_row_depth(row: Any, row_number: int) -> None:
    try:
        check_nesting_depth(row)
    except ValueError as error:
        raise TinyGPTError(f"The data, row {row_number}: {error}") from error


def _convert_to_builtin(value: Any, is_arrow: bool = False) -> Any:
    """Replace NumPy values with built-in types, and NaN with None, recursively."""
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        items = [_convert_to_builtin(item, is_arrow) for item in value]
        return list(map(_remove_null_fields, items)) if is_arrow else items
    if isinstance(value, dict):
        return {key: _convert_to_builtin(item, is_arrow) for key, item in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


def _remove_null_fields(value: Any) -> Any:
    """Undo Arrow's schema unification, which gives each tool or tool call the fields of all the others as nulls."""
    if isinstance(value, dict):
        return {key: _remove_null_fields(item) for key, item in value.items() if item is not None}
    return value
