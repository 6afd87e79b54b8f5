"""Exports each program of `programs.py` that has no file yet, with the installed package.

The files of `format_1/` were made by release 0.1.0, commit 976272c, on jax 0.10.2, and those
of `format_2/` by the code that added their targets. Never make a file again: it stands for the
programs that users have kept.

When a release adds a target, an attribute or a step, add programs that use it to `PROGRAMS`, with
the next format as their `folder`. Then, with that release and its oldest JAX, run

    python -m tests.release.exported.save
"""

import jax

import jax_xpu_dnn as xdnn
from tests.release.exported.programs import PROGRAMS


def export(program):
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.arguments]
    if program.symbolic_batch:
        shape = jax.export.symbolic_shape("batch, ...", like=types[0].shape)
        types[0] = jax.ShapeDtypeStruct(shape, types[0].dtype)
    allowed = [
        jax.export.DisabledSafetyCheck.custom_call(f"jax_xpu_dnn_{target}")
        for target in program.targets.split()
    ]
    with xdnn.use_backend("native"), jax.enable_x64(program.needs_x64):
        function = jax.jit(program.function)
        return jax.export.export(function, platforms=["cpu"], disabled_checks=allowed)(*types)


def main():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No paths of source files.
    for name, program in PROGRAMS.items():
        path = program.path(name)
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(export(program).serialize())
            print(
                f"saved {path.name}, from jax_xpu_dnn {xdnn.__version__} on jax {jax.__version__}"
            )


if __name__ == "__main__":
    main()
