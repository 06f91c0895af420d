"""Plain transformers on the dequantised weights, and what it means for generated tokens to agree with it."""

import copy

import torch
import transformers
from tiny_models import FAMILIES, VOCABULARY, tiny_model

import narrowgauge as ng
from narrowgauge.models.experts import QuantizedExperts


def quantized(family, device, weights="int4", skip=("lm_head",), dtype=None, **settings):
    """fp32 off the GPU, where tokens can then be compared one for one."""
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    if dtype != torch.float32 and "num_experts_per_tok" in FAMILIES[family]:
        # Rounding can send a token to another expert, unless it goes to all of them.
        settings |= {"num_experts_per_tok": FAMILIES[family].get("num_experts", 4)}
    return ng.quantize_model(tiny_model(family, dtype, **settings).to(device), weights=weights, skip=skip)


def plain_twin(model, dtype=torch.float32):
    state = dict(model.named_parameters(remove_duplicate=False))
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ng.nn.QuantizedLinear):
            state[f"{name}.weight"] = module.weight.dequantize()
        elif isinstance(module, QuantizedExperts):
            state |= {f"{name}.{key}": getattr(module, key).dequantize() for key in ("gate_up_proj", "down_proj")}
    config = copy.deepcopy(model.config)
    plainly = {"attn_implementation": "eager", "experts_implementation": "eager"}
    twin = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **plainly).eval()
    state |= {name: buffer for name, buffer in model.named_buffers() if name in twin.state_dict()}
    missing, unexpected = twin.load_state_dict(state, strict=False)
    assert set(missing) <= {"lm_head.weight"} and not unexpected
    return twin


def prompts(*lengths, device="cpu", seed=0):
    """Padded on the left."""
    width = max(lengths)
    ids = torch.randint(3, VOCABULARY, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


@torch.no_grad()
def forced_logits(twin, sequences, mask):
    """Those from which each token after the mask's width was chosen."""
    sequences, prompt = sequences.cpu(), mask.shape[1]
    mask = torch.nn.functional.pad(mask.cpu(), (0, sequences.shape[1] - prompt), value=1)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    return twin(sequences, attention_mask=mask, position_ids=positions).logits[:, prompt - 1 : -1].float()


def assert_logits_agree(model, sequences, mask, logits, rounding=None):
    """No position is further from fp32 than twice the `rounding`, which defaults to twice plain transformers' mean."""
    exact = forced_logits(plain_twin(model), sequences, mask)
    errors = (torch.stack(logits, 1).cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)
    if rounding is None and model.dtype != torch.float32:
        theirs = forced_logits(plain_twin(model, model.dtype), sequences, mask)
        rounding = 2 * ((theirs - exact).norm(dim=-1) / exact.norm(dim=-1)).mean()
    assert errors.max() <= 2 * (rounding or 1e-5)


def assert_greedy(model, sequences, mask):
    """Each token is the plain model's best, or as near to that as the model's dtype can tell."""
    exact = forced_logits(plain_twin(model), sequences, mask)
    chosen = exact.gather(2, sequences[:, mask.shape[1] :, None].cpu())[..., 0]
    slack = 16 * torch.finfo(model.dtype).eps * exact.std()
    assert (exact.amax(2) - chosen <= slack).all()
