"""Every form of cache gives what ONNX Runtime gives with no cache at all."""

import numpy as np
import onnx
import pytest

import onnxc

from support.generators import (
    VOCABULARY,
    WIDTH,
    Oracle,
    decoder,
    merged,
    prompt_of,
    rescaling,
    write_folder,
)
from support.models import parse, reference

ENDLESS = {"eos_token_id": None}


def opened(tmp_path, model, name="model.onnx", **options):
    return onnxc.Generator(write_folder(tmp_path, {name: model}), **options)


def kernels(generator):
    steps = generator._bundle.artifacts["decoder"].notes["steps"]
    return [step["kernel"].partition("_")[0] for step in steps]


def check_all_uses(generator, oracle, long, tolerance=2e-4):
    """A long prompt outgrows the cache of a short one. Batches and beams move rows about."""
    for prompt in prompt_of(3), prompt_of(3) + prompt_of(long), prompt_of(3) + prompt_of(61):
        oracle.check(prompt, generator.generate(prompt, max_new_tokens=3, **ENDLESS), tolerance)
    prompts = [prompt_of(length) for length in (5, 67, 1, 20)]
    alone = [generator.generate(x, max_new_tokens=4, **ENDLESS) for x in prompts]
    together = generator.generate_batch(prompts, max_new_tokens=4, eos_token_id=alone[1].tokens[1])
    assert len(together[1].tokens) <= 2 < len(together[0].tokens)
    for prompt, result in zip(prompts, together, strict=True):
        oracle.check(prompt, result, tolerance)
    beams = generator.generate(prompts[0], max_new_tokens=5, num_beams=3, **ENDLESS)
    rows = oracle.logprobs(prompts[0] + beams.tokens)[4:-1]
    np.testing.assert_allclose(beams.logprobs, rows[range(5), beams.tokens], atol=tolerance)


@pytest.mark.parametrize(
    ("form", "updates", "padding"),
    [
        ("concat", 4, "left"),
        ("grouped", 4, "right"),
        ("standard", 4, "left"),
        ("convolution", 4, "left"),
        ("window", 0, None),
    ],
)
def test_each_form(tmp_path, form, updates, padding):
    generator = opened(tmp_path, decoder(form))
    assert kernels(generator).count("update") == updates
    assert kernels(generator).count("attention") == updates // 2
    assert generator._decoder._notes.padding == padding
    check_all_uses(generator, Oracle(decoder(form)), long=600)


@pytest.mark.parametrize("form", ["concat", "grouped"])
def test_on_the_emulator(tmp_path, form):
    generator = opened(tmp_path, decoder(form), target="cuda-emulator")
    assert kernels(generator).count("update") == 4
    assert kernels(generator).count("wholeattention") == 2
    check_all_uses(generator, Oracle(decoder(form)), long=330)


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_merged_decoder_takes_whole_prompts_only_if_it_masks_them(tmp_path, oracle, is_causal):
    generator = opened(tmp_path, merged(is_causal), "onnx/decoder_model_merged.onnx")
    oracle.check(prompt_of(9), generator.generate(prompt_of(9), max_new_tokens=4))
    assert kernels(generator).count("update") == 4
    assert (generator._decoder.chunk > 1) == is_causal


def test_a_cache_that_evicts_rows_becomes_one_that_keeps_them(tmp_path):
    model = decoder("grouped")
    for node in (node for node in model.graph.node if node.op_type == "GroupQueryAttention"):
        node.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    check_all_uses(opened(tmp_path, model), Oracle(decoder("grouped")), long=200)


def test_keys_are_computed_again_where_the_model_rescales_its_positions(tmp_path):
    generator, oracle = opened(tmp_path, rescaling(12)), Oracle(rescaling(12))

    def check(prompt, result, is_greedy=True):
        for n, (token, logprob) in enumerate(zip(result.tokens, result.logprobs, strict=True)):
            row = oracle.logprobs(prompt + result.tokens[:n])[-1]
            assert logprob == pytest.approx(row.max() if is_greedy else row[token], abs=2e-4)

    text, settings = [7, 8, 9] * 180, {"max_new_tokens": 5, **ENDLESS}
    for length in 10, 520, 11, 13, 12:  # each starts as the last one did
        prompt = text[:length]
        check(prompt, generator.generate(prompt, prompt_lookup_num_tokens=3, **settings))
    prompts = [prompt_of(length) for length in (3, 10, 12, 14, 20)]
    for prompt, result in zip(prompts, generator.generate_batch(prompts, **settings), strict=True):
        check(prompt, result)
    for prompt in prompts[1:3]:
        check(prompt, generator.generate(prompt, num_beams=3, **settings), is_greedy=False)


def test_a_cache_that_is_converted_at_both_ends_is_updated_in_place(tmp_path, oracle):
    model = decoder("concat")
    graph, double = model.graph, onnx.TensorProto.DOUBLE
    states = [x for x in (*graph.input, *graph.output) if "." in x.name]
    for names in (x for node in graph.node for x in (node.input, node.output)):
        names[:] = [f"{x}_inner" if "." in x else x for x in names]
    for info in states:
        info.type.tensor_type.elem_type, ends = double, ([info.name], [f"{info.name}_inner"])
        if info.name.startswith("past"):
            graph.node.insert(0, onnx.helper.make_node("Cast", *ends, to=onnx.TensorProto.FLOAT))
        else:
            graph.node.append(onnx.helper.make_node("Cast", *ends[::-1], to=double))
    generator = opened(tmp_path, model)
    assert kernels(generator).count("update") == 4
    oracle.check(prompt_of(9), generator.generate(prompt_of(9), max_new_tokens=4))


@pytest.mark.parametrize("is_fused", [False, True])
def test_dynamic_quantization_is_as_if_each_token_came_alone(tmp_path, is_fused):
    model = decoder("concat")
    codes = np.random.default_rng(0).integers(-60, 60, (WIDTH, VOCABULARY), np.int8)
    text = """(float[B, L, W] x2) => (float[B, L, V] logits) { %s }""" % (
        "logits = com.microsoft.DynamicQuantizeMatMul(x2, codes, step)"
        if is_fused
        else """bytes, unit, origin = DynamicQuantizeLinear(x2)  both = Mul(unit, step)
            whole = MatMulInteger(bytes, codes, origin)  wide = Cast<to=1>(whole)
            logits = Mul(wide, both)"""
    )
    head = parse(text, codes=codes, step=np.float32(0.005))
    del model.graph.node[-1]
    body = onnx.ModelProto.FromString(model.SerializeToString())
    body.graph.output[0].CopyFrom(head.graph.input[0])
    model.graph.node.extend(head.graph.node)
    model.graph.initializer.extend(head.graph.initializer)

    prompts = [prompt_of(length) for length in (9, 4, 30)]
    results = opened(tmp_path, model).generate_batch(prompts, max_new_tokens=3, **ENDLESS)
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        rows = Oracle(body).logits(prompt + result.tokens)[len(prompt) - 1 : -1]
        for row, logprob in zip(rows.astype(np.float32), result.logprobs, strict=True):
            [[[logits]]] = reference(head, {"x2": row[None, None]})
            errors.append(abs(logprob - logits.max() + np.logaddexp.reduce(logits)))
    assert sorted(errors)[-2] < 1e-5  # one code may be at a tie


def test_a_cache_of_halves(folder, oracle):
    generator = onnxc.Generator(folder, cache_dtype="float16")
    check_all_uses(generator, oracle, long=140, tolerance=3e-2)
    [(state, _)] = generator._last
    assert {cache.dtype.name for cache in state.tensors.values()} == {"float16"}


def test_what_lies_in_unused_rows_is_never_read(generator, oracle):
    generator.generate(prompt_of(100), max_new_tokens=1)
    [(state, _)] = generator._last
    for cache in state.tensors.values():
        cache[...] = np.nan
    prompt = prompt_of(70, seed=1)
    oracle.check(prompt, generator.generate(prompt, max_new_tokens=4))
    assert generator._last[0][0] is state


def test_a_prompt_goes_in_chunks_and_a_repeated_start_is_not_read_again(generator, oracle, fed):
    prompt = prompt_of(700)
    first = generator.generate(prompt, max_new_tokens=2, **ENDLESS)
    longer = prompt + first.tokens + prompt_of(5)
    oracle.check(longer, generator.generate(longer, max_new_tokens=1))
    oracle.check(prompt[:50], generator.generate(prompt[:50], max_new_tokens=1))
    assert fed == [188, 512, 1, 6, 1]
