"""Conversion of table rows to documents and conversations."""
