"""A model's training data. `protocol` says what a source is, and nothing outside this folder knows of which kind."""
