"""Times a training step of eight networks on an NVIDIA GPU, beside stock JAX and PyTorch.

Each row has a process of its own. XLA and cuDNN time their kernels to choose among them, which
another process would disturb, so one row compiles at a time. That takes a few minutes for each.
"""

import functools
import os

import jax

import jax_xpu_dnn as xdnn
from benchmarks import common, gpu_kernels, models
from models import zoo


def _profile(options):
    for dtype in options.dtypes:
        for name in options.networks:
            step, args = zoo.gradient_step(name, options.batch, common.DTYPES[dtype])
            wrap = xdnn.accelerate if options.profile == "ours" else jax.jit
            program = wrap(step).lower(*args).compile()
            print(f"\n{name}, {dtype}: ", end="")
            kernels = gpu_kernels.record(functools.partial(program, *args))
            gpu_kernels.print_profile(kernels, program.as_text())


def main():
    parser = models.parser(__doc__)
    peers = [*models.IN_TORCH, "jax"]
    parser.set_defaults(device="cuda", dtypes=["bf16"], peers=peers, rivals=peers, batch=64, jobs=1)
    parser.add_argument(
        "--profile", choices=["ours", "jax"], help="print the time of each GPU kernel instead"
    )
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs memory too.
    card = jax.devices("cuda")[0].device_kind
    if options.profile:
        _profile(options)
    else:
        models.report(options, card)


if __name__ == "__main__":
    main()
