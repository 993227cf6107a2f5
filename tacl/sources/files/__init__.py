"""Loose files as a source: which there are, which of their rows are complete and new, and local copies of them."""
