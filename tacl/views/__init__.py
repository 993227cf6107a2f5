"""Status, explanations and history, as the command line, the page and the metrics show them."""
