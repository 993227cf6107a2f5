"""The automatic trigger: its policy for when retraining pays, and the account of its budget. All of it is pure."""
