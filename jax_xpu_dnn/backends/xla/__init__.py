"""The "xla" backend: every call in plain lax, in the form that suits each platform.

The faults of XLA's that these forms avoid were seen in jaxlib 0.10.2 on a CPU, and in 0.11.2 on an
NVIDIA GPU.
"""
