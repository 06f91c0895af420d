"""Print how far loading or the `quantize` command raises this process's memory, on Linux. It needs a new process.

python tests/checkpoints/peak_memory.py FOLDER WEIGHTS DEVICE [OUT]
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from tiny_models import FAMILIES, tiny_model

import narrowgauge as ng
from narrowgauge.cli import main


def host_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def work(folder, weights, device, out=None):
    if out is None:
        return ng.load(folder, weights=None if weights == "none" else weights, device=device)
    assert main(["quantize", folder, out, "--weights", weights, "--device", device]) == 0


folder, weights, device, *out = sys.argv[1:]
with tempfile.TemporaryDirectory() as scratch:  # so that imports and PyTorch's own code are not counted
    family = json.loads(Path(folder, "config.json").read_text())["model_type"]
    tiny_model(family if family in FAMILIES else "llama").save_pretrained(f"{scratch}/dense")
    work(f"{scratch}/dense", "int4" if weights == "none" else weights, device, f"{scratch}/out")
    work(f"{scratch}/out", "none", device)
before, start = host_bytes("VmRSS"), time.perf_counter()
work(folder, weights, device, *out)
gpu = 0 if device == "cpu" else torch.cuda.max_memory_allocated()
print(json.dumps({"host": host_bytes("VmHWM") - before, "gpu": gpu, "seconds": time.perf_counter() - start}))
