"""Everything on one machine: a new project, `tacl up` and the demo."""
