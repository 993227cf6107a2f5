"""The compiled parts of the annealer, and the arrays that they work on."""
