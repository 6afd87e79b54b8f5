"""Executes the notebooks, and fails if a cell does. The stored files stay without outputs."""

import argparse
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

HERE = Path(__file__).resolve().parent
SECONDS_PER_CELL = 600


def execute(path, save_to):
    """Whether the notebook ran to its end."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook, timeout=SECONDS_PER_CELL, resources={"metadata": {"path": path.parent}}
    )
    start = time.perf_counter()
    try:
        client.execute()
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        print(f"{path.name} failed:\n{error}", file=sys.stderr)
        return False
    finally:
        if save_to:
            save_to.mkdir(parents=True, exist_ok=True)
            nbformat.write(notebook, save_to / path.name)
    print(f"{path.name} ran in {time.perf_counter() - start:.0f} s", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all")
    parser.add_argument("--save-to", type=Path, help="a directory for copies with their outputs")
    options = parser.parse_args()
    paths = options.notebooks or sorted(HERE.glob("*.ipynb"))
    failed = [path.name for path in paths if not execute(path, options.save_to)]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
