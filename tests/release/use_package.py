"""Runs each layer and its gradients on an installed package, and compares them with the oracle."""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np
from jax._src import xla_bridge

import jax_xpu_dnn as xdnn
from jax_xpu_dnn.backends import cpu
from tests.release.layers import BYTES, BYTES_PRODUCT, LAYERS


def passes(geometry, x, w, bias, dy):
    return (
        xdnn.convolution(x, w, bias, post_ops="tanh", **geometry),
        *jax.vjp(functools.partial(xdnn.convolution, **geometry), x, w)[1](dy),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="native")
    parser.add_argument(
        "--only", choices=LAYERS, help="one layer, for a backend that starts slowly"
    )
    parser.add_argument("--isa", help="the instruction set that must be chosen")
    options = parser.parse_args()

    assert "site-packages" in Path(xdnn.__file__).parts
    assert not xla_bridge.backends_are_initialized()
    assert set(cpu.extension().supported_isas()) <= set(cpu.ISAS), "it has stand-in kernels"
    isa = cpu.extension().current_isa()
    assert options.isa in (None, isa), isa

    with xdnn.use_backend(options.backend):
        for layer in [LAYERS[options.only]] if options.only else LAYERS.values():
            run = jax.jit(functools.partial(passes, layer.geometry))
            with xdnn.fast_math(layer.fast_math):
                layer.check(*run(layer.x, layer.w, layer.bias, layer.dy))
        if not options.only:
            np.testing.assert_array_equal(xdnn.matmul(*BYTES), BYTES_PRODUCT)
    print(f"right values from {options.backend!r}, on jax {jax.__version__} with {isa}")


if __name__ == "__main__":
    main()
