"""The architectures that have a fast path, and what tells them apart. All are built as Llama is."""

from typing import Any, NamedTuple


class Family(NamedTuple):
    prefix: str  # of its modules' classes
    norm_offset: float = 0.0
    sandwich: bool = False  # whether norms follow attention and the MLP too
    caps_attention: bool = False


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "mixtral": Family("Mixtral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3"),
    "qwen3_moe": Family("Qwen3Moe"),
    "gemma2": Family("Gemma2", 1.0, True, True),
    "gemma3_text": Family("Gemma3", 1.0, True),
}
JOINS = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}


def family_of(model: Any) -> Family | None:
    """That of transformers' own class for generating text. Another class may compute anything."""
    if not type(model).__module__.startswith("transformers.models.") or not hasattr(model, "config"):
        return None
    family = FAMILIES.get(model.config.get_text_config().model_type)
    names = ("ForCausalLM", "ForConditionalGeneration")
    return family if family and type(model).__name__ in [family.prefix + name for name in names] else None
