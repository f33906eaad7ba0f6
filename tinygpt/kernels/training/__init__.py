"""Fused CPU kernels for training. Each computes the same function as the torch operations that it replaces.

`modules` installs them in a model.
"""
