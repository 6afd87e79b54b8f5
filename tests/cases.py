"""Convolution geometries, and the checks that run on any of them."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from tests import oracle
from tests.harness import F32, F64, I8, I32, U8, random, randoms


@dataclasses.dataclass
class Case:
    """A convolution of x, `[N, *S, C]`, to `features` channels. A number stands for all axes."""

    x: tuple
    features: int
    kernel: tuple | int = 3
    stride: tuple | int = 1
    padding: tuple | int = 0
    dilation: tuple | int = 1
    groups: int = 1
    layout: str = "channels_last"

    def __post_init__(self):
        for name in ("kernel", "stride", "padding", "dilation"):
            if isinstance(value := getattr(self, name), int):
                entry = (value, value) if name == "padding" else value
                setattr(self, name, (entry,) * (len(self.x) - 2))

    @property
    def geometry(self):
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    @property
    def options(self):
        return {**self.geometry, "layout": self.layout}

    @property
    def w(self):
        return (*self.kernel, self.x[-1] // self.groups, self.features)

    @property
    def y(self):
        size = oracle.output_size(
            self.x[1:-1], self.kernel, self.stride, self.padding, self.dilation
        )
        return (self.x[0], *size, self.features)

    @property
    def transposed_options(self):
        """Those of the deconvolution that takes y's shape back to x's."""
        axes = zip(self.x[1:-1], self.kernel, self.stride, self.padding, self.dilation, strict=True)
        unread = tuple((n + sum(pad) - d * (k - 1) - 1) % s for n, k, s, pad, d in axes)
        return {**self.options, "output_padding": unread}

    def activations(self, x):
        """From channels-last to this case's layout."""
        return x if self.layout == "channels_last" else np.moveaxis(x, -1, 1)

    def weights(self, w):
        return w if self.layout == "channels_last" else np.moveaxis(w, (-1, -2), (0, 1))


Passes = collections.namedtuple("Passes", "y dx dw")


def three_passes(case, **options):
    """The convolution and both its gradients, as a function of x, w and dy."""
    options |= case.options

    def passes(x, w, dy):
        return Passes(
            xdnn.convolution(x, w, **options),
            xdnn.convolution_backward_data(dy, w, x.shape, **options),
            xdnn.convolution_backward_weights(dy, x, w.shape, **options)[0],
        )

    return passes


def expected_passes(case, x, w, dy):
    """From channels-last operands, in the case's layout."""
    with np.errstate(invalid="ignore"):
        return Passes(
            case.activations(oracle.convolution(x, w, **case.geometry)),
            case.activations(oracle.backward_data(dy, w, case.x, **case.geometry)),
            case.weights(oracle.backward_weights(dy, x, case.w, **case.geometry)),
        )


def check_float_passes(backend, case, dtype=F32, **options):
    x, w, dy = randoms(case.x, case.w, case.y, dtype=dtype)
    passes, expected = three_passes(case, **options), expected_passes(case, x, w, dy)
    args = case.activations(x), case.weights(w), case.activations(dy)
    with jax.enable_x64(dtype == F64):
        backend.check(passes, args, expected, dtype=dtype)


def check_integer_passes(backend, case, x_type=U8, w_type=I8):
    """The convolution and the deconvolution, whose sums must be exact."""
    x, w, y = random(case.x, x_type), random(case.w, w_type, 1), random(case.y, x_type, 2)

    def passes(x, w, y):
        return {
            "convolution": xdnn.convolution(x, w, **case.options),
            "deconvolution": xdnn.deconvolution(y, w, **case.transposed_options),
        }

    expected = {
        "convolution": case.activations(oracle.convolution(x, w, **case.geometry)),
        "deconvolution": case.activations(oracle.backward_data(y, w, case.x, **case.geometry)),
    }
    args = case.activations(x), case.weights(w), case.activations(y)
    backend.check(passes, args, expected, dtype=I32)


def check_passes(backend, case, dtype):
    if jnp.issubdtype(dtype, jnp.floating):
        check_float_passes(backend, case, dtype)
    else:
        check_integer_passes(backend, case, dtype)


def check_products(backend, rows, depth, columns, a_type, b_type=None):
    """A matrix product, with each operand stored in either order."""
    b_type = a_type if b_type is None else b_type
    a, b = random((rows, depth), a_type), random((depth, columns), b_type, 1)

    def products(a, b, a_t, b_t):
        return {
            "a @ b": xdnn.matmul(a, b),
            "a.T @ b": xdnn.matmul(a_t, b, transpose_a=True),
            "a @ b.T": xdnn.matmul(a, b_t, transpose_b=True),
            "a.T @ b.T": xdnn.matmul(a_t, b_t, transpose_a=True, transpose_b=True),
        }

    with jax.enable_x64(F64 in (a_type, b_type)):
        backend.check(products, (a, b, a.T, b.T), [oracle.real(a) @ oracle.real(b)] * 4)
