"""The search for a better recipe: its space, its algorithms, and its trials on the scheduler."""
