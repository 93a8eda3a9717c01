"""Diagnostics of draws: equivalence tests of two runs, and leave-one-out scores."""
