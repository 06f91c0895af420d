"""narrowgauge inside transformers. Importing this registers its quantisation config and its experts implementation."""

from .models import experts
from .models.quantizer import NarrowgaugeConfig

experts.register()

__all__ = ["NarrowgaugeConfig"]
