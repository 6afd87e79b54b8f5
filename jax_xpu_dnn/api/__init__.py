"""The public functions: each checks its arguments, builds a canonical problem and binds it."""
