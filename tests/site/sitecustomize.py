"""Every Python that a test starts runs this. Looking for cycles takes nearly half of a short PyTorch script's time."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
