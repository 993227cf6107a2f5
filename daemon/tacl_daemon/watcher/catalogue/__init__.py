"""Works out which complete data in a model's source is not yet learnt, held or asked for."""
