"""`GroupedLinear` under FSDP2: two real processes on the CPU, and one on a GPU."""

import torch
from sharded_training import train


def test_sharded_training_matches_one_process(device, tmp_path):
    if device == "cuda":
        return train(0, 1, device, tmp_path / "store")
    torch.multiprocessing.start_processes(train, (2, device, tmp_path / "store"), 2, start_method="spawn")
