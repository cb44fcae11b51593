"""Synthesise a patient's missing brain MRI contrasts from the acquired ones. For research, not diagnosis."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first access, which keeps start-up fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
