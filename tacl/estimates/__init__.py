"""Estimates of an update's time, power and memory: the learnt profiles, and the modes that follow from them."""
