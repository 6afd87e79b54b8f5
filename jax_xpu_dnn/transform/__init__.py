"""`accelerate` and `explain`.

A function is traced and flattened (`graph`); its contractions become our primitives
(`contractions`, `gradient_forms`) and absorb what follows them (`fusion`, `activations`); and the
result is run channels-last (`layout`) with a faster max-pool (`pooling`). `rewrite` drives those
passes through nested programs, and `wrapper` gives them the calling convention.
"""
