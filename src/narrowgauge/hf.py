"""narrowgauge inside transformers. Importing this registers its quantisation config, attention and experts."""

from .models import attention, experts
from .models.cache import Cache
from .models.quantizer import NarrowgaugeConfig
from .models.rewire import rewire

attention.register()
experts.register()

__all__ = ["Cache", "NarrowgaugeConfig", "rewire"]
