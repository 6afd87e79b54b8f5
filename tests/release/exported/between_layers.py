"""The saved calls that have no public function: only `accelerate` and derivatives write them."""

import numpy as np

from jax_xpu_dnn import primitives
from jax_xpu_dnn.core.call import Call, Kept
from jax_xpu_dnn.core.epilogue import Step
from jax_xpu_dnn.operations.column_sums import ColumnSums
from jax_xpu_dnn.operations.concatenation import Concatenation
from jax_xpu_dnn.operations.elementwise import Elementwise
from jax_xpu_dnn.operations.pool import Pool
from tests import oracle
from tests.harness import BF16, F32
from tests.release.exported.program import Program, small_integers


def _elementwise():
    """Steps that follow no other call."""

    def function(x, mean):
        call = Call(Elementwise(), F32, "native", steps=(Step("sub"), Step("relu")))
        call, operands = call.join((x,), [mean])
        return primitives.bind(call, *operands)

    def definition(x, mean):
        return [np.maximum(x - mean, 0)]

    arguments = small_integers((4, 6), (1, 6))
    return Program(function, arguments, definition, "elementwise", exact=True, folder="format_2")


_WITH_GRADIENT = """relu relu6 silu gelu gelu_erf sigmoid tanh softplus mish hard_sigmoid hard_swish
    leaky_relu elu swish""".split()  # noqa: SIM905


def _training_steps():
    """The gradient steps, and a value that is kept after a step."""
    alphas = {"leaky_relu": [0.25], "elu": [0.5], "swish": [1.5]}

    def function(dy, x):
        def run(name, *operands):
            steps = Step("add"), Step(f"{name}_gradient")
            call = Call(Elementwise(), F32, "native", steps=steps, kept=Kept(1, BF16))
            call, operands = call.join((dy,), [dy, x, *(np.full((1, 1), a, F32) for a in operands)])
            return primitives.bind_all(call, *operands)

        return [run(name, *alphas.get(name, ())) for name in _WITH_GRADIENT]

    def definition(dy, x):
        def slope(name):
            low, high = (oracle.eltwise(name, x + h, *alphas.get(name, ())) for h in (-1e-6, 1e-6))
            return (high - low) / 2e-6

        return [y for name in _WITH_GRADIENT for y in (2 * dy * slope(name), 2 * dy)]

    dy, x = small_integers((4, 6), (4, 6))
    return Program(function, [dy, x + F32.type(0.25)], definition, "elementwise", folder="format_2")


def _column_sums():
    def function(x, y):
        call = Call(ColumnSums(range(1, 3)), F32, "native")
        return [
            primitives.bind(each, *operands)
            for each, operands in map(call.join, [(x, None), (x, y)])
        ]

    def definition(x, y):
        return [x.sum((1, 2)), (x * y).sum((1, 2))]

    arguments = small_integers((2, 3, 4, 5), (2, 3, 4, 5))
    return Program(function, arguments, definition, "column_sums", exact=True, folder="format_2")


def _pools():
    pool = Pool(True, (1, 2, 3, 1), (1, 2, 3, 1), ((0, 0),) * 4)

    def function(x):
        largest, operands = Call(pool, F32, "native").join((x,))
        mean, factors = Call(ColumnSums(range(1, 2), 4), F32, "native").join((x, None))
        return primitives.bind(largest, *operands), primitives.bind(mean, *factors)

    def definition(x):
        return x.reshape(2, 2, 2, 2, 3, 5).max((2, 4)), x.mean(1)

    arguments = small_integers((2, 4, 6, 5))
    return Program(
        function, arguments, definition, "column_sums max_pool", exact=True, folder="format_2"
    )


def _concatenation():
    def function(x, y):
        call, operands = Call(Concatenation(1, (2, 5)), F32, "native").join((x, y))
        return primitives.bind_all(call, *operands)

    def definition(x, y):
        return np.split(np.concatenate([x, y], 1), [2], 1)

    arguments = small_integers((2, 3, 5), (2, 4, 5))
    return Program(function, arguments, definition, "concatenate", exact=True, folder="format_2")


PROGRAMS = {
    "elementwise": _elementwise(),
    "training_steps": _training_steps(),
    "column_sums": _column_sums(),
    "pools": _pools(),
    "concatenation": _concatenation(),
}
