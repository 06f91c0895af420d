import json
import signal
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints.handmade import assert_same_state, edit_config
from tiny_models import tiny_model, tiny_tokenizer

import narrowgauge as ng
from narrowgauge.cli import main

TEMPLATE = "{% for message in messages %}w1 {{ message.content }}{% endfor %}"


@pytest.fixture
def source(tmp_path):
    tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    tiny_tokenizer(TEMPLATE).save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


@pytest.fixture
def old(tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("config.json", "model-00001-of-00009.safetensors"):
        (tmp_path / "out" / name).write_text("old")
    return tmp_path / "out"


def quantize(*arguments):
    return main(["quantize", *map(str, arguments)])


def assert_untouched(old):
    assert [file.read_text() for file in old.iterdir()] == ["old", "old"]
    assert sorted(path.name for path in old.parent.iterdir()) == ["dense", "out"]


@pytest.mark.parametrize(("weights", "skip"), [("int4", ["lm_head"]), ("fp8", [])])
def test_the_result_is_what_load_gives(device, source, tmp_path, capsys, weights, skip):
    # Published models have settings like these, which transformers loads but will not save.
    (source / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "eos_token_id": [3, 4]}))
    out = tmp_path / "new" / "out"
    assert quantize(source, out, "--weights", weights, "--device", device, "--skip", *skip) == 0
    assert "Quantising" in capsys.readouterr().err
    model = ng.load(out, device=device)
    assert_same_state(model, ng.load(source, weights=weights, skip=skip, device=device))
    assert (model.generation_config.temperature, model.generation_config.eos_token_id) == (0.5, [3, 4])
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    assert list(out.parent.iterdir()) == [out]
    assert {file.stat().st_mode for file in out.iterdir()} == {(source / "config.json").stat().st_mode}


def test_a_folder_is_replaced_only_on_request(source, old, capsys):
    assert quantize(source, old) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert_untouched(old)
    assert quantize(source, old, "--overwrite") == 0
    assert [file.name for file in old.glob("*.safetensors")] == ["model.safetensors"]


def test_what_is_no_old_checkpoint_is_never_replaced(source, old, capsys, monkeypatch):
    (old / "config.json").rename(old / "notes.txt")
    for out, message in [(source, "holds the model"), (old, "no config.json"), (old / "notes.txt", "is a file")]:
        assert quantize(source, out, "--overwrite") == 1
        assert message in capsys.readouterr().err
    monkeypatch.chdir(old)
    assert quantize(source, ".", "--overwrite") == 1
    assert "working directory" in capsys.readouterr().err
    assert_untouched(old)


def test_an_interruption_while_writing_keeps_the_old_folder(source, old, monkeypatch):
    def interrupted(tensors, file, **options):
        Path(file).write_text("half")
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", interrupted)
    with pytest.raises(SystemExit, match="143"):
        quantize(source, old, "--overwrite")
    assert_untouched(old)


@pytest.mark.parametrize("step", ["out", "new"])
def test_an_interruption_while_swapping_keeps_the_old_folder(source, old, monkeypatch, step):
    def rename(path, target, real=Path.rename):
        if path.name != "new":
            real(path, target)
        if path.name == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename)
    assert quantize(source, old, "--overwrite") == 130
    assert_untouched(old)


def test_a_bad_model_is_one_line_and_writes_nothing(source, old, capsys):
    edit_config(source, quantization_config={"quant_method": "gptq", "bits": 3})
    assert quantize(source, old, "--overwrite") == 1
    assert capsys.readouterr().err.endswith("narrowgauge: GPTQ's bits is 3; it must be 4 or 8\n")
    assert_untouched(old)


def test_a_model_without_a_tokenizer_gets_a_warning(source, tmp_path, capsys):
    for file in source.glob("tokenizer*"):
        file.unlink()
    assert quantize(source, tmp_path / "out") == 0
    assert "has no tokenizer" in capsys.readouterr().err


def test_a_vision_tower_is_left_by_default(tmp_path, capsys):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=tiny_model("gemma3_text").config, vision_config=vision)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "dense")
    for options, warned in [((), False), (("--overwrite", "--skip", "lm_head"), True)]:
        assert quantize(tmp_path / "dense", tmp_path / "out", *options) == 0
        assert ("cannot open a quantised vision tower" in capsys.readouterr().err) == warned


@pytest.mark.hub
@torch.no_grad()
def test_a_real_model_answers_under_transformers_and_under_us(tmp_path):
    pytest.importorskip("compressed_tensors")
    assert quantize("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, "--weights", "int8") == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ours = ng.load(tmp_path, dtype=torch.float32, device="cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    answers = [tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0]) for model in (ours, theirs)]
    assert answers[0] == answers[1] and "Paris" in answers[0]
    name = "model.layers.29.self_attn.k_proj"
    assert torch.equal(ours.get_submodule(name).weight.dequantize(), theirs.get_submodule(name).weight)
