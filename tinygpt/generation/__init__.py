"""Generating text: the decode loop, sampling, batches and chat."""
