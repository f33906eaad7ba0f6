"""Plots, HTML views and the playground."""
