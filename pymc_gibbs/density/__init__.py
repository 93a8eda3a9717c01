"""A measure's log density and gradient, evaluated at batches of points."""
