"""Static int8: `freeze(..., quantize="int8", calibration=...)`.

| module         | job |
| `formats`      | The range of an activation, and the 8-bit format that covers it. |
| `layers`       | Finds the layers that can be quantized, and computes one in integers. |
| `observations` | What calibration has seen of each layer's operands, and the pass that looks. |
| `storage`      | Decides which activations are stored in 8 bits, and in which format. |
| `rewriting`    | The pass that quantizes a graph. |
| `calibration`  | Runs the calibration data, and gives the passes and the report. |
"""
