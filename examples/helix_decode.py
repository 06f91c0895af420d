"""Decode a Llama with its context, heads and MLPs spread over the ranks.

torchrun --nproc-per-node 3 examples/helix_decode.py "Why is the sky blue?"
"""

import argparse
import os

import torch
import torch.distributed as dist
import transformers

import narrowgauge as ng
from narrowgauge.parallel import Helix, ParallelMLP, RowParallelLinear


class Layer:
    """Every rank computes all of q, k and v, and keeps only the keys and values of its own positions."""

    def __init__(self, source, helix, config, max_len):
        attention, mlp, like = source.self_attn, source.mlp, source.input_layernorm.weight
        self.helix, self.norms = helix, (source.input_layernorm, source.post_attention_layernorm)
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.cache = helix.allocate(1, max_len, self.heads[1], config.head_dim, dtype=like.dtype, device=like.device)
        self.qkv = ng.IntWeight.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
        self.out = RowParallelLinear(attention.o_proj.weight)
        self.mlp = ParallelMLP(ng.IntWeight.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight)

    def __call__(self, hidden, lengths, rope):
        q, k, v = ng.linear(self.norms[0](hidden), self.qkv).unflatten(2, (sum(self.heads), -1)).split(self.heads, 2)
        own_heads = self.helix.attention(q, self.cache, lengths, append=(k, v), rope=rope)
        hidden = self.out(own_heads.flatten(2), residual=hidden)
        return self.mlp(self.norms[1](hidden), residual=hidden)


@torch.inference_mode()
def answer(name, prompt, new_tokens, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = ng.load(name, weights="int8", device=device, dtype=torch.float32 if device == "cpu" else None)
    chat = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids.to(device)
    config, max_len = model.config, ids.shape[1] + new_tokens

    helix = Helix(config.num_attention_heads, block=16)
    layers = [Layer(source, helix, config, max_len) for source in model.model.layers]
    del model.model.layers  # each rank has kept its own part
    tables = model.model.rotary_emb(ids.float(), torch.arange(max_len, device=device)[None])
    rope = ng.Rope(*(table[0, :, : config.head_dim // 2] for table in tables))
    lengths, tokens = torch.zeros(1, dtype=torch.int32, device=device), []
    while len(tokens) < new_tokens and tokenizer.eos_token_id not in tokens:
        hidden, lengths = model.model.embed_tokens(ids), lengths + ids.shape[1]
        for layer in layers:
            hidden = layer(hidden, lengths, rope)
        ids = model.lm_head(model.model.norm(hidden[:, -1:])).argmax(2)
        tokens.append(ids.item())
    return tokenizer.decode(tokens, skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=32)
    args, device = parser.parse_args(), "cpu"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    text = answer(args.model, args.prompt, args.new_tokens, device)
    if dist.get_rank() == 0:
        print(text)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
