"""Encoder-decoders of text, as T5 is, and of sound, as Whisper is."""

import json
import re

import numpy as np
import onnx
import pytest

import onnxc

from support.generators import (
    START,
    WIDTH,
    decoder,
    encoder,
    prompt_of,
    source_oracle,
    tokenizer,
    write_encoder_decoder,
)
from support.models import floats

LANGUAGES = {"<|en|>": 258, "<|fr|>": 259, "<|de|>": 260}
TRANSCRIBE, TRANSLATE, NO_TIMESTAMPS = 261, 262, 263


def text_oracle(tokens):
    return source_oracle({"input_ids": [tokens], "attention_mask": [[1] * len(tokens)]})


@pytest.mark.parametrize("target", ["cpu", "cuda-emulator"])
def test_sources_of_text(tmp_path, target):
    onnxc.Generator(write_encoder_decoder(tmp_path), target).save(tmp_path / "m.onnxc")
    generator, prompts = onnxc.Generator(tmp_path / "m.onnxc"), [prompt_of(n) for n in (7, 2, 30)]
    assert generator._decoder.can_rewind  # so all its caches are in place
    alone = [generator.generate(x, max_new_tokens=5) for x in prompts]
    together = generator.generate_batch(prompts, max_new_tokens=5)
    for prompt, result in zip(prompts * 2, alone + together, strict=True):
        text_oracle(prompt).check([START], result)
    for token in -1, 9999:
        with pytest.raises(onnxc.InputError, match=f"no token {token}"):
            generator.generate([1, token])
    state, _ = generator._prepared(prompts[0], None, generator._settings({}))
    generator._decoder.read(state, [START])
    three = generator._decoder.joined([(state, 0)] * 3).tensors
    assert {name: x.shape[0] for name, x in three.items()} == {
        x: 1 if "encoder" in x else 3 for x in three
    }
    beams = generator.generate(prompts[0], max_new_tokens=4, num_beams=3, eos_token_id=None)
    rows = text_oracle(prompts[0]).logprobs([START, *beams.tokens])
    np.testing.assert_allclose(beams.logprobs, rows[range(4), beams.tokens], atol=2e-4)


def test_whisper_is_told_its_language_or_detects_it(tmp_path):
    config = {
        "lang_to_id": LANGUAGES,
        "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
        "no_timestamps_token_id": NO_TIMESTAMPS,
        "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
        "max_length": 8,
    }
    generator = onnxc.Generator(write_encoder_decoder(tmp_path, of_text=False, **config))
    feeds = [{"input_features": 3 * floats(1, 6, WIDTH, seed=n)} for n in range(6)]
    detected = set()
    for feed, result in zip(feeds, generator.generate_batch(inputs=feeds), strict=True):
        oracle = source_oracle(feed)
        detected.add(language := max(LANGUAGES.values(), key=oracle.logprobs([START])[0].item))
        oracle.check([START, language, TRANSCRIBE, NO_TIMESTAMPS], result)
    assert len(detected) > 1
    assert len(generator.generate(inputs=feed, eos_token_id=None).tokens) == 8
    for name in "fr", "French", "<|fr|>":
        result = generator.generate(inputs=feed, language=name, task="translate")
        oracle.check([START, LANGUAGES["<|fr|>"], TRANSLATE, NO_TIMESTAMPS], result)
    for arguments, complaint in (
        ({"inputs": feed, "language": "klingon"}, "klingon': it has en, fr, de"),
        ({"inputs": feed, "task": "sing"}, "transcribe or translate"),
        ({"inputs": {"input_features": floats(2, 6, WIDTH)}}, "generate_batch"),
        ({"prompt": "a"}, "input_features"),
        ({}, "'input_features' is missing"),
    ):
        with pytest.raises(onnxc.InputError, match=complaint):
            generator.generate(**arguments)


def test_an_encoder_is_calibrated_on_texts(tmp_path):
    texts = [prompt_of(40, seed) for seed in range(4)]
    generator = onnxc.Generator(
        write_encoder_decoder(tmp_path), precision="int8", calibration=texts
    )
    text_oracle(texts[0]).check([START], generator.generate(texts[0], max_new_tokens=3), 0.3)
    sound = write_encoder_decoder(tmp_path / "sound", of_text=False)
    with pytest.raises(onnxc.UnsupportedError, match="input_features"):
        onnxc.Generator(sound, precision="int8", calibration=texts)


def test_whisper_as_genai_builds_it(tmp_path):
    """Its encoder makes the keys of cross-attention, and only its tokenizer has the languages."""
    first, projections = encoder(of_text=False), decoder("concat", cross="output").graph
    first.graph.node.append(
        onnx.helper.make_node("Identity", ["last_hidden_state"], ["encoder_hidden_states"])
    )
    first.graph.node.extend(
        x for x in projections.node if re.match(r"c[kv]a?\d|.*encoder", x.output[0])
    )
    first.graph.output.extend(x for x in projections.output if ".encoder." in x.name)

    def renamed(name):
        name = re.sub(r"(past|present)\w*\.(\d)\.(\w+)\.(\w+)", r"\1_\4_\3_\2", name)
        name = name.replace("_decoder_", "_self_").replace("_encoder_", "_cross_")
        return name.replace("input_features", "audio_features")

    for part, model in ("encoder", first), ("decoder", decoder("concat", cross="input")):
        for names in (x for node in model.graph.node for x in (node.input, node.output)):
            names[:] = list(map(renamed, names))
        for info in *model.graph.input, *model.graph.output:
            info.name = renamed(info.name)
        onnx.save(model, tmp_path / f"{part}.onnx")
    parts = {part: {"filename": f"{part}.onnx"} for part in ("encoder", "decoder")}
    config = {"model": {"type": "whisper", "vocab_size": 51865, "context_length": 8, **parts}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    words = {"startoftranscript": START, "transcribe": TRANSCRIBE, "notimestamps": NO_TIMESTAMPS}
    special, contents = LANGUAGES | {f"<|{word}|>": n for word, n in words.items()}, tokenizer()
    end, _ = contents["added_tokens"]
    contents["added_tokens"] = [end | {"content": x, "id": n} for x, n in special.items()]
    contents["model"]["vocab"].pop("<s>")
    contents["model"]["vocab"] |= special
    (tmp_path / "tokenizer.json").write_text(json.dumps(contents))

    feed = {"input_features": floats(1, 6, WIDTH)}
    result = onnxc.Generator(tmp_path).generate(inputs=feed, language="de")
    source_oracle(feed).check([START, LANGUAGES["<|de|>"], TRANSCRIBE, NO_TIMESTAMPS], result)
