"""Settings for the whole run."""

import gc

# Graphs are made of many small objects. Collecting them at Python's usual pace takes 8% of the run.
gc.set_threshold(200_000, 20, 100)
