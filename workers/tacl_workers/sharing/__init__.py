"""Several legs on one worker. `coordinator` decides, with no I/O or clock, and `lender` carries that out."""
