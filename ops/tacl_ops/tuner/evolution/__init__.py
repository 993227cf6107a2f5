"""Evolutionary algorithms behind `ask` and `tell`, after "The Impact of Asynchrony on Parallel Model-Based EAs".

They keep to the Python that numba understands. A search runs them as they are, and tests/population_study.py
compiles them.
"""
