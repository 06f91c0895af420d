import pytest
import torch
import transformers
from checkpoints.handmade import assert_same_state, logits
from tiny_models import FAMILIES, tiny_model

import narrowgauge as ng
from narrowgauge.hf import NarrowgaugeConfig

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def from_pretrained(folder, config, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_way_gives_the_same_model(device, tmp_path, family):
    weights = ["int4", "fp8", ng.IntConfig(bits=8, group_size=64)][list(FAMILIES).index(family) % 3]
    dense = tiny_model(family, tie_word_embeddings=True)
    dense.save_pretrained(tmp_path, max_shard_size="300KB")
    expected = ng.quantize_model(dense.to(device), weights=weights, skip=())
    configured = from_pretrained(tmp_path, NarrowgaugeConfig(weights, skip=()), device_map=device)
    for model in (configured, ng.load(tmp_path, weights=weights, skip=(), device=device)):
        assert_same_state(model, expected)
        assert torch.equal(logits(model), logits(expected))
        assert (type(model), model.config._attn_implementation) == (
            type(expected),
            expected.config._attn_implementation,
        )


def test_experts_that_are_stored_stacked(tmp_path):
    dense = tiny_model("qwen3_moe")
    dense.save_pretrained(tmp_path, save_original_format=False)
    assert_same_state(ng.load(tmp_path, weights="int4", device="cpu"), ng.quantize_model(dense))


def test_the_result_saves_as_a_standard_checkpoint(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "dense")
    model = from_pretrained(tmp_path / "dense", NarrowgaugeConfig(), device_map="auto")
    model.save_pretrained(tmp_path / "out")
    assert "narrowgauge" not in (tmp_path / "out" / "config.json").read_text()
    assert_same_state(ng.load(tmp_path / "out"), model)


def test_a_model_without_a_head_and_pickled_weights(tmp_path):
    dense = tiny_model("llama")
    dense.config.save_pretrained(tmp_path)
    torch.save(dense.state_dict(), tmp_path / "pytorch_model.bin")
    model = transformers.AutoModel.from_pretrained(tmp_path, quantization_config=NarrowgaugeConfig())
    assert_same_state(model, ng.quantize_model(dense.model))


def test_bad_settings_are_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="weights is 'int2'"):
        NarrowgaugeConfig(weights="int2")
    with pytest.raises(ValueError, match="skip holds 'head'"):
        from_pretrained(tmp_path, NarrowgaugeConfig(skip="head"))
    with pytest.raises(ValueError, match="one device"):
        from_pretrained(tmp_path, NarrowgaugeConfig(), device_map={"model": "cpu", "lm_head": "disk"})
