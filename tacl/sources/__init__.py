"""A model's training data: which files there are, which of their bytes are complete, and local copies of them."""
