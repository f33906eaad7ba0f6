"""Measuring a model: loss, accuracy, memorization and attention."""
