"""Which programs get cuDNN's attention, and that every transformation of them still works."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xpu_dnn as xdnn
from tests.cuda import cudnn_stand_in
from tests.cuda.test_cudnn_attention import on_cudnn
from tests.harness import BF16, F32, assert_close, random, randoms, with_gradients

SHAPE = 3, 80, 2, 16
LENGTHS = np.int32([80, 17, 0])
IS_TOKEN = np.arange(80) < LENGTHS[:, None]


def causal(q, k, v):
    return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0]))


def padded(q, k, v):
    return nn.dot_product_attention(q, k, v, mask=nn.make_attention_mask(IS_TOKEN, IS_TOKEN))


def by_lengths(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=LENGTHS)


def by_hand(q, k, v, fill=-np.inf):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = jnp.where(jnp.tril(jnp.ones((80, 80), bool)), q @ k.mT / 4, fill)
    return (jax.nn.softmax(scores.astype(F32)).astype(v.dtype) @ v).swapaxes(1, 2)


def in_a_loop(q, k, v):
    mask = nn.make_causal_mask(q[..., 0, 0])
    layer = jax.checkpoint(lambda x, _: (nn.dot_product_attention(x, k, v, mask=mask), None))
    return jax.lax.scan(layer, q, length=2)[0]


def with_dropout(q, k, v):
    return nn.dot_product_attention(q, k, v, dropout_rng=jax.random.key(0), dropout_rate=0.5)


def check_against_f32(ours, stock, *args):
    expected = jax.jit(stock)(*(x.astype(F32) for x in args))
    jax.tree.map(functools.partial(assert_close, slack=2e-2), on_cudnn(ours, *args), expected)


@pytest.mark.slow
@pytest.mark.parametrize("function", [causal, padded, by_hand, in_a_loop])
def test_recognised_attention(auto_on_cuda, function):
    both = with_gradients(function)
    check_against_f32(xdnn.accelerate(both), both, *randoms(SHAPE, SHAPE, SHAPE, dtype=BF16))


def _tangent(function):
    return lambda *x: jax.jvp(function, x, x[::-1])


TRANSFORMATIONS = {
    "vmap": lambda f: lambda q, k, v: jax.vmap(with_gradients(f), (0, None, 0))(q, k[0], v),
    "forward over reverse": lambda f: _tangent(with_gradients(f)),
    "reverse over reverse": lambda f: with_gradients(lambda *x: with_gradients(f)(*x)[1][0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(auto_on_cuda, name):
    ours, stock = (
        TRANSFORMATIONS[name](functools.partial(each.dot_product_attention, is_causal=True))
        for each in (xdnn, jax.nn)
    )
    check_against_f32(ours, stock, *randoms(SHAPE, SHAPE, SHAPE, dtype=BF16))


@pytest.fixture
def for_h100(monkeypatch):
    """Programs are traced and lowered as for that card, which need not be there."""
    cudnn_stand_in.pretend_card(monkeypatch)
    with xdnn.use_backend("auto"):
        yield


def lowered(function, shape=SHAPE, dtype=BF16):
    x = jax.ShapeDtypeStruct(shape, dtype)
    return jax.jit(function).trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()


def cudnn_calls(text):
    return re.findall(r"__cudnn\$fmha(\w+)", text)


@pytest.mark.parametrize(
    ("function", "kind"),
    [(causal, "CAUSAL"), (by_lengths, "PADDING"), (padded, "PADDING"), (in_a_loop, "CAUSAL")],
)
def test_these_masks_are_never_built(for_h100, function, kind):
    text = lowered(xdnn.accelerate(with_gradients(function)))
    assert set(cudnn_calls(text)) == {"Softmax", "SoftmaxBackward"}
    assert not re.search(r"tensor<[\dx]*80x80xbf16>", text)
    assert set(re.findall(r"mask_type\W+22: \W+22([A-Z_]+)", text)) == {kind}


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (causal, SHAPE, F32),
        (causal, (2, 63, 2, 16), BF16),
        (causal, (2, 80, 2, 264), BF16),
        (causal, (1 << 16, 80, 1, 16), BF16),
        (functools.partial(by_hand, fill=-1e4), SHAPE, BF16),
        (with_dropout, SHAPE, BF16),
    ],
    ids=["f32", "short", "deep", "many", "mild fill", "dropout"],
)
def test_what_cudnn_cannot_do_stays_as_written(for_h100, function, shape, dtype):
    x = jax.ShapeDtypeStruct(shape, dtype)
    assert [record.op for record in xdnn.explain(function)(x, x, x)].count("matmul") == 2


def test_an_added_mask_is_not_copied_for_each_head(for_h100):
    def added(q, k, v):
        bias = jnp.where(IS_TOKEN, 0, -1e9).astype(BF16)
        return nn.dot_product_attention(q, k, v, bias[:, None, None])

    text = lowered(xdnn.accelerate(with_gradients(added)))
    assert cudnn_calls(text) == ["ScaleBiasSoftmax", "ScaleBiasSoftmaxBackward"]
    assert "3x1x80x80xbf16" in text and "3x2x80x80xbf16" not in text


@pytest.mark.parametrize(
    ("flag", "options", "calls"),
    [
        ("--xla_gpu_deterministic_ops", None, 0),
        ("--xla_gpu_exclude_nondeterministic_ops=true", None, 0),
        ("--xla_gpu_deterministic_ops=false", None, 1),
        ("", {"xla_gpu_deterministic_ops": True}, 0),
    ],
)
def test_a_program_that_must_repeat_stays_with_xla(for_h100, monkeypatch, flag, options, calls):
    x = jnp.ones(SHAPE, BF16)  # XLA has now read its flags.
    monkeypatch.setenv("XLA_FLAGS", flag)
    with xdnn.enable():
        ways = jax.jit, xdnn.accelerate
        traced = [
            wrap(lambda *x: causal(*x), compiler_options=options).trace(x, x, x) for wrap in ways
        ]
    assert [str(each.jaxpr).count("jax_xpu_dnn_attention") for each in traced] == [calls] * 2


def test_an_export_is_portable(for_h100):
    x = jax.ShapeDtypeStruct(SHAPE, BF16)
    exported = jax.export.export(jax.jit(xdnn.accelerate(causal)), platforms=["cuda"])(x, x, x)
    assert "dot_general" in exported.mlir_module() and not cudnn_calls(exported.mlir_module())


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_each_device_runs_cudnn_if_its_part_is_known(for_h100, kind):
    mesh = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType[kind],))
    x = jax.ShapeDtypeStruct((2, *SHAPE[1:]), BF16, sharding=jax.NamedSharding(mesh, jax.P("data")))
    bias = random((80, 80), BF16)

    def loss(q, k, v):
        return xdnn.dot_product_attention(q, k, v, bias, is_causal=True).sum()

    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(jax.grad(loss)).trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()
        recognised = [record.op for record in xdnn.explain(nn.dot_product_attention)(x, x, x)]
    assert len(cudnn_calls(text)) == 2 * (kind == "Explicit")
    assert ("attention" in recognised) == (kind == "Explicit")
