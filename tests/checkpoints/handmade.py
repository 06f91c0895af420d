"""Checkpoints of each format, packed by plain integer arithmetic, and the weights that they must give."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from weight_cases import make_case

import narrowgauge as ng
from narrowgauge.models.experts import QuantizedExperts

TOKENS = torch.arange(3, 15).view(2, 6)
LAYER = re.compile(r".*(_proj|\.w\d)\.weight")
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(fields, bits):
    """Pack the last axis."""
    return (fields.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def gptq(bits=4, group_size=32, sym=False, desc_act=False, version=1, borrows=False):
    def layer(shape, seed, order):
        case = make_case(shape, bits, group_size if group_size > 0 else None, sym, dtype=torch.float16, seed=seed)
        index = torch.arange(shape[1]) // (group_size if group_size > 0 else shape[1])
        if desc_act:
            index = index[torch.randperm(shape[1], generator=torch.Generator().manual_seed(order))]
        zeros = torch.full(case.scales.shape, 2 ** (bits - 1)).T if sym else case.zeros.T.long()
        stored = words(zeros if version == 2 or borrows else (zeros - 1) % 2**bits, bits)
        if borrows:
            stored = (stored.long() - {4: 0x11111111, 8: 0x01010101}[bits]).int()
        tensors = {"qweight": words(case.codes, bits).T, "qzeros": stored, "scales": case.scales.T}
        extra = {"g_idx": index.int(), "bias": torch.zeros(shape[0]).half()}
        return tensors | extra, case._replace(group_index=index).values()

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    settings |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    return layer, settings | ({"meta": {"quantizer": ["gptqmodel:2.2.0"]}} if borrows else {})


def awq():
    def pack(fields):
        return words(fields.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    def layer(shape, seed, order):
        case = make_case(shape, 4, 64, False, dtype=torch.float16, seed=seed)
        return {"qweight": pack(case.codes), "qzeros": pack(case.zeros), "scales": case.scales.T}, case.values()

    return layer, {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}


def packed(bits=4, act_order=False):
    def layer(shape, seed, order):
        case = make_case(shape, bits, 32, False, act_order, seed=seed)
        tensors = {"weight_packed": words(case.codes, bits), "weight_scale": case.scales}
        tensors |= {"weight_shape": torch.tensor(shape), "weight_zero_point": words(case.zeros.T, bits).T}
        return tensors | ({"weight_g_idx": case.group_index.int()} if act_order else {}), case.values()

    weights = {"type": "int", "num_bits": bits, "strategy": "group", "group_size": 32, "symmetric": False}
    group = {"targets": ["Linear"], "weights": weights | {"actorder": "group" if act_order else None}}
    return layer, {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"g": group}}


def deepseek(dtype=torch.float32):
    def layer(shape, seed, order):
        generator = torch.Generator().manual_seed(seed)
        data = (100 * torch.randn(shape, generator=generator)).clamp(-448, 448).to(torch.float8_e4m3fn)
        powers = torch.randint(-13, -9, [-(-size // 128) for size in shape], generator=generator)
        scales = 2.0**powers * (1 if dtype.itemsize == 1 else 1.25)
        each = scales[torch.arange(shape[0]) // 128][:, torch.arange(shape[1]) // 128]
        stored = (powers + 127).to(torch.uint8).view(dtype) if dtype.itemsize == 1 else scales.to(dtype)
        return {"weight": data, "weight_scale_inv": stored}, data.double() * each

    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return layer, settings | ({"scale_fmt": "ue8m0"} if dtype.itemsize == 1 else {})


def eetq():
    def layer(shape, seed, order):
        """EETQ's four steps, each as the address that it gives a byte."""
        case, (rows, width) = make_case(shape, 8, None, dtype=torch.float16, seed=seed), shape
        n, k = torch.meshgrid(torch.arange(rows), torch.arange(width), indexing="ij")
        source = k // 16 * 16 + torch.tensor([0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15])[k % 16]
        interleaved = n // 2 * 2 * width + k // 64 * 128 + n % 2 * 64 + k % 64
        swapped = interleaved // 4 * 4 + torch.tensor([0, 2, 1, 3])[interleaved % 4]
        stored = torch.empty(rows * width, dtype=torch.uint8)
        stored[swapped] = case.codes[n, source]
        return {"weight": stored.view(torch.int8).view(width, rows), "weight_scales": case.scales[:, 0]}, case.values()

    return layer, {"quant_method": "eetq", "weights": "int8"}


def write(model, folder, form, layers=LAYER):
    """Save `model` with random quantised layers. Gives each one's values, under its name in the checkpoint."""
    (layer, settings), values = form, {}
    model.save_pretrained(folder)
    tensors = read(folder)
    for seed, key in enumerate(filter(layers.fullmatch, sorted(tensors))):
        name = key.removesuffix(".weight")
        order = sum(re.sub(r"(gate|up|q|k|v)_proj|w1|w3", "", name).encode())  # layers with one input share it
        stored, values[name] = layer(tuple(tensors.pop(key).shape), seed, order)
        tensors = {f"{name}.{leaf}": tensor for leaf, tensor in stored.items()} | tensors
    rewrite(folder, tensors)
    edit_config(folder, quantization_config=settings)
    return values


def read(folder):
    return {key: t.clone() for file in folder.glob("*.safetensors") for key, t in load_file(file).items()}


def rewrite(folder, tensors):
    """In two shards, which cut every layer apart."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    files = {key: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({key: tensors[key].contiguous() for key in files if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def own_name(stored):
    for theirs, ours in {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
        stored = stored.replace(theirs, ours)
    return stored


def quantized_values(model):
    """Each quantised matrix, with experts one by one."""
    layers = dict(model.named_modules())
    for name, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            layers |= {f"{name}.{path}": layer for path, layer in module.layers()}
    return {n: m.weight.dequantize().cpu() for n, m in layers.items() if isinstance(m, ng.nn.QuantizedLinear)}


def assert_holds_values(model, values):
    expected = {own_name(name): matrix.float() for name, matrix in values.items()}
    torch.testing.assert_close(quantized_values(model), expected, rtol=0, atol=0)


def assert_same_state(model, other):
    ours, theirs = (
        {key: (t.dtype, t.shape, t.flatten().view(torch.uint8).cpu().numpy().tobytes()) for key, t in state.items()}
        for state in (model.state_dict(), other.state_dict())
    )
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if ours[key] != theirs[key]] == []


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits
