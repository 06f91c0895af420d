import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

# Layers must be large beside the quantiser's scratch memory, of which it takes more on a GPU.
SIZES = {"cpu": (1024, 4096, 8), "cuda": (4096, 14336, 4)}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_is_the_quantised_model_and_two_layers(device, tmp_path):
    hidden, inner, depth = SIZES[device]
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": depth}
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model("llama", vocab_size=256, num_attention_heads=16, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1]))
    model.save_pretrained(tmp_path / "dense")
    layer = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())
    for arguments in ([tmp_path / "dense", "int4", device, tmp_path / "out"], [tmp_path / "out", "none", device]):
        command = [sys.executable, Path(__file__).with_name("peak_memory.py"), *arguments]
        peak = json.loads(subprocess.check_output(command))
        allowed = (tmp_path / "out" / "model.safetensors").stat().st_size + 2 * layer
        assert max(peak["host"], peak["gpu"]) <= allowed < depth * layer
