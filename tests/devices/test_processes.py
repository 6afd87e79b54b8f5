"""What needs a fresh process: more devices, `jax.distributed` and the persistent cache."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax_xpu_dnn

HERE = Path(__file__).parent


def run_together(*commands, **environment):
    """Runs Python on each list of arguments, on the package under test, and returns the outputs."""
    inherited = {name: v for name, v in os.environ.items() if not name.lower().endswith("_proxy")}
    package = {"PYTHONPATH": str(Path(jax_xpu_dnn.__file__).parents[1]), "JAX_PLATFORMS": "cpu"}
    outputs = []
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                env=inherited | package | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            outputs.append(process.communicate(timeout=600)[0])
            assert process.returncode == 0, outputs[-1]
    return outputs


def test_four_devices():
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    run_together([*pytest, HERE / "on_four_devices.py"], JAX_NUM_CPU_DEVICES="4")


def test_the_persistent_cache_hits_in_a_second_process(tmp_path):
    command = [HERE / "train_step.py", tmp_path]
    assert "hits=0 misses=2" in run_together(command)[0]
    assert "hits=2 misses=0" in run_together(command)[0]


def test_two_processes_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    commands = [[HERE / "train_step.py", tmp_path, port, rank] for rank in range(2)]
    for output in run_together(*commands):
        assert "processes=2" in output
