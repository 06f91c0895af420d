"""Codes as checkpoints hold them: unsigned fields of int32 words, lowest bits first."""

import torch
import torch.nn.functional as F


def count_words(length: int, bits: int) -> int:
    return -(-length * bits // 32)


def pack_words(codes: torch.Tensor, bits: int, dim: int) -> torch.Tensor:
    """Pack uint8 `codes` along `dim`, filling the last word with zeros."""
    fields = codes.movedim(dim, -1)
    fields = F.pad(fields, (0, -fields.shape[-1] % (32 // bits)))
    if bits == 4:
        fields = fields[..., ::2] | fields[..., 1::2] << 4
    return fields.flatten().view(torch.int32).view(*fields.shape[:-1], -1).movedim(-1, dim).contiguous()


def unpack_words(words: torch.Tensor, bits: int, dim: int, length: int) -> torch.Tensor:
    words = words.movedim(dim, -1)
    fields = words.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], -1)
    return fields.view(*words.shape[:-1], -1)[..., :length].movedim(-1, dim)
