"""Sharded programs against stock JAX on one device.

JAX fixes its device count at start-up, so `test_processes.py` runs this file in its own process:

    JAX_NUM_CPU_DEVICES=4 pytest tests/devices/on_four_devices.py
"""

import functools
import itertools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_xpu_dnn as xdnn

NHWC = ("NHWC", "HWIO", "NHWC")
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KEY = functools.partial(jax.random.key, 7)
MOVES = re.compile(r" (all-gather|all-to-all|collective-permute)(?:-start)?\(")


def stock_convolution(x, w, groups=1):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, NHWC, groups)


def stock_deconvolution(x, w):
    return lax.conv_transpose(x, w, (2, 2), "SAME", transpose_kernel=True)


def convolution(x, w, bias=None, **options):
    return xdnn.convolution(x, w, bias, padding="same", **options)


# Ours, stock JAX's, and the shapes of the batch and of the parameters.
LAYERS = {
    "convolution": (convolution, stock_convolution, [(8, 5, 5, 4), (3, 3, 4, 8)]),
    "grouped": (
        functools.partial(convolution, groups=2, post_ops="tanh"),
        lambda x, w, b: jnp.tanh(stock_convolution(x, w, 2) + b),
        [(8, 5, 5, 4), (3, 3, 2, 8), (8,)],
    ),
    "deconvolution": (
        functools.partial(xdnn.deconvolution, stride=2, padding="same", post_ops="relu"),
        lambda x, w, b: jax.nn.relu(stock_deconvolution(x, w) + b),
        [(8, 3, 3, 4), (4, 4, 8, 4), (8,)],
    ),
    "matmul": (
        lambda x, w, b: xdnn.matmul(x, w, b, post_ops=[xdnn.Sum(x), "silu"]),
        lambda x, w, b: jax.nn.silu(x @ w + b + x),
        [(8, 4, 12), (12, 12), (12,)],
    ),
    "per_example": (
        jax.vmap(lambda x, w: convolution(x[None], w)[0], (0, None)),
        stock_convolution,
        [(8, 5, 5, 4), (3, 3, 4, 8)],
    ),
}


@pytest.fixture(autouse=True)
def native_backend():
    assert jax.device_count() == 4
    with xdnn.use_backend("native"):
        yield


def make_mesh(*kinds):
    shape = (4,) if len(kinds) == 1 else (2, 2)
    return jax.make_mesh(shape, ("data", "model")[: len(kinds)], axis_types=kinds)


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) / 2 for shape in shapes]


def place(mesh, values, *specs):
    """Arrays without a spec are replicated."""
    specs += (P(),) * (len(values) - len(specs))
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(values, specs, strict=True)]


def with_gradients(layer):
    def run(*args):
        y, pullback = jax.vjp(layer, *args)
        return y, *pullback(jnp.cos(y))

    return jax.jit(run)


@functools.cache
def problem(name):
    """Our layer, its arguments, and stock JAX's result and gradients."""
    ours, stock, shapes = LAYERS[name]
    args = arrays(*shapes)
    return ours, args, with_gradients(stock)(*args)


def assert_close(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, e, atol=2e-5 * np.abs(np.asarray(e)).max(), rtol=0)


@functools.cache
def mask(shape):
    return np.asarray(jax.jit(lambda: xdnn.dropout_mask(KEY(), 0.5, shape))())


def run_in_place(function, *args):
    """Runs a jitted function that must move no data between devices, except in sums."""
    compiled = function.lower(*args).compile()
    assert not MOVES.findall(compiled.as_text())
    return compiled(*args), compiled.as_text()


# Outside automatic sharding a backend sees only one shard, so a few layers cover the others.
@pytest.mark.parametrize(
    ("name", "mode", "backend"),
    [
        *itertools.product(LAYERS, ["automatic", "explicit"], ["native"]),
        *itertools.product(["convolution", "deconvolution", "matmul"], ["shard_map"], ["native"]),
        *itertools.product(LAYERS, ["automatic"], ["xla"]),
        *itertools.product(["grouped", "matmul"], ["automatic"], ["auto"]),
        ("deconvolution", "explicit", "xla"),
        ("grouped", "shard_map", "auto"),
        ("grouped", "shard_map", "xla"),
    ],
)
def test_data_parallelism(name, mode, backend):
    layer, args, expected = problem(name)
    mesh = make_mesh(AUTO if mode == "automatic" else EXPLICIT)
    if mode == "shard_map":
        specs = (P("data"), *[P()] * (len(args) - 1))
        layer = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=P("data"))
    with xdnn.use_backend(backend), jax.set_mesh(mesh):
        results, program = run_in_place(with_gradients(layer), *place(mesh, args, P("data")))
    assert_close(results, expected)
    assert results[0].addressable_shards[0].data.shape[0] == 2
    ours = backend == "native" or (backend == "auto" and name != "matmul")
    assert len(re.findall('target="jax_xpu_dnn_(?:convolution|matmul)', program)) == 3 * ours


def norm(x, scale, bias):
    y, total = xdnn.layer_norm(x, scale, bias, residual=jnp.sin(x), post_ops="tanh")
    return y + total


def stock_norm(x, scale, bias):
    total = x + jnp.sin(x)
    centred = total - total.mean(-1, keepdims=True)
    return jnp.tanh(centred / jnp.sqrt(total.var(-1, keepdims=True) + 1e-5) * scale + bias) + total


@pytest.mark.parametrize("scale_shape", [(12,), (4, 12)])
@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
def test_a_norm_splits_its_batch(mode, scale_shape):
    args = arrays((8, 4, 12), scale_shape, (12,))
    mesh, layer = make_mesh(AUTO if mode == "automatic" else EXPLICIT), norm
    if mode == "shard_map":
        layer = jax.shard_map(norm, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data"))
    with jax.set_mesh(mesh):
        results, program = run_in_place(with_gradients(layer), *place(mesh, args, P("data")))
    assert_close(results, with_gradients(stock_norm)(*args))
    assert program.count('custom_call_target="jax_xpu_dnn_layer_norm') == 2


@pytest.mark.parametrize(
    ("kind", "spec", "in_place"),
    [
        (AUTO, P("data"), True),
        (EXPLICIT, P("data"), True),
        (EXPLICIT, P(None, None, "data"), True),
        (EXPLICIT, P(None, "data"), False),
    ],
)
def test_attention_splits_its_batch_and_its_heads(kind, spec, in_place):
    args, mesh = arrays((4, 8, 4, 3), (4, 12, 4, 3), (4, 12, 4, 3), (8, 12)), make_mesh(kind)
    ours, stock = (
        with_gradients(functools.partial(module.dot_product_attention, is_causal=True))
        for module in (xdnn, jax.nn)
    )
    with jax.set_mesh(mesh):
        placed = place(mesh, args, spec, spec, spec)
        results = run_in_place(ours, *placed)[0] if in_place else jax.jit(ours)(*placed)
    assert_close(results, stock(*args))


def channel_norm(groups, x, scale, bias):
    options = {"residual": jnp.sin(x), "post_ops": "silu"}
    if groups:
        return xdnn.group_norm(x, scale, bias, groups=groups, **options)
    y, mean, variance = xdnn.batch_norm(x, scale, bias, **options)
    return y + mean * variance


def stock_channel_norm(groups, x, scale, bias):
    v, axes = (x.reshape(*x.shape[:2], groups, -1), (1, 3)) if groups else (x, (0, 1))
    mean, variance = v.mean(axes, keepdims=True), v.var(axes, keepdims=True)
    y = ((v - mean) / jnp.sqrt(variance + 1e-5)).reshape(x.shape) * scale + bias
    return jax.nn.silu(y + jnp.sin(x)) + (0 if groups else mean * variance)


@pytest.mark.parametrize(
    ("groups", "kind", "spec", "calls"),
    [
        (0, AUTO, P("data"), 0),
        (0, EXPLICIT, P("data"), 0),
        (0, EXPLICIT, P(None, None, "data"), 2),
        (3, AUTO, P("data"), 2),
        (3, EXPLICIT, P("data"), 2),
        (3, EXPLICIT, P(None, "data"), 0),
    ],
)
def test_a_batch_norm_or_group_norm_gathers_nothing(groups, kind, spec, calls):
    args, mesh = arrays((8, 4, 12), (12,), (12,)), make_mesh(kind)
    layer = with_gradients(functools.partial(channel_norm, groups))
    with jax.set_mesh(mesh):
        results, program = run_in_place(layer, *place(mesh, args, spec, *[P(*spec[2:])] * 2))
    assert_close(results, with_gradients(functools.partial(stock_channel_norm, groups))(*args))
    assert program.count('custom_call_target="jax_xpu_dnn_') == calls


def test_a_batch_norm_in_a_shard_map_has_the_statistics_of_its_shard():
    args, mesh = arrays((8, 4, 12), (12,), (12,)), make_mesh(EXPLICIT)
    specs = {"mesh": mesh, "in_specs": (P("data"), P(), P()), "out_specs": P("data")}
    ours, stock = (
        with_gradients(jax.shard_map(functools.partial(function, 0), **specs))
        for function in (channel_norm, stock_channel_norm)
    )
    with jax.set_mesh(mesh):
        placed = place(mesh, args, P("data"))
        results, program = run_in_place(ours, *placed)
        assert_close(results, stock(*placed))
    assert program.count('custom_call_target="jax_xpu_dnn_') == 2


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_norm_of_sharded_features(kind):
    args = arrays((8, 4, 12), (12,), (12,))
    placed = place(make_mesh(kind, kind), args, P(None, "data", "model"), P("model"))
    assert_close(with_gradients(norm)(*placed), with_gradients(stock_norm)(*args))


@pytest.mark.parametrize(
    ("name", "x_spec", "w_spec", "kinds"),
    [
        ("convolution", P("data"), P(None, None, None, "model"), (AUTO, AUTO)),
        ("convolution", P("data"), P(None, None, None, "model"), (EXPLICIT, AUTO)),
        ("convolution", P(None, None, None, "data"), P(None, None, "data"), (EXPLICIT, EXPLICIT)),
        ("grouped", P("data"), P(None, None, None, "data"), (EXPLICIT, EXPLICIT)),
        ("deconvolution", P(("data", "model")), P("data", None, "model"), (EXPLICIT, EXPLICIT)),
        ("matmul", P("data", None, "model"), P("model", "data"), (AUTO, AUTO)),
        ("matmul", P("data", None, "model"), P("model", "data"), (EXPLICIT, EXPLICIT)),
    ],
)
def test_sharded_weights(name, x_spec, w_spec, kinds):
    layer, args, expected = problem(name)
    args = place(make_mesh(*kinds), args, x_spec, w_spec)
    results = with_gradients(layer)(*args)
    assert_close(results, expected)
    assert [*map(jax.typeof, results[1:])] == [*map(jax.typeof, args)]


@pytest.mark.skipif(
    "jax_partitioning" not in jax.config.values, reason="this version of JAX lacks the option"
)
@pytest.mark.parametrize("spec", [P(), P("data")], ids=["replicated", "sharded"])
@pytest.mark.parametrize("name", [*LAYERS, "accelerate"])
def test_jax_partitioning(name, spec):
    layer, args, expected = problem(name if name in LAYERS else "matmul")
    layer = layer if name in LAYERS else xdnn.accelerate(LAYERS["matmul"][1])
    mesh = make_mesh(EXPLICIT)
    with jax.set_mesh(mesh), mesh.jax_partitioning():
        results, program = run_in_place(with_gradients(layer), *place(mesh, args, spec))
    assert_close(results, expected)
    # Each shard has a program of its own, so an activation's gradient may be a further call.
    assert len(re.findall('custom_call_target="jax_xpu_dnn_(?!elementwise)', program)) == 3


def test_xla_partitions_a_strided_grouped_layer_with_sharded_weights():
    args, geometry = (
        arrays((4, 9, 4), (3, 2, 8)),
        ((2,), [(3, 0)], None, (2,), ("NHC", "HIO", "NHC"), 2),
    )
    ours, stock = (
        with_gradients(lambda x, w, library=library: library.conv_general_dilated(x, w, *geometry))
        for library in (xdnn, lax)
    )
    with xdnn.use_backend("xla"):
        results = ours(*place(make_mesh(AUTO, AUTO), args, P("data"), P(None, None, "data")))
    assert_close(results, stock(*args))


@pytest.mark.parametrize(
    ("kind", "backend"), [(AUTO, "native"), (AUTO, "xla"), (EXPLICIT, "native")]
)
def test_an_ensemble_and_its_batch_on_two_mesh_axes(kind, backend):
    args = arrays((4, 5, 5, 4), (2, 3, 3, 4, 8))
    ours, stock = (jax.vmap(f, (None, 0)) for f in (convolution, stock_convolution))
    mesh = make_mesh(kind, kind)
    step, placed = with_gradients(ours), place(mesh, args, P("data"), P("model"))
    with jax.set_mesh(mesh), xdnn.use_backend(backend):
        results = run_in_place(step, *placed)[0] if kind == AUTO else step(*placed)
    assert_close(results, with_gradients(stock)(*args))


@pytest.mark.parametrize(
    ("batch", "spec", "kind"),
    [
        (6, P("data"), AUTO),
        (6, P("data"), EXPLICIT),
        (3, P(), AUTO),
        (4, P(), AUTO),
        (0, P(), AUTO),
    ],
)
def test_eager_calls_on_batches_that_do_not_fill_the_mesh(batch, spec, kind):
    args = arrays((batch, 5, 5, 4), (3, 3, 4, 8))
    y = convolution(*place(make_mesh(kind, kind), args, spec))
    np.testing.assert_allclose(y, stock_convolution(*args), atol=1e-5)


@pytest.mark.parametrize(("kind", "check_vma"), [(AUTO, False), (EXPLICIT, True)])
def test_partly_manual_shard_map(kind, check_vma):
    layer, args, expected = problem("grouped")
    mesh = make_mesh(kind, kind)
    specs = {"in_specs": (P("data"), P(), P()), "out_specs": P("data")}
    mapped = jax.shard_map(layer, axis_names={"data"}, check_vma=check_vma, **specs)
    with jax.set_mesh(mesh):
        assert_close(with_gradients(mapped)(*place(mesh, args, P(("data", "model")))), expected)


@pytest.mark.parametrize(
    ("kind", "backend"), [*itertools.product([AUTO, EXPLICIT], ["native", "xla"])]
)
def test_dropout_has_the_one_device_mask(kind, backend):
    x, w = np.ones((4, 1, 3, 3), np.float32), np.ones((6, 1, 1, 1), np.float32)
    mesh = make_mesh(kind, kind)
    layer = jax.jit(
        lambda x, w: convolution(x, w, layout="channels_first", post_ops=xdnn.Dropout(KEY(), 0.5))
    )
    with xdnn.use_backend(backend):
        y = layer(*place(mesh, [x, w], P("data"), P("model")))
    np.testing.assert_array_equal(y, 2.0 * mask((4, 6, 3, 3)))


def test_dropout_in_a_matmul_and_its_gradient():
    args, kept = arrays((4, 5), (5, 6)), mask((4, 6))
    ours = with_gradients(lambda a, b: xdnn.matmul(a, b, post_ops=xdnn.Dropout(KEY(), 0.5)))
    results = ours(*place(make_mesh(AUTO, AUTO), args, P("data"), P(None, "model")))
    assert_close(results, with_gradients(lambda a, b: 2 * kept * (a @ b))(*args))


@pytest.mark.parametrize("mode", ["vmap", "shard_map"])
def test_dropout_starts_again_in_each_example_or_manual_shard(mode):
    def layer(a):
        return xdnn.matmul(a, np.eye(6, dtype=np.float32), post_ops=xdnn.Dropout(KEY(), 0.5))

    mesh = make_mesh(AUTO)
    manual = jax.shard_map(layer, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    (x,) = place(mesh, [np.ones((4, 4, 6), np.float32)], P("data"))
    y = jax.jit(jax.vmap(layer) if mode == "vmap" else manual)(x)
    np.testing.assert_array_equal(y, np.broadcast_to(2.0 * mask((4, 6)), y.shape))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_quantized_rows(kind):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (8, 5), np.uint8), rng.integers(-128, 128, (5, 3), np.int8)
    scale, zero = 2 ** rng.integers(0, 4, (8, 1)).astype(np.float32), rng.integers(0, 9, (8, 1))
    layer = jax.jit(lambda a, scale, zero, b: xdnn.matmul(xdnn.Quantized(a, scale, zero), b))
    y, _ = run_in_place(layer, *place(make_mesh(kind), [a, scale, zero, b], *[P("data")] * 3))
    np.testing.assert_array_equal(y, (a - zero) @ b * scale)


@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        (AUTO, (P("data"), P(), P())),
        (EXPLICIT, (P("data"), P(), P())),
        (EXPLICIT, (P(), P(None, "data"), P(None, "data"))),
        (EXPLICIT, (P(None, "data"), P("data"), P())),
    ],
)
def test_weights_in_groups(kind, specs):
    x, w, scale = arrays((8, 64), (64, 16), (2, 16))
    values = np.asarray(w * 3).round().clip(-8, 7)

    def layer(x, values, scale):
        y, pull_back = jax.vjp(lambda x: xdnn.matmul(x, xdnn.Quantized(values, scale)), x)
        return y, *pull_back(y)

    placed = place(make_mesh(kind), (x, values.astype(jnp.int4), scale), *specs)
    real = values * np.repeat(scale, 32, 0)
    # `run_in_place` would fail: JAX's compiled functions refuse the layout of its own int4 arrays.
    moves = MOVES.findall(jax.jit(layer).lower(*placed).compile().as_text())
    assert bool(moves) == (specs[1] == P("data"))  # Groups that are split are gathered.
    assert_close(jax.jit(layer)(*placed), (x @ real, x @ real @ real.T))


def dot(library, **options):
    return lambda a, b: library.dot_general(a, b, (((1,), (0,)), ((), ())), **options)


def conv(library, **options):
    numbers = ("NCH", "OIH", "NCH")
    return lambda x, w: library.conv_general_dilated(
        x, w, (1,), [(1, 1)], dimension_numbers=numbers, **options
    )


@pytest.mark.parametrize(
    ("operation", "shapes", "specs", "options"),
    [
        (dot, [(4, 6), (6, 8)], [P("data"), P(None, "model")], {}),
        (dot, [(4, 6), (6, 8)], [P(None, "data"), P("data")], {"out_sharding": P(None, "model")}),
        (conv, [(4, 2, 6), (8, 2, 3)], [P("data", None, "model"), P()], {}),
        (conv, [(4, 2, 6), (8, 2, 3)], [P("data"), P("model")], {"out_sharding": P(None, "data")}),
        (
            conv,
            [(4, 4, 6), (8, 2, 3)],
            [P("data"), P("model")],
            {"out_sharding": P("data"), "lhs_dilation": (2,), "feature_group_count": 2},
        ),
    ],
)
def test_drop_ins_have_the_sharded_type_of_lax(operation, shapes, specs, options):
    args, mesh = arrays(*shapes), make_mesh(EXPLICIT, EXPLICIT)
    expected = with_gradients(operation(lax, **options | {"out_sharding": None}))(*args)
    with jax.set_mesh(mesh):
        args = place(mesh, args, *specs)
        results = with_gradients(operation(xdnn, **options))(*args)
        assert (
            jax.typeof(results[0]) == jax.make_jaxpr(operation(lax, **options))(*args).out_avals[0]
        )
    assert_close(results, expected)


def test_an_unreduced_result_is_left_to_lax():
    values, mesh = arrays((4, 8), (8, 6)), make_mesh(EXPLICIT)
    product = dot(xdnn, out_sharding=P(unreduced={"data"}))
    with jax.set_mesh(mesh):
        args = place(mesh, values, P(None, "data"), P("data"))
        with pytest.raises(ValueError, match="leaves a sum across devices"):
            product(*args)
        with xdnn.use_backend("auto"):
            y = jax.jit(lambda a, b: jax.sharding.reshard(product(a, b), P()))(*args)
    assert_close(y, values[0] @ values[1])


@pytest.mark.parametrize(("way", "kind"), [("layers", EXPLICIT), ("accelerate", AUTO)])
def test_a_flax_model(way, kind):
    def model(library):
        layers = [
            library.Conv(4, 3, feature_group_count=2),
            nn.relu,
            library.ConvTranspose(3, 2, 2),
        ]
        return nn.Sequential([*layers, nn.tanh, library.Dense(2)])

    (x,), mesh = arrays((8, 6, 4)), make_mesh(kind)
    shapes, tree = jax.tree.flatten(jax.eval_shape(model(nn).init, KEY(), x))
    args = [x, *arrays(*(leaf.shape for leaf in shapes))]

    def apply(library):
        return lambda x, *params: model(library).apply(tree.unflatten(params), x)

    ours = apply(xdnn.linen) if way == "layers" else xdnn.accelerate(apply(nn))
    with jax.set_mesh(mesh):
        results, program = run_in_place(with_gradients(ours), *place(mesh, args, P("data")))
    assert program.count('custom_call_target="jax_xpu_dnn_') == 9
    assert_close(results, with_gradients(apply(nn))(*args))


def test_second_derivatives_through_remat_and_scan():
    def curvature(layer):
        def loss(w, x):
            body = jax.checkpoint(lambda x, _: (layer(x, w), None))
            return lax.scan(body, x, length=2)[0].sum()

        return jax.jit(lambda x, w: jax.jvp(lambda w: jax.grad(loss)(w, x), (w,), (w,)))

    args, mesh = arrays((4, 3, 3, 2), (2, 2, 2, 2)), make_mesh(EXPLICIT)
    ours = curvature(functools.partial(convolution, post_ops="tanh"))
    with jax.set_mesh(mesh):
        results, _ = run_in_place(ours, *place(mesh, args, P("data")))
    assert_close(results, curvature(lambda x, w: jnp.tanh(stock_convolution(x, w)))(*args))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_native_export_stays_sharded(kind):
    layer, args, expected = problem("convolution")
    args = place(make_mesh(kind), args, P("data"))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_xpu_dnn_convolution")]
    exported = jax.export.export(jax.jit(layer), disabled_checks=allowed)(*args)
    y, program = run_in_place(jax.jit(exported.call), *args)
    assert "jax_xpu_dnn_convolution" in program
    assert_close(y, expected[0])
