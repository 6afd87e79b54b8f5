"""The public pytrees survive pickle, copy, `flax.serialization` and `Exported.serialize`."""

import copy
import pickle

import flax.serialization
import jax
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.harness import I8, python, random

A, B = random((3, 4)), random((4, 6), I8)


def pytrees(seed):
    """One of each class. Every leaf depends on the seed."""
    skip = xdnn.Quantized(random((3, 6), I8, seed), 0.25 + seed, 3 + seed)
    return {
        "Quantized": xdnn.Quantized(
            B + np.int8(seed), random((6,), seed=seed), np.arange(6) + seed
        ),
        "Eltwise": xdnn.Eltwise("leaky_relu", 0.5 + seed),
        "Binary": xdnn.Binary("max", random((6,), seed=seed)),
        "Sum": xdnn.Sum(skip, 2.0 + seed),
        "PRelu": xdnn.PRelu(random((6,), seed=seed)),
        "Dropout": xdnn.Dropout(jax.random.key(seed), 0.25 + seed / 4),
    }


def layer(trees):
    post_ops = [trees[name] for name in ("Eltwise", "Binary", "Sum", "PRelu", "Dropout")]
    return xdnn.matmul(A, trees["Quantized"], post_ops=post_ops)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(got).dtype == jax.typeof(wanted).dtype and np.all(got == wanted)


def test_every_public_pytree_is_covered():
    classes = [name for name in xdnn.__all__ if isinstance(getattr(xdnn, name), type)]
    assert sorted(classes) == sorted(pytrees(0))


def through_export(trees):
    program = jax.export.export(jax.jit(lambda trees: trees))(pytrees(0))
    return jax.export.deserialize(program.serialize()).call(trees)


ROUND_TRIPS = {
    "copy": lambda trees: {name: copy.copy(tree) for name, tree in trees.items()},
    "deepcopy": copy.deepcopy,
    "pickle": lambda trees: pickle.loads(pickle.dumps(trees)),
    "state dict": lambda trees: flax.serialization.from_state_dict(
        pytrees(0), flax.serialization.to_state_dict(trees)
    ),
    "bytes": lambda trees: flax.serialization.from_bytes(
        pytrees(0), flax.serialization.to_bytes(trees)
    ),
    "export": through_export,
}


@pytest.mark.parametrize("way", ROUND_TRIPS)
def test_round_trips(way, native):
    trees = pytrees(1)
    restored = ROUND_TRIPS[way](trees)
    assert_identical(restored, trees)
    np.testing.assert_array_equal(layer(restored), layer(trees))
    weights = restored["Quantized"]
    np.testing.assert_allclose(weights.dequantize(), oracle.dequantize(weights), rtol=1e-6)


def test_the_names_in_a_state_dict():
    state = flax.serialization.to_state_dict(pytrees(0))
    assert {name: " ".join(fields) for name, fields in state.items()} == {
        "Quantized": "values scale zero_point",
        "Eltwise": "alpha beta",
        "Binary": "operand",
        "Sum": "previous scale",
        "PRelu": "slope",
        "Dropout": "key rate",
    }


@pytest.mark.parametrize(("state", "found"), [({"values": B}, r"\['values'\]"), (B, "a ndarray")])
def test_a_state_of_another_kind_is_refused(state, found):
    with pytest.raises(ValueError, match=f"Quantized must have the fields .* not {found}, .*/w"):
        flax.serialization.from_state_dict({"w": pytrees(0)["Quantized"]}, {"w": state})


def test_a_new_process_that_imports_flax_last(tmp_path):
    def rescale(w, post_op):
        return xdnn.Quantized(w.values, w.scale * post_op.alpha, w.zero_point)

    arguments = xdnn.Quantized(np.int8([1, 2]), 0.5, 1), xdnn.Eltwise("elu", 4.0)
    (tmp_path / "program").write_bytes(jax.export.export(jax.jit(rescale))(*arguments).serialize())
    (tmp_path / "state").write_bytes(flax.serialization.to_bytes(arguments[0]))
    script = """
import importlib.machinery, pathlib, sys
import jax, numpy as np
import jax_xpu_dnn as xdnn
folder, target = pathlib.Path(sys.argv[1]), xdnn.Quantized(np.int8([0, 0]), 1.0)
assert "flax" not in sys.modules
from flax import serialization
assert isinstance(serialization.__loader__, importlib.machinery.SourceFileLoader)
w = serialization.from_bytes(target, (folder / "state").read_bytes())
program = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
print(program.call(w, xdnn.Eltwise("elu", 6.0)).dequantize())
"""
    result = python("-c", script, tmp_path)
    assert result.stdout == "[0. 3.]\n", result.stderr


def test_a_new_process_that_imports_flax_first():
    script = """
from flax import serialization
import jax_xpu_dnn as xdnn
print(serialization.to_state_dict(xdnn.PRelu(0.5)))
"""
    result = python("-c", script)
    assert result.stdout == "{'slope': 0.5}\n", result.stderr
