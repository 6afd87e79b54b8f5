"""`python -m jax_xpu_dnn info`: which backends loaded, and why the others did not."""

from __future__ import annotations

import argparse

import jax

import jax_xpu_dnn
from jax_xpu_dnn.backends import cpu, cuda, request, sycl


def _native() -> str:
    if error := cpu.load_error():
        return f"unavailable: {error}"
    extension = cpu.extension()
    supported = ", ".join(isa for isa in extension.supported_isas() if isa in cpu.ISAS)
    return f"CPU kernels for {extension.current_isa()} (this processor runs {supported})"


def _cuda() -> str:
    if error := cuda.load_error():
        return f"unavailable: {error}"
    kinds = dict.fromkeys(x.device_kind for x in jax.devices() if "NVIDIA" in x.device_kind)
    return f"native kernels for {', '.join(kinds) or 'NVIDIA GPUs, of which JAX sees none'}"


def _sycl() -> dict[str, str]:
    if error := sycl.load_error():
        return dict.fromkeys(sycl.BACKENDS, f"unavailable: {error}")
    chosen, *others = sycl.extension().devices()
    return {
        "sycl": "\n".join(
            [f"our kernels on {chosen}", *(f"{'':<13}not chosen: {x}" for x in others)]
        ),
        "onednn": f"oneDNN {sycl.extension().onednn.version()} on the same device",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_xpu_dnn")
    parser.add_argument("command", choices=["info"], help="say which backends loaded")
    parser.parse_args()
    try:
        lines = {
            "jax_xpu_dnn": jax_xpu_dnn.__version__,
            "jax": f"{jax.__version__} on {jax.default_backend()}",
            "default": request.requested_backend(),
            "fast_math": "on" if request.requested_fast_math() else "off",
            "native": _native(),
            "cuda": _cuda(),
            "xla": "available",
            **_sycl(),
        }
    except (ValueError, RuntimeError) as error:
        parser.exit(1, f"error: {error}\n")
    for name, state in lines.items():
        print(f"{name:<13}{state}")


if __name__ == "__main__":
    main()
