"""Semiring products on a GPU."""
