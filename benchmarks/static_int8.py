"""The pretrained ResNet-50 in static int8 at batch 1, beside ONNX Runtime with weights by channel.

Both calibrate on the same crops of photographs, and are compared with f32 on other crops.
"""

import argparse
import functools

import numpy as np
import scipy.special

import jax_xpu_dnn as xdnn
from benchmarks import common, inference
from jax_xpu_dnn.backends import cpu
from models import flax_networks, photographs, pretrained, timing, torch_zoo


def _random_arrays():
    """PyTorch's initial weights, grouped by layer like the pretrained ones.

    They get some noise: the ONNX exporter merges equal biases, and those then stay in float.
    """
    state, generator = torch_zoo.inference("resnet50")[0].state_dict(), np.random.default_rng(0)
    arrays = [x.numpy() for key, x in state.items() if "num_batches" not in key]
    arrays = [x + 0.01 * generator.standard_normal(x.shape, np.float32) for x in arrays]
    return [arrays[start : start + 5] for start in range(0, len(arrays), 5)]


def _flax_variables(arrays):
    *layers, (kernel, bias) = arrays
    paths = [["ConvNorm_0"]]
    for index, (features, _) in enumerate(blocks := flax_networks.RESNET50_BLOCKS):
        has_shortcut = index == 0 or blocks[index - 1][0] != features
        paths += [[f"Bottleneck_{index}", f"ConvNorm_{i}"] for i in range(3 + has_shortcut)]
    variables = {"params": {"Dense_0": {"kernel": kernel.T, "bias": bias}}, "batch_stats": {}}
    for path, (w, scale, shift, mean, variance) in zip(paths, layers, strict=True):
        params, stats = (
            functools.reduce(lambda node, key: node.setdefault(key, {}), path, tree)
            for tree in variables.values()
        )
        params |= {
            "conv": {"kernel": w.transpose(2, 3, 1, 0)},
            "norm": {"scale": scale, "bias": shift},
        }
        stats["norm"] = {"mean": mean, "var": variance}
    return variables


def _onnx_runtime(name, arrays, calibration):
    """The network in f32 and in int8, as functions of channels-first images."""
    from onnxruntime import quantization

    model, x = torch_zoo.inference("resnet50")
    tensors = (x for key, x in model.state_dict().items() if "num_batches" not in key)
    for tensor, array in zip(tensors, (x for layer in arrays for x in layer), strict=True):
        tensor.copy_(common.torch().from_numpy(array))
    path = inference.onnx_file(name, model, x)
    items = ({"input.1": _channels_first(x)} for x in calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(items, None)

    quantized = path.with_suffix(".int8.onnx")
    unsigned = quantization.QuantType.QUInt8  # Its faster type on x86.
    quantization.quantize_static(
        path, quantized, Reader(), per_channel=True, activation_type=unsigned
    )
    return map(inference.onnx_session, (path, quantized))


def _channels_first(x):
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2))


def _divergence(reference, logits):
    p, q = (scipy.special.log_softmax(x.astype(float), 1) for x in (reference, logits))
    return (np.exp(p) * (p - q)).sum(1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibration", type=int, default=32, help="crops")
    parser.add_argument("--crops", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender")
    parser.add_argument("--weights", choices=("pretrained", "random"), default="pretrained")
    options = parser.parse_args()
    arrays = _random_arrays() if options.weights == "random" else pretrained.resnet50_arrays()
    network = flax_networks.ResNet50()
    calibration = list(photographs.crops(options.calibration, seed=1)[:, None])
    images = list(photographs.crops(options.crops)[:, None])
    transposed, variables = list(map(_channels_first, images)), _flax_variables(arrays)
    their_f32, their_int8 = _onnx_runtime(f"{options.weights}_resnet50", arrays, calibration)
    our_int8 = xdnn.freeze(network.apply, variables, quantize="int8", calibration=calibration)
    contenders = {
        "freeze, f32": (xdnn.freeze(network.apply, variables), images),
        "freeze, int8": (our_int8, images),
        "ONNX Runtime, int8": (their_int8, transposed),
    }
    logits = {name: np.concatenate([f(x) for x in xs]) for name, (f, xs) in contenders.items()}
    reference = logits["freeze, f32"]
    common.check_agreement("f32", reference[:1], their_f32(transposed[0]), 1e-4)
    runs = {name: functools.partial(f, xs[0]) for name, (f, xs) in contenders.items()}
    times = timing.measure(runs, options.seconds)
    print(f"\n{timing.processor()}; {cpu.current_isa()} kernels.\n")
    table = timing.Table(["model", "ms", "KL divergence from f32", "same top-1"], contenders)
    for name, found in logits.items():
        same = np.mean(found.argmax(1) == reference.argmax(1))
        table.row(
            name,
            timing.milliseconds(times[name]),
            f"{_divergence(reference, found):.4f}",
            f"{same:.0%}",
        )


if __name__ == "__main__":
    main()
