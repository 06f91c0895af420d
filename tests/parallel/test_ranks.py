import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import narrowgauge as ng

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*command, f"--nproc-per-node={ranks}", *arguments], capture_output=True, text=True, timeout=900
    )


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_gloo_processes_match_one_device(ranks):
    result = torchrun(ranks, HERE / "on_ranks.py")
    assert result.returncode == 0, result.stderr


@pytest.mark.hub
def test_the_example_on_three_ranks_gives_the_tokens_of_one_process(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    tokenizer, chat = (
        transformers.AutoTokenizer.from_pretrained(SMOL),
        [{"role": "user", "content": "Why is ice cold?"}],
    )
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
    alone = ng.load(SMOL, weights="int8", device="cpu", dtype=torch.float32).generate(ids, max_new_tokens=16)
    result = torchrun(3, HERE.parent.parent / "examples" / "helix_decode.py", chat[0]["content"], "--new-tokens=16")
    assert result.stdout.endswith(tokenizer.decode(alone[0, ids.shape[1] :]) + "\n"), result.stderr


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        ng.parallel.Helix(8)
