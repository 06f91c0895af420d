"""Small random transformers models, for tests that must not need the Hub."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import narrowgauge as ng

VOCABULARY = 96
CONTEXT = 48


def tiny_llama(dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=CONTEXT,
        eos_token_id=None,
        **settings,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {"sliding_window": 12, "query_pre_attn_scalar": 48, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def tiny_model(family, dtype=torch.bfloat16, **settings):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    return random_model(family, dtype, **heads | FAMILIES[family] | settings)


def random_model(family, dtype, **settings):
    """Norms and biases are random too, and weights are large enough for attention to depend on them."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    rest = {"eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.08, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(family, **sizes | rest | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def tiny_tokenizer(chat_template=None):
    """Token i is the word w<i>."""
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template)


def quantized_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, ng.nn.QuantizedLinear)}


def dequantized(model, dtype):
    """A copy on the CPU, with ordinary layers that hold the quantised values."""
    dense = copy.deepcopy(model).cpu()
    for name, layer in quantized_layers(dense).items():
        linear = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
        linear.weight.data, linear.bias = layer.weight.dequantize(), layer.bias
        dense.set_submodule(name, linear)
    return dense.to(dtype)


@torch.no_grad()
def assert_logits_match_dequantized(model, tokens):
    """At every position, the error against float64 is at most twice the worst of the dense model in the same dtype."""
    exact = dequantized(model, torch.float64)(tokens).logits
    theirs = dequantized(model, model.dtype)(tokens).logits
    ours = model(tokens.to(model.device)).logits.cpu()
    assert ((ours - exact).norm(dim=-1) <= 2 * (theirs - exact).norm(dim=-1).max()).all()
