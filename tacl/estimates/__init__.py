"""Profiles, how they are learnt, and the ways to run an update that follow from them."""
