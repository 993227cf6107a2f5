"""A model's training data. `protocol` defines a source, and no code outside this package knows a source's kind."""
