"""The smooth approximation of a loss: its basis, its fit and its error."""
