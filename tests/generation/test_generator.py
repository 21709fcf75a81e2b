"""Folders, text, streams, threads and saved files."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import onnxc

from support.generators import END, SIZE, START, decoder, prompt_of, write_folder
from support.hub import Hub
from support.models import parse

CHAT = [{"role": "user", "content": "Hi"}]


def test_text_and_chats_become_tokens(generator, oracle):
    oracle.check(list("Héllo".encode()), generator.generate("Héllo", max_new_tokens=3))
    chat = [START, *b"user: Hi", END, START, *b"assistant: "]
    oracle.check(chat, generator.generate(CHAT, max_new_tokens=3))
    oracle.check([START], generator.generate(bos_token_id=START, max_new_tokens=3))


def test_a_stream_never_splits_a_character_and_flushes_the_last(generator):
    schema = {"const": "é日"}
    pieces = [piece.text for piece in generator.stream("a", json_schema=schema)]
    assert pieces == ['"', "", "é", "", "", "日", '"', ""]
    cut = [piece.text for piece in generator.stream("a", json_schema=schema, max_new_tokens=5)]
    assert cut == ['"', "", "é", "", "\N{REPLACEMENT CHARACTER}"]
    settings = {"do_sample": True, "seed": 0, "temperature": 9.0, "top_k": 0, "min_new_tokens": 300}
    result = generator.generate("a", max_new_tokens=300, **settings)
    assert result.text == bytes(x for x in result.tokens if x < 256).decode(errors="replace")


def test_streams_may_be_interleaved_and_abandoned(generator, oracle, fed):
    prompts = prompt_of(30), prompt_of(30)[:20] + prompt_of(4)
    expected = [generator.generate(x, max_new_tokens=5).tokens for x in prompts]
    streams = [generator.stream(x) for x in prompts]
    rounds = [[next(stream).token for stream in streams] for _ in range(5)]
    assert list(map(list, zip(*rounds))) == expected
    streams[0].close()
    fed.clear()
    oracle.check(prompts[0], generator.generate(prompts[0], max_new_tokens=1))
    assert fed == [1]


def test_threads_share_a_generator(generator, oracle):
    prompts = [prompt_of(20) + prompt_of(n) for n in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: generator.generate(x, max_new_tokens=12), prompts))
    for prompt, result in zip(prompts, results):
        oracle.check(prompt, result)


def test_a_large_batch_gives_what_each_prompt_gives(generator):
    prompts = ["one", CHAT, *(prompt_of(n) for n in range(1, 18))]
    settings = {"do_sample": True, "seed": 5, "max_new_tokens": 6}
    expected = [generator.generate(x, **settings).tokens for x in prompts]
    assert [x.tokens for x in generator.generate_batch(prompts, **settings)] == expected
    assert generator.generate_batch([]) == []
    with pytest.raises(onnxc.InputError, match="a list of prompts"):
        generator.generate_batch("one")


def test_neither_a_saved_generator_nor_a_cached_one_needs_the_compiler(generator, folder, tmp_path):
    generator.save(path := tmp_path / "m.onnxc")
    script = f"""if True:
        import sys, onnxc
        sys.modules.update(dict.fromkeys(["numba", "networkx", "onnx", "torch", "transformers"]))
        for source in sys.argv[1:]:
            print(onnxc.Generator(source).generate({CHAT}, max_new_tokens=4).tokens)"""
    printed = subprocess.check_output([sys.executable, "-c", script, path, folder], text=True)
    assert printed.splitlines() == [str(generator.generate(CHAT, max_new_tokens=4).tokens)] * 2


def test_a_saved_generator_is_checked(generator, tmp_path):
    generator.save(path := tmp_path / "m.onnxc")
    with pytest.raises(onnxc.ArtifactError, match=r"open it with onnxc\.Generator"):
        onnxc.load(path)
    with pytest.raises(onnxc.InputError, match="takes only threads"):
        onnxc.Generator(path, precision="int8")
    whole = path.read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (20, 90, -99))
    for contents in whole[:12], whole[:300], whole[:-1], whole + b" ", *flipped:
        path.write_bytes(contents)
        with pytest.raises(onnxc.ArtifactError, match=r"truncated|damaged"):
            onnxc.Generator(path)


def test_a_changed_model_is_compiled_again(tmp_path):
    model = decoder("concat")
    before = onnxc.Generator(write_folder(tmp_path, {"model.onnx": model}))
    [head] = (x for x in model.graph.initializer if x.name == "head")
    head.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(head)[:, ::-1], "head"))
    after = onnxc.Generator(write_folder(tmp_path, {"model.onnx": model}))
    [old], [new] = (x.generate("a", max_new_tokens=1).tokens for x in (before, after))
    assert old + new == head.dims[1] - 1


def test_a_folder_of_genai(generator, folder, tmp_path):
    model = decoder("concat")
    for info in model.graph.input[2:6]:
        info.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    onnx.save(model, tmp_path / "text.onnx", save_as_external_data=True, location="text.onnx.data")
    config = {"decoder": {"filename": "text.onnx", "head_size": SIZE}, "context_length": 40}
    contents = {"model": config | {"eos_token_id": [END]}, "search": {"max_length": 7, "top_k": 1}}
    (tmp_path / "genai_config.json").write_text(json.dumps(contents))
    ids_only = onnxc.Generator(tmp_path)
    assert ids_only.generate([1, 2]).tokens == generator.generate([1, 2], max_length=7).tokens
    with pytest.raises(onnxc.InputError, match=r"needs a tokenizer\.json"):
        ids_only.generate("a")
    with pytest.raises(onnxc.InputError, match="context is 40"):
        ids_only.generate([1] * 41)


def test_a_variant_on_the_hub_with_its_own_defaults(
    generator, folder, tmp_path, monkeypatch, caplog
):
    hub = Hub(tmp_path, monkeypatch)
    for path in folder.glob("*.json"):
        shutil.copy(path, hub.place("a/b", path.name))
    hub.place("a/b", "generation_config.json").write_text('{"max_new_tokens": 2, "typical_p": 0.5}')
    hub.place("a/b", "onnx/model_fp16.onnx").write_text("unread")
    shutil.copy(folder / "model.onnx", hub.place("a/b", "onnx/model_q4.onnx"))
    with pytest.raises(onnxc.ModelError, match=r"file=:\n  onnx/model_fp16.onnx\n  onnx/model_q4"):
        onnxc.Generator("hf://a/b")
    remote = onnxc.Generator("hf://a/b", file="model_q4.onnx")
    assert remote.generate("a").tokens == generator.generate("a", max_new_tokens=2).tokens
    assert len(remote.generate("a", max_length=5).tokens) == 4
    assert "onnx/model_fp16.onnx" not in hub.fetched and "typical_p" in caplog.text


def test_a_variant_in_a_folder_of_its_own(generator, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "cpu" / "int4")
    variant = onnxc.Generator(tmp_path, file="cpu/int4/model.onnx")
    assert (
        variant.generate("a", max_new_tokens=3).text == generator.generate("a", max_length=4).text
    )


def test_calibration_takes_texts(folder, oracle):
    rounded = onnxc.Generator(folder, precision="int8", calibration=["Some text", "and more " * 70])
    result = rounded.generate("Some", max_new_tokens=1)
    error = abs(result.logprobs[0] - oracle.logprobs(list(b"Some"))[-1, result.tokens[0]])
    assert 1e-5 < error < 0.3


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "cannot read the chat template"),
    ],
)
def test_a_chat_template_runs_in_a_sandbox(folder, tmp_path, template, complaint):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(onnxc.Error, match=complaint):
        onnxc.Generator(tmp_path).generate(CHAT)


def test_a_folder_that_cannot_be_driven_says_why(tmp_path):
    def refusal(models):
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
        with pytest.raises(onnxc.Error) as caught:
            onnxc.Generator(write_folder(tmp_path, models))
        return str(caught.value)

    text = "(int64[B, L] input_ids) => (float[B, L, 2] logits) { logits = Gather(w, input_ids) }"
    extra = decoder("concat")
    extra.graph.input.append(onnx.helper.make_tensor_value_info("pixel_values", 1, [1, 3]))
    assert "has no .onnx file" in refusal({})
    assert "-with-past" in refusal({"model.onnx": parse(text, w=np.ones((2, 2), np.float32))})
    assert "'pixel_values'" in refusal({"model.onnx": extra})
    halves = {"encoder_model.onnx": extra, "decoder_with_past_model.onnx": extra}
    assert "no decoder_model.onnx" in refusal(halves)
    with pytest.raises(onnxc.ModelError, match="does not exist"):
        onnxc.Generator(tmp_path / "nowhere")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(onnxc.ModelError, match=r"config\.json in .* is not JSON"):
        onnxc.Generator(tmp_path)
