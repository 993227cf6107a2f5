"""What the commands for operators do, and how they say it."""
