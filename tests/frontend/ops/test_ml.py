from statistics import NormalDist

import numpy as np
import pytest
from onnx import numpy_helper

from onnxc import ModelError
from onnxc.frontend.ops.ml import aggregation

from support.models import floats
from support.single_node import check, ints, run

ML = "ai.onnx.ml."
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
SPLITS = [-np.inf, -1.0, 0.0, 0.5, 2.0, np.inf]


def numbers(*shape, seed=0):
    return floats(*shape, seed=seed).ravel().tolist()


def samples(dtype=np.float32):
    """Return rows whose features often equal a split, or are missing."""
    return (
        np.random.default_rng(0).choice([*SPLITS, -0.0, 0.3, 1.0, np.nan], (200, 4)).astype(dtype)
    )


def forest(prefix, targets_of, modes=MODES, depth=5, positive=False):
    """Return the attributes of six random trees. The first is a lone leaf, and one is a chain."""
    generator, nodes, weights = np.random.default_rng(1), [], []

    def grow(tree, levels):
        number, position = sum(node[0] == tree for node in nodes), len(nodes)
        nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0, 0))
        if levels:
            sides = grow(tree, levels - 1), grow(tree, generator.integers(min(levels, 3)))
            test = generator.choice(modes), generator.integers(4), generator.choice(SPLITS)
            nodes[position] = (tree, number, *test, *sides, generator.integers(2))
        else:
            draw = (lambda: generator.random() / 6) if positive else generator.normal
            weights.extend((tree, number, target, draw()) for target in targets_of(tree))
        return number

    for tree in range(6):
        grow(tree, min(tree, 1) * depth)
    fields = "treeids nodeids modes featureids values truenodeids falsenodeids"
    names = [f"nodes_{field}" for field in (*fields.split(), "missing_value_tracks_true")]
    names += [f"{prefix}_{field}" for field in ("treeids", "nodeids", "ids", "weights")]
    columns = (*zip(*nodes), *zip(*weights))
    return {name: np.array(column).tolist() for name, column in zip(names, columns, strict=True)}


@pytest.fixture(params=["walks", "masks"])
def each_method(request, monkeypatch):
    monkeypatch.setattr(aggregation, "masks_are_faster", lambda *_: request.param == "masks")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tree_comparisons(mode, dtype, each_method):
    trees = forest("target", lambda _: [0], [mode])
    check(ML + "TreeEnsembleRegressor", samples(dtype), n_targets=1, **trees)


@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets_of", [lambda tree: [tree % 4 % 3], lambda _: [0, 2]])
def test_tree_aggregates(function, targets_of, each_method):
    settings = {
        "n_targets": 4,
        "base_values": [0.5, 0.0, -1.0, 0.0],
        "aggregate_function": function,
    }
    check(ML + "TreeEnsembleRegressor", samples(), **settings, **forest("target", targets_of))


def test_deep_trees(each_method):
    trees = forest("target", lambda _: [0], ["BRANCH_NEQ"], depth=27)
    check(ML + "TreeEnsembleRegressor", samples(), n_targets=1, **trees)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_tree_classifier(transform):
    settings = {"classlabels_int64s": [7, 3, 5], "post_transform": transform, "outputs": 2}
    check(
        ML + "TreeEnsembleClassifier", samples(), **settings, **forest("class", lambda _: range(3))
    )


@pytest.mark.parametrize(
    ("positive", "settings"),
    [(True, {}), (False, {}), (False, {"post_transform": "LOGISTIC", "base_values": [0.3]})],
)
def test_binary_tree_classifier(positive, settings):
    trees = forest("class", lambda _: [0], positive=positive)
    check(
        ML + "TreeEnsembleClassifier",
        samples(),
        classlabels_int64s=[4, 9],
        outputs=2,
        **settings,
        **trees,
    )


def test_tree_with_sets(each_method):
    tables = {
        "nodes_modes": np.uint8([6, 6, 1]),
        "nodes_splits": np.float32([0, 0, 0.5]),
        "membership_values": np.float32([1, 2, -1, np.nan, 0, np.nan]),
        "leaf_weights": floats(4),
    }
    check(
        ML + "TreeEnsemble",
        samples(),
        ml_opset=5,
        n_targets=2,
        tree_roots=[0],
        nodes_featureids=[3, 1, 0],
        nodes_truenodeids=[1, 0, 2],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 3],
        nodes_falseleafs=[0, 1, 1],
        nodes_missing_value_tracks_true=[1, 0, 1],
        leaf_targetids=[0, 1, 1, 0],
        **{name: numpy_helper.from_array(table) for name, table in tables.items()},
    )


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_truenodeids", 999, "does not have"),
        ("nodes_featureids", 4, "number of features"),
        ("nodes_featureids", -1, "out of range"),
        ("target_ids", 1, "out of range"),
    ],
)
def test_broken_trees(field, value, message):
    trees = forest("target", lambda _: [0])
    trees[field][1] = value
    with pytest.raises(ModelError, match=message):
        run(ML + "TreeEnsembleRegressor", samples(), n_targets=1, **trees)


@pytest.mark.parametrize(("rows", "labels"), [(3, [5, 1, 2]), (1, [0, 1])])
def test_linear_models(rows, labels):
    weights = {"coefficients": numbers(rows, 4), "intercepts": numbers(rows)}
    check(ML + "LinearRegressor", floats(9, 4), targets=rows, **weights)
    check(ML + "LinearClassifier", floats(9, 4), classlabels_ints=labels, outputs=2, **weights)


def test_probit():
    chances = np.float32([[1e-6], [0.01], [0.5], [0.8], [0.9999]])
    expected = np.float32([[NormalDist().inv_cdf(float(p))] for [p] in chances])
    check(
        ML + "LinearRegressor",
        chances,
        coefficients=[1.0],
        post_transform="PROBIT",
        expected=[expected],
    )


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor(kernel, one_class):
    machine = {"support_vectors": numbers(5, 4), "coefficients": numbers(5), "rho": [0.2]}
    settings = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "one_class": one_class}
    check(ML + "SVMRegressor", floats(9, 4), n_supports=5, **machine, **settings)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_svm_classifier(classes, has_probabilities):
    pairs, counts = classes * (classes - 1) // 2, [2, 3, 1, 2][:classes]
    fit = {"prob_a": numbers(pairs, seed=1), "prob_b": numbers(pairs, seed=2)}
    check(
        ML + "SVMClassifier",
        floats(30, 4),
        outputs=2,
        classlabels_ints=[8, 6, 4, 2][:classes],
        kernel_type="RBF",
        kernel_params=[0.3, 0.0, 0.0],
        vectors_per_class=counts,
        support_vectors=numbers(sum(counts), 4),
        coefficients=numbers(classes - 1, sum(counts)),
        rho=(floats(pairs) / 9).tolist(),
        **(fit if has_probabilities else {}),
    )


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(norm):
    check(ML + "Normalizer", floats(4, 3) * np.float32([[1], [0], [1], [1]]), norm=norm)


def test_preprocessing():
    whole = ints([1, -3, 7], [0, 7, 2])
    check(ML + "Scaler", whole, offset=numbers(3), scale=numbers(3, seed=1))
    check(ML + "Binarizer", floats(3, 4), threshold=0.2)
    check(ML + "Imputer", samples(), imputed_value_floats=numbers(4), replaced_value_float=np.nan)
    check(ML + "Imputer", whole, imputed_value_int64s=[5], replaced_value_int64=7)
    check(ML + "ArrayFeatureExtractor", floats(5), ints([4], [0]))
    check(ML + "FeatureVectorizer", floats(2, 3), floats(2, 2), inputdimensions=[2, 4])
    check(ML + "OneHotEncoder", whole, cats_int64s=[7, 1, 4])


def test_label_encoder():
    keys = np.random.default_rng(0).permutation(50)[:37].tolist()
    check(ML + "LabelEncoder", np.arange(-2, 52), keys_int64s=keys, values_floats=numbers(37))
    settings = {"keys_floats": [np.nan, 2.0, -1.0], "values_int64s": [1, 2, 3], "default_int64": 9}
    check(ML + "LabelEncoder", samples(), ml_opset=4, **settings)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("shape", [(60,), (3, 40), (2, 1)])
def test_tf_idf(mode, shape):
    check(
        "TfIdfVectorizer",
        np.random.default_rng(0).choice([5, -7, 9, 0], shape),
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        pool_int64s=[9, -7, 5, 9, 9, 5, -7, -7, 5, 9, -7, 5, 9, 9],
        ngram_counts=[0, 2, 8],
        ngram_indexes=[3, 0, 1, 2, 6, 5, 4],
        weights=numbers(7),
    )
