"""When retraining pays: the policy of the automatic trigger, and the budget that it spends. All of it is pure."""
