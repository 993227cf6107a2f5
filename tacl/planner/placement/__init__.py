"""Gives the plan's next legs real workers, packs them, and decides how many workers are in use.

`placer` is the entry point and `dispatch` serves one class. The other modules hold the state, or one rule each.
"""
