"""Drawing from a measure: `sample`, `update`, the samplers and convergence checks."""
