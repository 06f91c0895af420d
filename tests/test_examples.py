import json
import re
import runpy
from pathlib import Path

import torch
from attention_oracle import dense_attention, rotated

ROOT = Path(__file__).parent.parent


def test_the_decode_loop(device, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "decode_loop.py"))
    torch.manual_seed(0)
    requests = example["main"](device)
    assert capsys.readouterr().out == "Decoded 192 tokens for 7 requests\n"
    positions = torch.arange(128, device=device)
    angles = positions[:, None] * 10000 ** -(positions[:64].double() / 64)
    for request in requests:
        q, k, v = example["split"](request.qkv)
        places, new = positions[: len(q)], len(request.outputs)
        q, k = (rotated(x, angles.cos(), angles.sin(), places, "neox") for x in (q, k))
        causal = places <= places[-new:, None]
        expected = dense_attention(q[None, -new:], k[None], v[None], causal[None])[0][0].flatten(1)
        error = torch.stack(request.outputs).flatten(1) - expected
        # int8 moves normal values by 0.65%. In K and in V that makes 0.9%; a token lost from 128 would make 9%.
        assert (error.norm(dim=1) < 0.015 * expected.norm(dim=1)).all()


def test_every_example_in_the_attention_manual():
    names = {}
    torch.manual_seed(0)
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "attention.md").read_text(), re.S):
        exec(code, names)
    assert names["y"].isfinite().all() and names["y"].any()
    torch.testing.assert_close(names["merged"], names["y"], atol=2**-8, rtol=2**-6)


def test_training_in_fp8_follows_bf16(device, tmp_path):
    sizes = ["--steps", "40", "--width", "128", "--layers", "1", "--batch", "8", "--context", "32"]
    main = runpy.run_path(str(ROOT / "examples" / "train_moe.py"))["main"]
    main([*sizes, "--device", device, "--output", str(tmp_path / "losses.json")])
    fp8, bf16 = json.loads((tmp_path / "losses.json").read_text()).values()
    assert fp8 != bf16 and fp8[-1] < 0.8 * fp8[0] and abs(fp8[-1] / bf16[-1] - 1) < 0.01
