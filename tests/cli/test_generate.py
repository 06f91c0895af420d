import io
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from tiny_models import CONTEXT, tiny_llama, tiny_tokenizer

import narrowgauge as ng
from narrowgauge.cli import generate, main


@pytest.fixture
def folder(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def command(folder, capsys):
    def run(*arguments, model=folder):
        capsys.readouterr()
        status = main(["generate", str(model), "--device", "cpu", "--max-new-tokens", "6", *arguments])
        return status, *capsys.readouterr()

    return run


def assert_one_line(result, message):
    status, out, err = result
    lines = [line for line in err.split("\n") if line and not line.startswith("\r")]  # progress bars start with \r
    assert (status, out, len(lines)) == (1, "", 1), err
    assert re.match(f"narrowgauge: .*{message}", lines[0])


@pytest.mark.parametrize("weights", ["int8", "int4", "fp8", "none"])
def test_answer_speed_and_memory(device, folder, command, weights):
    status, out, err = command("--weights", weights, "w5 w6 w7", "--device", device)
    model = ng.load(folder, weights=None if weights == "none" else weights, device=device)
    tokens = model.generate(torch.tensor([[5, 6, 7]], device=device), max_new_tokens=6, do_sample=False)[0, 3:]
    assert (status, out.split()) == (0, [f"w{token}" for token in tokens])
    assert re.search(rf"6 tokens: .* [\d.]+ tokens/s on {device}", err)
    assert f"weights: 0.6 MB before, { {'int8': 0.3, 'fp8': 0.3, 'int4': 0.2, 'none': 0.6}[weights] } MB after" in err
    assert ("Quantising" in err) == (weights != "none")


@pytest.mark.parametrize("cache", ["fp8", "int8"])
def test_an_eight_bit_cache(device, folder, command, cache):
    from narrowgauge.hf import Cache

    model = ng.load(folder, weights="int8", device=device)
    prompt, ours = torch.tensor([[5, 6, 7]], device=device), Cache(model.config, cache)
    tokens = model.generate(prompt, max_new_tokens=6, do_sample=False, past_key_values=ours)[0, 3:]
    assert command("--cache", cache, "w5 w6 w7", "--device", device)[1].split() == [f"w{token}" for token in tokens]


def test_a_quantised_checkpoint_runs_as_it_is(folder, command):
    ng.load(folder, weights="int4", device="cpu").save_pretrained(folder / "int4")
    tiny_tokenizer().save_pretrained(folder / "int4")
    status, out, err = command("w5", model=folder / "int4")
    assert (status, out) == command("--weights", "int4", "w5")[:2] and "0.2 MB after" in err


def test_the_rate_leaves_out_the_prompt_and_warm_up():
    clock = generate.TokenClock(None)
    clock.times = [0.0, 5.0, 8.0, 8.5, 9.0]
    assert clock.summary() == "4 tokens: the first in 5.00 s, then 2.0 tokens/s"
    clock.times = [0.0, 5.0]
    assert clock.summary() == "1 token: the first in 5.00 s"


def test_the_chat_template_is_used(folder, command):
    spelled_out = command("w9 w5 w8")[1]
    assert command("w5")[1] != spelled_out
    template = "w9 {{ messages[0].content }}{% if add_generation_prompt %} w8{% endif %}"
    tiny_tokenizer(template).save_pretrained(folder)
    assert command("w5")[1] == spelled_out


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("last_newline", [False, True])
def test_a_prompt_file_reads_the_same_however_it_was_saved(monkeypatch, mark, ending, last_newline):
    text = "  Caf\u00e9?\n\n\tWhy "
    pipe(monkeypatch, (mark + text + "\n" * last_newline).replace("\n", ending).encode())
    assert generate.read_prompt("-") == text


@pytest.mark.parametrize("arguments", [(), ("-",)])
def test_prompt_from_standard_input(command, monkeypatch, arguments):
    pipe(monkeypatch, b"w5 w6\n")
    assert command(*arguments)[:2] == command("w5 w6")[:2]


def test_a_seed_repeats_a_sample(command):
    first, again, other = (command("w5", "--temperature", "1", "--seed", seed)[1] for seed in "112")
    assert first == again != other


def test_the_answer_stops_at_the_end_of_the_context(command):
    assert len(command("w5 " * (CONTEXT - 2))[1].split()) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["w5 " * CONTEXT], f"the prompt has {CONTEXT} tokens"),
        ([" "], "the prompt is empty"),
        (["w5", "--max-new-tokens", "0"], "--max-new-tokens is 0"),
        (["w5", "--temperature", "nan"], "--temperature is nan"),
        (["w5", "--temperature", "1e-40"], "--temperature is 1e-40"),
        (["w5", "--temperature", "1e300"], "--temperature is 1e"),
        (["w5", "--seed", str(2**64)], "--seed is"),
        (["caf\udce9"], "the prompt is not valid UTF-8"),
        (["w5", "--device", "meta"], "device is 'meta'"),
        (["w5", "--device", "gpu"], "device is 'gpu'"),
    ],
)
def test_bad_arguments(command, arguments, message):
    assert_one_line(command(*arguments), message)


@pytest.mark.parametrize("temperature", [generate.COLDEST, generate.HOTTEST])
def test_the_most_extreme_temperatures_work(command, temperature):
    assert command("w5", "--temperature", str(temperature))[0] == 0


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_undecodable_standard_input(command, monkeypatch, encoding):
    pipe(monkeypatch, "caf\u00e9".encode(encoding))
    assert_one_line(command(), "the prompt is not valid UTF-8")


def edit(path, content):
    """A dict changes some keys of a JSON file, and a string replaces the file."""
    path.write_text(json.dumps(json.loads(path.read_text()) | content) if isinstance(content, dict) else content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "[]", "config.json of .* cannot be used"),
        ("config.json", {"num_attention_heads": 3}, "config.json of .* attention heads"),
        ("config.json", {"hidden_act": "unheard-of"}, "settings of .*unheard-of"),
        ("config.json", {"vocab_size": 5}, "gave token 5; this model has only 5"),
        ("generation_config.json", "[]", "settings of .* damaged"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "check its generation_config.json"),
        ("generation_config.json", {"eos_token_id": [[]]}, "check its generation_config.json"),
        ("generation_config.json", {"min_length": "10"}, "check its generation_config.json"),
        ("generation_config.json", {"repetition_penalty": "1.1"}, "check its generation_config.json.*penalty"),
        ("tokenizer.json", "{}", "tokenizer files of .* damaged"),
        ("tokenizer_config.json", "[]", "tokenizer files of .* damaged"),
        ("chat_template.jinja", "{{ raise_exception('no system turn') }}", "chat template of .*no system turn"),
        ("chat_template.jinja", "{% if", "chat template of"),
    ],
)
def test_a_malformed_file(folder, command, name, content, message):
    edit(folder / name, content)
    assert_one_line(command("w5"), message)


@pytest.mark.parametrize("kind", ["TokenizersBackend", "GPT2Tokenizer", "LlamaTokenizer", "T5Tokenizer"])
def test_a_missing_vocabulary(folder, command, kind):
    (folder / "tokenizer.json").unlink()
    edit(folder / "tokenizer_config.json", {"tokenizer_class": kind, "chat_template": "<s>{{ messages[0].content }}"})
    assert_one_line(command("w5"), "tokenizer files of .* missing")


def test_unused_tensors_are_a_warning_of_one_line(folder, command):
    edit(folder / "config.json", {"num_hidden_layers": 1})
    status, _, err = command("w5")
    assert status == 0
    assert re.search(r"^narrowgauge: warning: the model does not use 9 .* these weights$", err, re.M)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "num_beams": 4, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_early_exit": 1},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"dola_layers": "high"},
        {"output_hidden_states": "yes"},
        {"token_healing": True, "use_mtp": True, "is_assistant": True, "force_words_ids": [[5]]},
        {"stop_strings": [], "bad_words_ids": []},
    ],
)
def test_one_answer_comes_a_token_at_a_time_whatever_the_checkpoint_asks(folder, command, settings):
    expected = command("w5 w6 w5 w6 w5")[:2]
    edit(folder / "generation_config.json", settings)
    status, out, err = command("w5 w6 w5 w6 w5")
    assert (status, out) == expected
    assert "6 tokens:" in err


def test_the_checkpoints_stop_strings_end_the_answer(folder, command):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["abcdef"])  # transformers spells this to learn how tokens join
    tokenizer.save_pretrained(folder)
    first = command("w5")[1].split()[0]
    edit(folder / "generation_config.json", {"stop_strings": [first]})
    assert command("w5")[:2] == (0, f"{first}\n")


def test_the_checkpoints_limits_on_tokens_hold(folder, command):
    greedy = command("w5")[1]
    edit(folder / "generation_config.json", {"do_sample": True, "top_k": 1})
    assert command("w5", "--temperature", "100")[1] == greedy
    first = greedy.split()[0]
    edit(folder / "generation_config.json", {"suppress_tokens": [int(first[1:])]})
    status, out, _ = command("w5")
    assert status == 0 and first not in out.split()


@pytest.mark.parametrize("temperature", ["0", "1"])
@pytest.mark.parametrize(
    ("norm", "dtype", "advice"), [(1e6, "float16", "bfloat16"), (torch.nan, "bfloat16", "weights")]
)
def test_logits_that_are_not_finite(folder, command, temperature, norm, dtype, advice):
    model = tiny_llama()
    model.model.norm.weight.data.fill_(norm)
    model.save_pretrained(folder)
    result = command("w5", "--dtype", dtype, "--temperature", temperature)
    assert_one_line(result, f"logits are not finite; .*{advice}$")
    assert "generation" not in result[2]


def test_a_fault_in_a_layer_is_not_blamed_on_the_settings(command, monkeypatch):
    monkeypatch.setattr("narrowgauge.decoder.products.linear", None)
    with pytest.raises(TypeError, match="not callable"):
        command("w5")


def test_a_wrong_folder(command, tmp_path):
    assert_one_line(command("w5", model=tmp_path / "absent"), "absent.* must be a folder")


def test_truncated_weights(folder, command):
    os.truncate(folder / "model.safetensors", 10_000)
    assert_one_line(command("w5"), "cut short at lm_head.weight")


def test_a_missing_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_one_line(command("w5"), "`models` extra")


def test_too_little_memory(device, command, monkeypatch):
    monkeypatch.setattr(generate, "load", lambda *args, **kwargs: torch.empty(1 << 50, device=device))
    assert_one_line(command("w5"), "GPU is out of memory" if device == "cuda" else "machine is out of memory")


def test_interruption_is_quiet_and_bugs_are_not(command, monkeypatch):
    errors = iter([KeyboardInterrupt(), RuntimeError("a bug")])

    def fail(*args, **kwargs):
        raise next(errors)

    monkeypatch.setattr(generate, "load", fail)
    assert command("w5") == (130, "", "\n")
    with pytest.raises(RuntimeError, match="a bug"):
        command("w5")


def test_a_closed_pipe(folder):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "narrowgauge", "generate", folder, "--device", "cpu", "w5"]
    with open(writer, "wb") as closed:
        result = subprocess.run(arguments, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 141
    assert "Error" not in result.stderr


@pytest.mark.hub
def test_a_real_model_answers_sensibly(device, command):
    arguments = ("Why is the sky blue?", "--max-new-tokens", "40", "--device", device)
    status, out, _ = command(*arguments, model="HuggingFaceTB/SmolLM2-135M-Instruct")
    assert status == 0
    assert "scatter" in out
