"""Class-imbalance methods for PyTorch Lightning.

``__init__.pyi`` lists the public names. Each is imported on first use, so importing the package loads nothing heavy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
