"""The compiled parts of the annealer. `arrays` defines their data and words, and `search` has the entry points."""
