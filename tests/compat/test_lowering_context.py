"""The fields of a lowering context, and the attributes that XLA's partitioners read."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_xpu_dnn import compat


def lowered_by(rule):
    probe = Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    mlir.register_lowering(probe, lambda ctx, x: rule(ctx) or [x])
    return jax.jit(probe.bind)


def test_a_rule_learns_its_platforms_and_devices_and_of_an_export():
    seen = []

    def note(ctx):
        platforms = set(compat.lowered_platforms(ctx))
        seen.append(
            (platforms, compat.lowered_device_count(ctx), compat.is_lowered_for_export(ctx))
        )

    mesh = jax.sharding.AbstractMesh((4,), ("batch",), (jax.sharding.AxisType.Auto,))
    spread = jax.ShapeDtypeStruct((4,), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    lowered_by(note).trace(jnp.ones(4)).lower(lowering_platforms=("cpu",))
    jax.export.export(lowered_by(note), platforms=["cpu", "cuda"])(spread)
    expected = [({"cpu"}, 1, False), ({"cpu", "cuda"}, 4, True)]
    assert seen == expected, "JAX has moved a field of the lowering context"


def test_shardy_reads_a_rule_with_more_axes_than_letters():
    """`tests/devices/` checks that XLA then gathers nothing."""
    found = {}
    lowered_by(lambda ctx: found.update(compat.partitioning_attributes(ctx, 1))).lower(
        jax.ShapeDtypeStruct((2,) * 10, jnp.float32)
    )
    rule = str(found["sdy.sharding_rule"])
    assert "([i, j," in rule and "->([i, s," in rule and "z_1=2" in rule, (
        "Shardy has another syntax for a custom call's rule"
    )
