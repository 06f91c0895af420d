"""Give a transformers model the fast path, if its architecture has one."""

from typing import TypeVar

import torch

Model = TypeVar("Model", bound=torch.nn.Module)


def rewire(model: Model) -> Model:
    return model
