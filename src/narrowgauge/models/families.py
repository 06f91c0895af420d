"""The architectures that have a fast path, and what tells them apart. All but the latent ones are built as Llama is."""

from typing import Any, NamedTuple


class Family(NamedTuple):
    prefix: str  # of its modules' classes
    norm_offset: float = 0.0
    sandwich: bool = False  # whether norms follow attention and the MLP too
    caps_attention: bool = False
    latent: bool = False  # whether its attention is MLA, which has our cache and no fused pass


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "mixtral": Family("Mixtral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3"),
    "qwen3_moe": Family("Qwen3Moe"),
    "gemma2": Family("Gemma2", 1.0, True, True),
    "gemma3_text": Family("Gemma3", 1.0, True),
    "deepseek_v2": Family("DeepseekV2", latent=True),
    "deepseek_v3": Family("DeepseekV3", latent=True),
    "glm4_moe_lite": Family("Glm4MoeLite", latent=True),
    "minicpm3": Family("MiniCPM3", latent=True),
    "youtu": Family("Youtu", latent=True),
}
JOINS = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}


def has_latent_sizes(config: Any) -> bool:
    """Whether `attention` takes a latent family's heads."""
    return config.kv_lora_rank in range(16, 513, 16) and config.qk_rope_head_dim in range(16, 65, 16)


def family_of(model: Any) -> Family | None:
    """That of transformers' own class for generating text. Another class may compute anything."""
    if not type(model).__module__.startswith("transformers.models.") or not hasattr(model, "config"):
        return None
    family = FAMILIES.get(model.config.get_text_config().model_type)
    names = ("ForCausalLM", "ForConditionalGeneration")
    if family is None or type(model).__name__ not in [family.prefix + name for name in names]:
        return None
    return family if not family.latent or has_latent_sizes(model.config) else None
