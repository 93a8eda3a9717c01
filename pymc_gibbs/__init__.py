"""Gibbs posteriors for PyMC: P ∝ exp(-loss / λ) · Q, for any loss and any reference Q.

The export list is ``__init__.pyi``. Each name is imported when it is first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
