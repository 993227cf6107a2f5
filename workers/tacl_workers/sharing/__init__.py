"""Several legs on one worker. `coordinator` decides what each may use, and `enforcer` carries that out.

Packed legs all run at full speed. In this package "opportunistic" means an opportunistic leg that is not packed: it is
throttled to the gaps of one guaranteed leg. The config key `neighbours` says how many a worker takes.
"""
