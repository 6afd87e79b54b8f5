"""The blocks that hold others: branches, types, layouts, control flow and derivative rules."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from tests.fuzz.whole import layers, norms, pointwise
from tests.fuzz.whole.scope import block
from tests.harness import BF16, F32


def _is_shallow(scope, x):
    return scope.depth < 2


def _body(scope, name="body", **changes):
    """A function of x: a layer, and a few random blocks. It is the same in every trace."""
    count = scope.rng.randint(0, 2)

    def body(x, **more):
        inner = scope.child(name, **changes, **more)
        return inner.run(layers.any_layer(inner, x), count)

    return body


def _traced_apart(scope, name="body", **changes):
    """A body for a JAX transformation, which its inner values cannot leave as further results."""
    body = _body(scope, name, **changes)
    return lambda x, **more: body(x, outputs=[], **more)


@block(14, exact=True)
def layer_with_steps(scope, x):
    """A chain for the fusion pass: a layer, perhaps some arithmetic, and an activation."""
    x = layers.any_layer(scope, x)
    for _ in range(scope.rng.choice([0, 0, 1, 2])):
        x = scope.apply(scope.rng.choice([pointwise.with_operand, pointwise.with_number]), x)
    is_curved = not scope.plan.exact and scope.chance(0.6)
    return scope.apply(pointwise.curve if is_curved else pointwise.kink, x)


@block(6, applies=lambda scope, x: x.ndim >= 3 and x.size >= 32 * scope.channels(x))
def convolution_with_norm(scope, x):
    """The usual unit of a network, which several passes look for as a whole."""
    x = scope.child("layer", keeps_shape=True).apply(layers.convolution, x)
    x = scope.apply(scope.rng.choice([norms.batch_norm, norms.batch_norm, norms.group_norm]), x)
    return scope.apply(scope.rng.choice([pointwise.kink, pointwise.curve]), x)


def _perhaps_normalized(scope, x):
    """As in a transformer, where the norm's gradient is one of several that x gets."""
    if scope.plan.exact or scope.channels(x) < 4 or scope.chance(0.5):
        return x
    return scope.apply(scope.rng.choice([norms.layer_norm, norms.rms_norm]), x)


@block(6, exact=True, applies=_is_shallow)
def residual(scope, x):
    skip = _body(scope, "other body", keeps_shape=True)(x) if scope.chance(0.3) else x
    x = _perhaps_normalized(scope.child("before"), x)
    return pointwise.combine(scope, _body(scope, keeps_shape=True)(x), skip, ("add",))


@block(2, exact=True, applies=lambda scope, x: _is_shallow(scope, x) and scope.may_grow(x))
def concatenation(scope, x):
    return jnp.concatenate([x, _body(scope, keeps_shape=True)(x)], scope.channel_axis(x))


@block(2, exact=True, applies=_is_shallow)
def other_type(scope, x):
    dtype = BF16 if scope.dtype == F32 else F32
    scope.note(dtype)
    return scope.cast(_body(scope, dtype=dtype)(scope.child("cast", dtype=dtype).cast(x)))


@block(3, exact=True, applies=lambda scope, x: _is_shallow(scope, x) and x.ndim >= 3)
def other_layout(scope, x):
    there = (1, -1) if scope.channels_first else (-1, 1)
    y = _body(scope, channels_first=not scope.channels_first)(jnp.moveaxis(x, *there))
    return jnp.moveaxis(y, *there[::-1])


@block(2, exact=True, applies=_is_shallow)
def jit(scope, x):
    return jax.jit(_traced_apart(scope))(x)


@block(3, exact=True, applies=_is_shallow)
def checkpoint(scope, x):
    policies = jax.checkpoint_policies
    by_name = {
        "nothing": None,
        "dots": policies.dots_saveable,
        "named": policies.save_only_these_names("hidden"),
    }
    saved = scope.rng.choice([*by_name])
    scope.note(saves=saved)
    body = _traced_apart(scope)
    return jax.checkpoint(lambda x: checkpoint_name(body(x), "hidden"), policy=by_name[saved])(x)


@block(3, exact=True, applies=_is_shallow)
def scan(scope, x):
    """Each step has a scale of its own, and a result beside its carry."""
    body, scales = _traced_apart(scope, keeps_shape=True), scope.scales((scope.rng.randint(1, 3),))

    def step(carry, scale):
        y = body(carry * scope.child("step").broadcast(scale, carry))
        return y, y[0]

    step = jax.checkpoint(step) if scope.chance(0.3) else step
    y, firsts = lax.scan(
        step, x, scales, reverse=scope.chance(0.3), unroll=scope.rng.choice([1, 2])
    )
    if scope.chance(0.3):
        scope.outputs.append(firsts)
    return y


@block(2, exact=True, applies=_is_shallow)
def cond(scope, x):
    branches = [_traced_apart(scope, f"body {index}", keeps_shape=True) for index in range(2)]
    return lax.cond(scope.mask(()), *branches, x)


@block(4, exact=True, applies=lambda s, x: _is_shallow(s, x) and not s.plan.differentiated)
def while_loop(scope, x):
    body, count = _traced_apart(scope, keeps_shape=True), 1 + scope.mask(())
    return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, body(s[1])), (0, x))[1]


@block(3, exact=True, applies=_is_shallow)
def vmap(scope, x):
    """Over the examples, as in Equinox, or over an ensemble that has its own parameters."""
    body = _traced_apart(scope)
    if scope.chance(0.6):
        scope.note("examples")
        y = jax.vmap(lambda example: body(example[None]))(x)
        return y.reshape(-1, *y.shape[2:])
    scope.note("ensemble")
    arrays = scope.arrays or {}
    own = {name: jnp.stack([a, -a]) for name, a in arrays.items() if name.startswith(scope.path)}
    own = {name: a for name, a in own.items() if name not in scope.plan.constants}
    members = jax.vmap(lambda own: body(x, arrays=scope.arrays and arrays | own), axis_size=2)(own)
    return scope.rounded(members[0] + members[1] / 2)


@block(4, exact=True, applies=lambda scope, x: scope.depth == 0)
def custom_derivative(scope, x):
    """Its rule doubles the body's derivative, so a pass that bypasses the rule is found out."""
    body, kind = _traced_apart(scope), scope.rng.choice(["custom_jvp", "custom_vjp"])
    scope.note(kind)
    if scope.is_definition:
        y = body(x)
        return 2 * y - lax.stop_gradient(y)

    def function(x, arrays):
        return body(x, arrays=arrays)

    def jvp_rule(primals, tangents):
        y, tangent = jax.jvp(function, primals, tangents)
        return y, 2 * tangent

    custom = getattr(jax, kind)(function)
    if kind == "custom_jvp":
        custom.defjvp(jvp_rule)
    else:
        custom.defvjp(
            lambda *inputs: (function(*inputs), inputs),
            lambda inputs, cotangent: jax.vjp(function, *inputs)[1](2 * cotangent),
        )
    return custom(x, scope.arrays)
