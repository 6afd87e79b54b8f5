"""scikit-build-core, with oneDNN's headers among the build's requirements if SYCL is asked for."""

from __future__ import annotations

from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, Any] | None


def _sycl_requirements(settings: Settings) -> list[str]:
    option = str((settings or {}).get("cmake.define.JAX_XPU_DNN_SYCL"))
    wanted = option.upper() in ("ON", "1", "TRUE", "YES", "Y")
    return ["onednn==2025.1.1", "onednn-devel==2025.1.1"] if wanted else []


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _sycl_requirements(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    usual = build.get_requires_for_build_editable(config_settings)
    return usual + _sycl_requirements(config_settings)
