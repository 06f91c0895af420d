"""Open each checkpoint in a folder with transformers alone, and store its weights and logits beside it."""

import sys
from pathlib import Path

import torch
import transformers

for folder in Path(sys.argv[1]).iterdir():
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(  # only eager has Gemma 2's soft cap
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        with torch.no_grad():
            logits = model(torch.arange(3, 15).view(2, 6).to(model.device)).logits
        result = {"logits": logits, "state": model.state_dict(), "report": {k: list(v) for k, v in report.items()}}
    except Exception as error:  # the test of this folder reports it
        result = {"error": repr(error)}
    torch.save(result, folder / "opened.pt")
assert "narrowgauge" not in sys.modules
