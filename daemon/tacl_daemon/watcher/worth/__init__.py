"""The automatic trigger: each model's scores and decisions, and the budgets that they share."""
