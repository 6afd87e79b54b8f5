"""Rewrites the tables and the chart of the docs from docs/figures.json.

With names, it first runs a benchmark, and records each table that it prints under the next name.
"""

import argparse
import importlib.metadata
import os
import runpy
import shlex
import sys

import jax

from benchmarks.figures import chart, data, tables
from models import timing

_PACKAGES = ("jax", "torch", "onnxruntime", "openvino")
_PYTHON = "python -m "


def _record(names: list[str], command: str) -> None:
    variables, _, arguments = command.partition(_PYTHON)
    os.environ.update(setting.split("=", 1) for setting in shlex.split(variables))
    sys.argv = shlex.split(arguments)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    if len(timing.Table.printed) != len(names):
        sys.exit(f"it printed {len(timing.Table.printed)} tables, for the names {names}")
    installed = {x.name: x.version for x in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    device = jax.devices()[0]
    machine = timing.processor() if device.platform == "cpu" else device.device_kind
    runs = data.read()
    for name, table in zip(names, timing.Table.printed, strict=True):
        runs[name] = data.Run(command, machine, versions, table.header, table.rows)
    data.write(runs)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.figures", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument(
        "--command", help=f"such as '{_PYTHON}benchmarks.models' (default: the one on record)"
    )
    options = parser.parse_args()
    if options.command and _PYTHON not in options.command:
        parser.error(f"--command {options.command!r} must have {_PYTHON!r}")
    if options.names:
        earlier = data.read().get(options.names[0])
        if not (options.command or earlier):
            parser.error(f"{options.names[0]!r} is not on record, so it needs --command")
        _record(options.names, options.command or earlier.command)
    runs = data.read()
    for page in data.DOCS.glob("*.md"):
        page.write_text(tables.filled(page.read_text(), runs))
    chart.draw(runs)


if __name__ == "__main__":
    main()
