"""Draw the curves that examples/train_moe.py wrote."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
curves = json.loads((ROOT / "benchmarks" / "results" / "losses.json").read_text())
for (precision, losses), width in zip(curves.items(), (2.5, 1), strict=True):
    axes.plot(range(1, len(losses) + 1), losses, label=precision, linewidth=width)
axes.set(xlabel="Step", ylabel="Training loss, nats a byte", ylim=(0, None))
axes.legend()
figure.savefig(ROOT / "docs" / "losses.svg", metadata={"Date": None, "Creator": None})
