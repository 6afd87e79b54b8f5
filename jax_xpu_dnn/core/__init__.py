"""What is computed, apart from where: types, steps and their formulas, quantization, checks."""
