"""Runs the Python examples of the README and of each page in docs/, a page in a process."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# What a page leaves to its reader.
GIVEN = {"README.md": "def train_step(x): return x"}
NEEDS_SYCL = {"sycl.md"}


def program(page):
    """The page's examples, each on the lines that it has there."""
    text, code = page.read_text(), ""
    for example in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        code += "\n" * (text.count("\n", 0, example.start(1)) - code.count("\n")) + example[1]
    return code


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sycl", action="store_true", help="the pages that need SYCL instead")
    options = parser.parse_args()
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    pages = [x for x in pages if program(x) and (x.name in NEEDS_SYCL) == options.sycl]
    assert pages
    failed = []
    for page in pages:
        run = f"exec(compile({program(page)!r}, {str(page)!r}, 'exec'))"
        command = sys.executable, "-c", f"{GIVEN.get(page.name, '')}\n{run}"
        print(f"running {page.name}", flush=True)
        if subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL).returncode:
            failed.append(page.name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
