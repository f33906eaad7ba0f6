"""Implementations of one decode step. selection.py chooses among them."""
