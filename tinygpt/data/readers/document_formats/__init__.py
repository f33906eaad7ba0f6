"""Text extractors, one per document format: `(DocumentFile, WarningLog) -> str`. See ../formats.py."""
