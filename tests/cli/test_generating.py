import io
import json
import re

import numpy as np
import pytest

import onnxc
from onnxc.cli import terminal

from support.generators import WIDTH, decoder, write_encoder_decoder, write_folder
from support.models import floats

SETTINGS = {"max_new_tokens": 5, "suppress_tokens": [*range(ord("a")), *range(ord("i"), 264)]}
LETTERS = f"--set suppress_tokens={str(SETTINGS['suppress_tokens']).replace(' ', '')}"


@pytest.fixture
def generator(cli, tmp_path):
    return onnxc.Generator(write_folder(tmp_path / "tiny", {"model.onnx": decoder("concat")}))


def test_generate_streams_and_ends_with_its_speed(cli, generator):
    done = cli(f"generate tiny Hello -n 5 --temperature 2 --seed 4 {LETTERS}")
    expected = generator.generate("Hello", do_sample=True, temperature=2, seed=4, **SETTINGS)
    assert (done.status, done.out) == (0, expected.text + "\n")
    assert re.search(r"then 4 tokens at [\d,.]+ tokens a second", done.err)
    beams = cli(f"generate tiny Hello -n 5 --chat --set num_beams=2 {LETTERS}")
    chat = [{"role": "user", "content": "Hello"}]
    assert beams.out == generator.generate(chat, num_beams=2, **SETTINGS).text + "\n"
    assert "no setting 'top_q'" in cli("generate tiny Hello --set top_q=1").err


def test_a_model_cannot_steer_the_terminal(cli, generator):
    assert cli("generate tiny a -n 1 --set forced_eos_token_id=27").out == "\\x1b\n"


def test_joiners_and_wide_spaces_are_text(capsys):
    terminal.write(text := "a\u200cb\u200d\xa0\u3000\t\n")
    assert capsys.readouterr().out == text


def test_chat_remembers_the_conversation(cli, generator, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\n"))
    done, messages = cli(f"chat tiny -n 5 --system Hush {LETTERS}"), [("system", "Hush")]
    for line, reply in zip(["One", "Two"], done.out.splitlines(), strict=True):
        messages.append(("user", line))
        chat = [{"role": role, "content": text} for role, text in messages]
        assert reply == generator.generate(chat, **SETTINGS).text
        messages.append(("assistant", reply))


def test_profile_compile_and_bench_take_a_generator(cli, generator):
    kernels = json.loads(cli("profile tiny --past 100 --tokens 3 --json").out)["kernels"]
    assert sum(row["kernel"].startswith("attention") for row in kernels) == 2
    assert cli("compile tiny").out.startswith("Wrote tiny.onnxc")
    rates = json.loads(cli("bench tiny.onnxc --seconds 0 --json").out)["tokens_per_second"]
    assert list(rates) == ["a prompt of 512", "after 64"] and min(rates.values()) > 0
    assert "takes no opt_level" in cli("profile tiny -O 1").err


def test_an_encoder_takes_its_inputs_from_a_file(cli, tmp_path):
    generator = onnxc.Generator(write_encoder_decoder(tmp_path / "speech", of_text=False))
    np.savez("x.npz", input_features=(features := floats(6, WIDTH)))
    expected = generator.generate(inputs={"input_features": features}, **SETTINGS)
    assert cli(f"generate speech -i x.npz -n 5 {LETTERS}").out == expected.text + "\n"
    assert "the encoder and 32 tokens" in cli("bench speech --seconds 0").out
