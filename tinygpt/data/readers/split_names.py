"""The dataset split that the name of a sheet or a file denotes, and the selection of one split's files."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from tinygpt.data.deduplication.spelling import fold_characters
from tinygpt.data.warnings import MAX_LISTED_FILES, WarningKind, WarningLog, format_name_list
from tinygpt.errors import TinyGPTError

DEFAULT_SPLIT = "train"
_SPLIT_WORDS = {
    "train": ("train", "training", "آموزش", "آموزشی"),
    "validation": ("validation", "valid", "val", "اعتبارسنجی", "اعتبار"),
    "dev": ("dev",),
    "test": ("test", "tests", "testing", "آزمون", "آزمایش", "آزمایشی", "تست", "تستی"),
    "eval": ("eval", "evaluation", "holdout", "ارزیابی"),
}
_SPLITS_BY_WORD = {
    fold_characters(word) + suffix: split
    for split, words in _SPLIT_WORDS.items()
    for word in words
    for suffix in ("", "set", "data", "dataset", "split")
}


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", fold_characters(name)).lower())


def get_named_split(word: str) -> str | None:
    """Return the split of which `word` as a whole is a name."""
    return _SPLITS_BY_WORD.get(fold_characters(word).strip().lower())


def parse_split(name: str) -> str | None:
    """Return the split that a word of `name` denotes: 'test' for 'Test set', 'TestData2' and 'testdata'."""
    return next(filter(None, map(_SPLITS_BY_WORD.get, _split_words(name))), None)


def _get_other_words(path: Path) -> tuple[str, ...]:
    return tuple(word for word in _split_words(path.name) if word not in _SPLITS_BY_WORD)


def find_file_splits(files: list[Path], named_paths: Collection[Path] = ()) -> dict[Path, str]:
    """Return the split of each file that is, or is inside, one of several siblings that differ only in their split.

    Examples are a_train.csv and a_test.csv, or train/ and test/. Siblings in `named_paths` are not considered.
    """
    groups = defaultdict[tuple[Path, tuple[str, ...]], dict[Path, str]](dict)
    files_by_path = defaultdict[Path, list[Path]](list)
    for file in files:
        for path in (file, *file.parents):
            files_by_path[path].append(file)
    for path, contained_files in files_by_path.items():
        if path not in named_paths and (split := parse_split(path.name)):
            groups[path.parent, _get_other_words(path)] |= dict.fromkeys(contained_files, split)
    return {file: split for group in groups.values() if len(set(group.values())) > 1 for file, split in group.items()}


def select_split_files(
    files: list[Path], file_splits: dict[Path, str], split_name: str | None, warnings: WarningLog
) -> list[Path]:
    """Return the files of `split_name`. A file that is not in `file_splits` belongs to the default split."""
    if not file_splits:
        return files
    split = split_name and get_named_split(split_name)
    if split not in file_splits.values():
        examples = {split: str(file) for file, split in file_splits.items()}
        listed_files = format_name_list(list(examples.values()), MAX_LISTED_FILES)
        raise TinyGPTError(
            f"The data has files of more than one split: {listed_files}. "
            f"Pass the files to read, or set --split to one of: {', '.join(examples)}. "
            "For --val data, the option is --val-split."
        )
    selected_files = []
    for file in files:
        if file_splits.get(file, DEFAULT_SPLIT) == split:
            selected_files.append(file)
        else:
            warnings.add(WarningKind.UNSELECTED_FILE, detail=split or DEFAULT_SPLIT, file_name=file.name)
    return selected_files


def report_combined_splits(files: list[Path], warnings: WarningLog) -> None:
    """Record each held-out file that is read together with data of another split."""
    file_splits = find_file_splits(files)
    for file in files:
        if split := get_named_split(file.name.partition(".")[0]):
            file_splits.setdefault(file, split)
    if len({file_splits.get(file, DEFAULT_SPLIT) for file in files}) > 1:
        for file, split in file_splits.items():
            if split != DEFAULT_SPLIT:
                warnings.add(WarningKind.COMBINED_SPLIT_FILE, file_name=file.name)
