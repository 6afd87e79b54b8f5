"""Tables of single convolution layers, whose shapes are in the CSV files."""
