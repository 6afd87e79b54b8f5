"""docs/api.md names everything public."""

import re
from pathlib import Path

import jax_xpu_dnn as xdnn

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()


def test_every_public_name_is_described():
    assert [name for name in xdnn.__all__ if not re.search(rf"\b{name}\b", PAGE)] == []
