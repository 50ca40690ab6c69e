"""Reductions. `axes` arranges one, `plan` cuts it up and writes a `recipe`, and `fold` runs that with `lanes`."""
