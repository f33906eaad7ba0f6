"""Readers of input files. To add a file format, write its reader and register it in formats.py."""
