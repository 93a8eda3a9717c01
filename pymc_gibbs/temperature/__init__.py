"""Functions of the temperature: the log partition, the temperature path and KL budgets."""
