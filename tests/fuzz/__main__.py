"""`python -m tests.fuzz`."""

import os
import sys

# This process and its workers share the cores, and perhaps a GPU. Importing the suites starts JAX.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from tests.fuzz.runner import main

sys.exit(main())
