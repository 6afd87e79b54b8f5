"""Each of these faults in the passes must make some random program fail. `make fuzz` runs this."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun

from jax_xpu_dnn import compat
from jax_xpu_dnn.transform.passes import blocks, contractions
from jax_xpu_dnn.transform.passes.epilogues import chains
from jax_xpu_dnn.transform.passes.pools_and_copies import pooling
from jax_xpu_dnn.transform.patterns import channel_norms, convolution_gradients, norms
from jax_xpu_dnn.transform.patterns.attention import call as attention_call
from tests.fuzz.whole import checks
from tests.fuzz.whole.programs import Program
from tests.harness import BF16, Backend

MOST_PROGRAMS = 15


def relu_as_maximum(right, chain, eqns, step, *operands):
    """The same values, but half the gradient at exactly zero."""
    zero = chains.Operand(0.0, (None,) * chain.call_type.ndim)
    return right(chain, eqns, *(("max", zero) if step == "relu" else (step, *operands)))


def the_other_gelu(right, chain, eqns, step, *operands):
    return right(chain, eqns, {"gelu": "gelu_erf", "gelu_erf": "gelu"}.get(step, step), *operands)


def last_of_equals(_, pool, x):
    taps = jnp.stack([*pool.taps(x)])[::-1]
    return (len(taps) - 1 - (taps.argmax(0) if pool.largest else taps.argmin(0))).astype(np.int8)


def without_its_rule(_, eqn, operands, *wrappers):
    return jaxpr_as_fun(eqn.params["call_jaxpr"])(*operands)


def flipped_twice(right, graph, kernel, spec):
    return right(graph, kernel, spec) and (kernel, spec)


def without_its_residual(right, norm, *arrays):
    has_one = norm.to_kernel[-1][0] == "residual"
    return right(norm, *arrays[:-1], 0 * arrays[-1] if has_one else arrays[-1])


def mean_for_variance(right, *args):
    return [(value, 0) for value, _ in right(*args)]


def without_the_other_addends(_, gradient, *others):
    return gradient


def slightly_too_large(right, *args):
    return right(*args) * 1.0001


def noise_from_other_windows(right, *args):
    """As small as Winograd's, so that only zeros and integers show it."""
    y = right(*args)
    return y + 1e-7 * jnp.roll(y, 1)


# Where each goes, and words from the description of a program that may show it.
FAULTS = [
    (relu_as_maximum, chains.Chain, "then", ["] relu", "integers"]),
    (the_other_gelu, chains.Chain, "then", ["gelu"]),
    (last_of_equals, pooling, "_winners", ["extreme_pool", "exact blocks"]),
    (without_its_rule, compat, "bind_custom_call", ["custom_derivative"]),
    (flipped_twice, convolution_gradients, "_before_flip", ["convolution"]),
    (without_its_residual, channel_norms._ChannelNorm, "__call__", ["batch_norm", "shortcut"]),
    (mean_for_variance, channel_norms, "_statistics", ["batch_norm", "running averages"]),
    (slightly_too_large, norms._Norm, "__call__", ["channels last", "layer_norm"]),
    (without_the_other_addends, blocks, "_sum", ["channels last", "before/layer_norm"]),
    (slightly_too_large, attention_call.Attention, "__call__", ["attention", "jax.nn"]),
    (slightly_too_large, contractions, "_with_type", []),
    (noise_from_other_windows, contractions, "_with_type", ["exact blocks"]),
]


def programs_with(words):
    for program in map(Program, itertools.count()):
        is_f32_gradient = program.plan.differentiated and BF16 not in program.plan.dtypes
        has_words = all(word in str(program) for word in words)
        if is_f32_gradient and has_words and not program.is_large:
            yield program


def first_failure(monkeypatch, fault, owner, name, words):
    """The seed and the report. A crash does not count: any test would find that."""
    right = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *args: fault(right, *args))
        for program in itertools.islice(programs_with(words), MOST_PROGRAMS):
            for report in checks.SUITE.check([program.seed], Backend("native")).failures:
                assert "Traceback" not in report, report
                return program.seed, report
    pytest.fail(f"{MOST_PROGRAMS} programs passed in spite of the fault")


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: f"{case[0].__name__} in {case[2]}")
def test_a_fault_is_found(monkeypatch, case):
    seed, _ = first_failure(monkeypatch, *case)
    assert not checks.SUITE.check([seed], Backend("native")).failures
