"""Row readers, one per table format: `(Path, ReadOptions, WarningLog) -> Iterator[Row]`. See ../formats.py."""
