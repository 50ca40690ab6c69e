"""Reductions: `plan` cuts the work, `fold` is the one loop that does it, and `lanes` moves its vectors."""
