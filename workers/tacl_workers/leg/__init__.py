"""One leg on a worker: its state machine, its trainer's process and the files that go in and out."""
