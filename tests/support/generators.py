"""Folders of tiny random generators, in each form that exporters give a cache, and their oracle."""

import json

import numpy as np
import onnx
from onnx import helper
from onnx.numpy_helper import from_array

from support.models import floats, open_reference, parse

HEADS, SHARED, SIZE, LAYERS = 4, 2, 16, 2
WIDTH, VOCABULARY, CONTEXT, WINDOW = HEADS * SIZE, 264, 900, 70
END, START = 256, 257  # after a token for each byte
TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role }}: {% generation %}{{ m.content }}"
    "{% endgeneration %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}"
)
_CONSTANTS = {
    "zero": 0,
    "one": 1,
    "at0": [0],
    "at1": [1],
    "at2": [2],
    "at12": [1, 2],
    "end": [1 << 62],
    "back1": [-1],
    "back_window": [-WINDOW],
    "heads": [0, 0, -1, SIZE],
    "joined": [0, 0, WIDTH],
    "repeats": [1, 1, HEADS // SHARED, 1, 1],
    "grouped": [0, HEADS, -1, SIZE],
    "root": np.float32(SIZE**-0.25),
    "nothing": np.float32(0),
    "hidden": np.finfo(np.float32).min,
}
_MASK = """
    total = Shape<start=1, end=2>(attention_mask)  count = Shape<start=1>(input_ids)
    first = Sub(total, count)  stop = Squeeze(total)  start = Squeeze(first)
    columns = Range(zero, stop, one)  places = Range(start, stop, one)
    rows = Unsqueeze(places, at1)  causal = LessOrEqual(columns, rows)
    real = Cast<to=9>(attention_mask)  spread = Unsqueeze(real, at12)  seen = And(causal, spread)
    bias = Where(seen, nothing, hidden)
"""
_NO_MASK = """
    real = Cast<to=9>(attention_mask)  seen = Unsqueeze(real, at12)
    bias = Where(seen, nothing, hidden)
"""
_LENGTHS = """
    sums = ReduceSum<keepdims=0>(attention_mask, at1)  lasts = Sub(sums, one)
    last_keys = Cast<to=6>(lasts)  total = Shape<start=1>(attention_mask)
    total32 = Cast<to=6>(total)
"""
_SPLIT = "{0}a# = Reshape({0}#, heads)  {0}h# = Transpose<perm=[0, 2, 1, 3]>({0}a#)\n"
_SOFTMAX = """
    kt# = Transpose<perm=[0, 1, 3, 2]>(keys#)  qs# = Mul(qh#, root)  ks# = Mul(kt#, root)
    raw# = MatMul(qs#, ks#)  scores# = Add(raw#, bias)  soft# = Softmax(scores#)
    nan# = IsNaN(soft#)  weights# = Where(nan#, nothing, soft#)  mixed# = MatMul(weights#, values#)
    mt# = Transpose<perm=[0, 2, 1, 3]>(mixed#)  y# = Reshape(mt#, joined)
"""
_REPEAT = "{0}u# = Unsqueeze({0}_all#, at2)  {0}e# = Expand({0}u#, repeats)\n"
_REPEAT += "{1}# = Reshape({0}e#, grouped)\n"
_CONCAT = (
    "".join(map(_SPLIT.format, "qkv"))
    + "k_all# = Concat<axis=2>(past_k#, kh#)  v_all# = Concat<axis=2>(past_v#, vh#)\n"
    + _REPEAT.format("k", "keys")
    + _REPEAT.format("v", "values")
    + _SOFTMAX
)
_WHOLE = "new_k# = Identity(k_all#)  new_v# = Identity(v_all#)\n"
_GROUPED = f"""
    y#, new_k#, new_v# = com.microsoft.GroupQueryAttention<num_heads={HEADS}, kv_num_heads={SHARED},
        do_rotary=1, local_window_size={WINDOW}>(
        q#, k#, v#, past_k#, past_v#, last_keys, total32, cos, sin)
"""
_STANDARD = f"""
    y#, new_k#, new_v# = Attention<q_num_heads={HEADS}, kv_num_heads={SHARED}, softcap=9.0>(
        q#, k#, v#, seen, past_k#, past_v#)
"""
# A token is mixed with the one before, which the state remembers.
_CONVOLUTION = """
    both = Concat<axis=1>(past_conv, placed)  before = Slice(both, at0, back1, at1)
    present_conv = Slice(both, back1, end, at1)  x0 = Add(placed, before)
"""
# The cache keeps only a window of rows, and the mask is cut to match.
_SHORTENED = """
    new_k# = Slice(k_all#, back_window, end, at2)  new_v# = Slice(v_all#, back_window, end, at2)
"""
_WINDOW_MASK = """
    kept = Shape<start=2, end=3>(past_k0)  count = Shape<start=1>(input_ids)
    total = Add(kept, count)  stop = Squeeze(total)  start = Squeeze(kept)
    columns = Range(zero, stop, one)  places = Range(start, stop, one)
    rows = Unsqueeze(places, at1)  causal = LessOrEqual(columns, rows)
    oldest = Add(rows, back_window)
    recent = GreaterOrEqual(columns, oldest)  seen = And(causal, recent)
    bias = Where(seen, nothing, hidden)
"""
_CROSS = """
    cq# = MatMul(z#, Wc#)  cqa# = Reshape(cq#, heads)  cqh# = Transpose<perm=[0, 2, 1, 3]>(cqa#)
    cm# = Attention(cqh#, cross_k#, cross_v#, source_seen)
    ct# = Transpose<perm=[0, 2, 1, 3]>(cm#)  cy# = Reshape(ct#, joined)  x@ = Add(z#, cy#)
"""
_PROJECTION = "c{0}# = MatMul(encoder_hidden_states, W{0}#)  c{0}a# = Reshape(c{0}#, heads)\n"
_PROJECTION += "cross_{0}# = Transpose<perm=[0, 2, 1, 3]>(c{0}a#)\n"
_SOURCE_MASK = """
    source_real = Cast<to=9>(encoder_attention_mask)  source_wide = Unsqueeze(source_real, at12)
    ids_shape = Shape<start=1>(input_ids)  source_shape = Concat<axis=0>(ids_shape, at1)
    source_seen = Expand(source_wide, source_shape)
"""
FORMS = {
    "concat": (_MASK, _CONCAT + _WHOLE),
    "grouped": (_LENGTHS, _GROUPED),
    "standard": (_MASK, _STANDARD),
    "convolution": (_MASK, _CONCAT + _WHOLE),
    "window": (_WINDOW_MASK, _CONCAT + _SHORTENED),
}


def _each_layer(text):
    return "".join(text.replace("#", str(n)).replace("@", str(n + 1)) for n in range(LAYERS))


def _weights():
    widths = {"q": WIDTH, "k": SHARED * SIZE, "v": SHARED * SIZE, "o": WIDTH, "c": WIDTH}
    layers = {
        f"W{name}{n}": floats(WIDTH, width, seed=ord(name) + 100 * n) / WIDTH**0.5
        for name, width in widths.items()
        for n in range(LAYERS)
    }
    angles = np.arange(CONTEXT, dtype=np.float32)[:, None] * 0.3 ** np.arange(SIZE // 2, dtype="f")
    tables = {"embedding": floats(VOCABULARY, WIDTH), "placing": floats(CONTEXT, WIDTH)}
    tables |= {"head": floats(WIDTH, VOCABULARY) / 4, "cos": np.cos(angles), "sin": np.sin(angles)}
    return _CONSTANTS | layers | tables


def _model(inputs, outputs, body):
    """The text has short names for the states, and the model has Optimum's."""
    model = parse(f"({inputs}) => ({outputs}) {{ {body} }}", opset=23, **_weights())
    names = {"past_conv": "past_conv.0", "present_conv": "present_conv.0"}
    own = ".decoder" * ("cross" in inputs + outputs)
    for n in range(LAYERS):
        for kind in "key", "value":
            side = "past_key_values" if "cross" in inputs else "present"
            names[f"cross_{kind[0]}{n}"] = f"{side}.{n}.encoder.{kind}"
            names[f"past_{kind[0]}{n}"] = f"past_key_values.{n}{own}.{kind}"
            names[f"new_{kind[0]}{n}"] = f"present.{n}{own}.{kind}"
    for node in model.graph.node:
        for listed in node.input, node.output:
            listed[:] = [names.get(name, name) for name in listed]
    for info in *model.graph.input, *model.graph.output:
        info.name = names.get(info.name, info.name)
    return model


def _states(stem, rows):
    shape = f"float[B, {SHARED}, {rows}, {SIZE}]"
    return _each_layer(f", {shape} {stem}_k#, {shape} {stem}_v#")


def decoder(form, mask=None, cross=None):
    """`cross` is "input" or "output", for where an encoder-decoder has its source's keys."""
    own_mask, attention = FORMS[form]
    inputs = "int64[B, L] input_ids, int64[B, T] attention_mask" + _states("past", "P")
    outputs = f"float[B, L, {VOCABULARY}] logits" + _states("new", "T")
    body = (mask or own_mask) + "tokens = Gather(embedding, input_ids)\n"
    if form == "grouped":
        body += "placed = Identity(tokens)\n"
    elif cross:  # as old exports of Whisper and BART find their positions
        body += "where = Slice(placing, first, total)  placed = Add(tokens, where)\n"
    else:
        inputs += ", int64[B, L] position_ids"
        body += "where = Gather(placing, position_ids)  placed = Add(tokens, where)\n"
    if form == "convolution":
        inputs += f", float[B, 1, {WIDTH}] past_conv"
        outputs += f", float[B, 1, {WIDTH}] present_conv"
    body += _CONVOLUTION if form == "convolution" else "x0 = Identity(placed)\n"
    if cross:
        inputs += ", int64[B, S] encoder_attention_mask"
        body += _SOURCE_MASK
    if cross == "output":
        inputs += f", float[B, S, {WIDTH}] encoder_hidden_states"
        outputs += _states("cross", "S")
        body += _each_layer("".join(map(_PROJECTION.format, "kv")))
    elif cross:
        inputs += _states("cross", "S")
    layer = "q# = MatMul(x#, Wq#)  k# = MatMul(x#, Wk#)  v# = MatMul(x#, Wv#)\n" + attention
    layer += "o# = MatMul(y#, Wo#)  z# = Add(x#, o#)\n" + (
        _CROSS if cross else "x@ = Identity(z#)\n"
    )
    return _model(inputs, outputs, f"{body} {_each_layer(layer)} logits = MatMul(x{LAYERS}, head)")


def merged(is_causal=True):
    """As Optimum merges decoders. Old exports of the branch with a past have no causal mask."""
    model = decoder("concat")
    graph, branches = model.graph, {}
    for name, mask in ("then_branch", None if is_causal else _NO_MASK), ("else_branch", None):
        inner = decoder("concat", mask).graph
        branches[name] = helper.make_graph(inner.node, name, [], inner.output)
    del graph.node[:]
    outputs = [info.name for info in graph.output]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], outputs, **branches))
    graph.input.append(
        helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    )
    return model


def rescaling(limit):
    """As GenAI builds Phi-3: every position turns by other angles once there are over `limit`."""
    model = decoder("grouped")
    graph, branches = model.graph, {}
    for name, pace in ("then_branch", 0.2), ("else_branch", 0.3):
        count = CONTEXT if name == "then_branch" else limit
        angles = np.arange(count, dtype="f")[:, None] * pace ** np.arange(SIZE // 2, dtype="f")
        tables = {f"{name}_cos": np.cos(angles), f"{name}_sin": np.sin(angles)}
        nodes = [helper.make_node("Constant", [], [x], value=from_array(tables[x])) for x in tables]
        outputs = [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in tables]
        branches[name] = helper.make_graph(nodes, name, [], outputs)
    weights = [x for x in graph.initializer if x.name not in ("cos", "sin")]
    del graph.initializer[:]
    graph.initializer.extend([*weights, from_array(np.array([limit]), "limit")])
    place = [node.output[0] for node in graph.node].index("total") + 1
    graph.node.insert(place, helper.make_node("If", ["is_long"], ["cos", "sin"], **branches))
    graph.node.insert(place, helper.make_node("Greater", ["total", "limit"], ["is_long"]))
    return model


def encoder(of_text):
    inputs, body = f"float[B, 6, {WIDTH}] input_features", "x = Identity(input_features)"
    if of_text:
        inputs = "int64[B, S] input_ids, int64[B, S] attention_mask"
        body = "x = Gather(embedding, input_ids)"
    output = f"float[B, S, {WIDTH}] last_hidden_state"
    return _model(inputs, output, f"{body}  last_hidden_state = MatMul(x, Wo0)")


def tokenizer():
    """GPT-2's spelling of bytes, with no merges."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    letters = {chr(byte): byte for byte in plain} | {chr(256 + n): x for n, x in enumerate(others)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = {"</s>": END, "<s>": START}
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    return {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 4,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "added_tokens": [
            {"id": n, "content": x, "special": True, **flags} for x, n in added.items()
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": letters | added, "merges": []},
    }


def write_folder(folder, models, **defaults):
    """`models` are by their paths, and `defaults` are the generation config."""
    for name, model in models.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / name)
    files = {
        "config": {"max_position_embeddings": CONTEXT},
        "generation_config": {"eos_token_id": END, **defaults},
        "tokenizer": tokenizer(),
        "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
    }
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def write_encoder_decoder(folder, of_text=True, **defaults):
    models = {
        "encoder_model.onnx": encoder(of_text),
        "decoder_model.onnx": decoder("concat", cross="output"),
        "decoder_with_past_model.onnx": decoder("concat", cross="input"),
    }
    return write_folder(folder, models, decoder_start_token_id=START, **defaults)


class Oracle:
    """ONNX Runtime on the whole sequence each time, so that no cache is involved."""

    def __init__(self, model, **fixed):
        self._run, self._fixed = open_reference(model), fixed
        self._inputs = [info.name for info in model.graph.input]

    def logits(self, tokens):
        """Return those of the token after each of the tokens."""
        ids = np.array([tokens])
        feed = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(tokens))[None],
            "past_conv.0": np.zeros((1, 1, WIDTH), np.float32),
            **self._fixed,
        }
        empty = np.zeros((1, SHARED, 0, SIZE), np.float32)
        return self._run({x: feed.get(x, empty) for x in self._inputs})[0][0].astype(np.float64)

    def logprobs(self, tokens):
        logits = self.logits(tokens)
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    def check(self, prompt, result, tolerance=2e-4):
        """The result must be greedy, and have the right log-probabilities."""
        rows = self.logprobs([*prompt, *result.tokens[:-1]])[len(prompt) - 1 :]
        chosen = rows[np.arange(len(rows)), result.tokens]
        np.testing.assert_allclose(result.logprobs, chosen, rtol=0, atol=tolerance)
        np.testing.assert_allclose(chosen, rows.max(axis=1), rtol=0, atol=tolerance)


def source_oracle(feed):
    """Return the oracle of the encoder-decoder, for one source."""
    [states] = open_reference(encoder("input_ids" in feed))(feed)
    mask = np.ones(states.shape[:2], np.int64)
    model = decoder("concat", cross="output")
    return Oracle(model, encoder_hidden_states=states, encoder_attention_mask=mask)


def prompt_of(length, seed=0):
    return np.random.default_rng([seed, length]).integers(0, 256, length).tolist()
