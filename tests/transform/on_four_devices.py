"""Data parallelism through `accelerate`. A script, since the device count is fixed at start-up."""

import flax.linen as nn
import jax
from jax.sharding import AxisType, NamedSharding

import jax_xpu_dnn as xdnn
from tests.transform.checks import assert_same, conv, has_stock_contraction, random

BATCH = jax.P("data")


def loss(params, x):
    first, bias, second, dense = params
    y = jax.nn.relu(conv(x, first) + bias)
    y = nn.max_pool((y - y.mean((1, 2), keepdims=True)) * bias, (3, 3), (2, 2), "SAME")
    y += nn.LayerNorm().apply({"params": {"scale": bias, "bias": -bias}}, y)
    return (jax.nn.gelu(conv(y, second, 2, feature_group_count=2) @ dense) ** 2).sum()


def main():
    x, *params = random((8, 32, 32, 3), (3, 3, 3, 4), (4,), (3, 3, 2, 6), (6, 5))
    expected = jax.jit(jax.value_and_grad(loss))(params, x)
    for name in ("automatic", "explicit", "shard_map"):
        kind = AxisType.Explicit if name == "explicit" else AxisType.Auto
        mesh = jax.make_mesh((4,), ("data",), (kind,))
        function = loss
        if name == "shard_map":
            function = jax.shard_map(
                lambda params, x: jax.lax.psum(loss(params, x), "data"),
                mesh=mesh,
                in_specs=(jax.P(), BATCH),
                out_specs=jax.P(),
            )
        args = jax.device_put(
            (params, x), (NamedSharding(mesh, jax.P()), NamedSharding(mesh, BATCH))
        )
        outside = xdnn.accelerate(jax.value_and_grad(function))
        for step in outside, jax.value_and_grad(xdnn.accelerate(function)):
            with jax.set_mesh(mesh):
                lowered = jax.jit(step).lower(*args)
                program = lowered.compile()
                assert_same(jax.device_get(program(*args)), jax.device_get(expected))
            assert not has_stock_contraction(lowered.as_text()), name
            # JAX gives each pass of a `shard_map` a program of its own.
            is_split = name == "shard_map" and step is outside
            assert ("layer_norm_backward" in lowered.as_text()) != is_split, name
            assert "all-gather" not in program.as_text(), name
        with jax.set_mesh(mesh), xdnn.use_backend("auto"):
            records = xdnn.explain(function)(*args)
        backends = [record.backend for record in records if record.op != "layer_norm"]
        assert backends == ["native", "native", "xla"], name
        print(name)


if __name__ == "__main__":
    with xdnn.use_backend("native"):
        main()
