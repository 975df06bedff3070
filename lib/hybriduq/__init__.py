"""Hybrid process models and their uncertainty.

``__init__.pyi`` lists the public names. Each loads on first use, so only a hybrid model imports
torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
