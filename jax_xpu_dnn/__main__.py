"""`python -m jax_xpu_dnn info`: which backends loaded, and why the others did not."""

from __future__ import annotations

import argparse

import jax

import jax_xpu_dnn
from jax_xpu_dnn.backends import cpu, selection


def _native() -> str:
    if error := cpu.load_error():
        return f"unavailable: {error}"
    extension = cpu.extension()
    supported = ", ".join(isa for isa in extension.supported_isas() if isa in cpu.ISAS)
    return f"CPU kernels for {extension.current_isa()} (this processor runs {supported})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_xpu_dnn")
    parser.add_argument("command", choices=["info"], help="say which backends loaded")
    parser.parse_args()
    try:
        lines = {
            "jax_xpu_dnn": jax_xpu_dnn.__version__,
            "jax": f"{jax.__version__} on {jax.default_backend()}",
            "default": selection.requested_backend(),
            "native": _native(),
            "xla": "available",
            **dict.fromkeys(selection.NOT_BUILT, "unavailable: this build has no SYCL extension"),
        }
    except (ValueError, RuntimeError) as error:
        parser.exit(1, f"error: {error}\n")
    for name, state in lines.items():
        print(f"{name:<13}{state}")


if __name__ == "__main__":
    main()
