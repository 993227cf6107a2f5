"""The values, events and instructions that every part of tacl shares. Nothing here does I/O."""
