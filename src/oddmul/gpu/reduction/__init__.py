"""Reductions on a GPU: `plan` cuts one into tiles and passes, and `fold` is the kernel."""
