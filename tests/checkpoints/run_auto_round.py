"""Quantise a model with auto-round, which patches transformers and so needs a process of its own."""

import gc
import sys
from pathlib import Path

from auto_round import AutoRound

gc.freeze()  # it collects garbage after every step
for folder in Path(sys.argv[1]).iterdir():
    _, layout, bits, symmetry = folder.name.split("-")
    options = {"bits": int(bits), "group_size": 32, "sym": symmetry == "sym", "iters": 0, "disable_opt_rtn": True}
    for name in ("fake", layout):
        tool = AutoRound(str(folder / "dense"), device_map="cpu", disable_model_free=True, **options)
        tool.quantize_and_save(str(folder / name), format=name)
