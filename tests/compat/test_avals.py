"""What types say of devices."""

import jax
import jax.numpy as jnp

from jax_xpu_dnn import compat

MESH = jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))


def with_spec(spec):
    return jax.core.ShapedArray((4, 4), jnp.float32, sharding=jax.NamedSharding(MESH, spec))


def test_a_type_shows_its_explicit_sharding():
    types = jax.typeof(jnp.ones(2)), with_spec(jax.P()), with_spec(jax.P(None, "batch"))
    found = list(map(compat.is_partitioned, types))
    assert found == [False, False, True], "a type's spec no longer has an entry for each axis"


def test_the_quick_type_of_a_value():
    for x in jnp.ones(2), jnp.asarray(1.0), 1, jax.random.key(0), jax.ShapeDtypeStruct((2,), "f4"):
        assert compat.type_of(x) == jax.typeof(x), "an array's aval is no longer its type"


def test_a_type_shows_a_deferred_sum():
    specs = jax.P("batch"), jax.P(unreduced={"batch"}), jax.P(reduced={"batch"})
    found = [compat.defers_a_sum(with_spec(spec)) for spec in specs]
    assert found == [False, True, True], "JAX marks unreduced and reduced arrays another way"


def test_a_type_shows_the_axes_along_which_it_varies():
    found = []

    def body(split, whole):
        found.extend(compat.varying_axes(jax.typeof(x)) for x in (split, whole))
        return split

    mesh = jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("batch"), jax.P()), "out_specs": jax.P("batch")}
    jax.eval_shape(jax.shard_map(body, mesh=mesh, **specs), jnp.ones(2), jnp.ones(2))
    assert found == [{"batch"}, set()], "shard_map records its varying axes another way"


def test_symbolic_sizes_take_values():
    shape = jax.export.symbolic_shape("3 * b + 1, floordiv(b, 2), 7")
    assert compat.known_shape(shape, {"b": 5}) == (16, 2, 7), "JAX evaluates them differently"
    assert compat.known_shape([shape[0] * 2**40], {"b": 5}) == (2**44,), "it overflows"
    assert compat.known_shape(shape) == (13, 2, 7), "JAX lists their symbols differently"


def test_only_uncommitted_arrays_are_left_out():
    free, tied = jax.device_put(1.0), jax.device_put(2.0, jax.devices()[0])
    assert list(map(id, compat.without_uncommitted([free, tied, None]))) == [id(tied), id(None)]
