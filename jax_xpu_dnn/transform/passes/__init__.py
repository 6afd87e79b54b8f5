"""The passes of `accelerate`, and the patterns that they look for."""
