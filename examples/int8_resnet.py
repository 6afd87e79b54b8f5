"""The pretrained ResNet-18 in int8: how often it agrees with f32, and how fast it is.

Batch norm is folded into the weights, and each layer is one call with its bias, residual, ReLU and
requantization. Run it from the repository's root: `python -m examples.int8_resnet`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from models import flax_networks, photographs, pretrained, timing

BATCH = 8
CROPS = 200
CALIBRATION_CROPS = 32

_NORM_EPSILON = 1e-5


def crops(count, seed=0):
    """Seeded squares of the photographs, of 40% to 100% of their short side; half are mirrored."""
    generator = np.random.default_rng(seed)
    sources = [photographs.photograph(name) for name in photographs.PHOTOGRAPHS]
    result = []
    for index in range(count):
        image = sources[index % len(sources)]
        side = int(min(image.shape[:2]) * generator.uniform(0.4, 1))
        top, left = (generator.integers(size - side + 1) for size in image.shape[:2])
        square = image[top : top + side, left : left + side]
        result.append(photographs.preprocess(square[:, :: generator.choice([1, -1])]))
    return np.stack(result)


def fold_batch_norm(variables):
    """`{"block1_0/first": (weights, bias), ...}`, for the classifier too."""
    layers = {}

    def visit(path, params, stats):
        if "conv" not in params:
            for name in stats:
                visit([*path, name], params[name], stats[name])
            return
        norm, running = params["norm"], stats["norm"]
        gain = norm["scale"] * jax.lax.rsqrt(running["var"] + _NORM_EPSILON)
        layers["/".join(path)] = (
            params["conv"]["kernel"] * gain,
            norm["bias"] - running["mean"] * gain,
        )

    visit([], variables["params"], variables["batch_stats"])
    classifier = variables["params"]["classifier"]
    return layers | {"classifier": (classifier["kernel"], classifier["bias"])}


def _max_pool(x):
    """Rounding keeps order, so a quantized array is pooled as it is."""
    if isinstance(x, xdnn.Quantized):
        return xdnn.Quantized(_max_pool(x.values), x.scale, x.zero_point)
    # The input comes from a ReLU, so zeros serve as padding.
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    _, height, width, _ = x.shape
    windows = [padded[:, i : i + height : 2, j : j + width : 2] for i, j in np.ndindex(3, 3)]
    return functools.reduce(jnp.maximum, windows)


def _network(layers, x, output_format):
    """The logits, and each layer's input and output. `output_format(name)` says how to store it."""
    inputs, outputs = {}, {}

    def layer(name, x, stride=1, post_ops=("relu",)):
        w, bias = layers[name]
        options = {"stride": stride, "padding": w.shape[0] // 2, **output_format(name)}
        inputs[name], outputs[name] = x, xdnn.convolution(x, w, bias, post_ops=post_ops, **options)
        return outputs[name]

    x = _max_pool(layer("stem", x, stride=2))
    for block in (f"block{stage}_{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}/shortcut" in layers else 1
        y = layer(f"{block}/first", x, stride)
        if stride == 2:
            x = layer(f"{block}/shortcut", x, stride, post_ops=())
        x = layer(f"{block}/second", y, post_ops=(xdnn.Sum(x), "relu"))
    inputs["classifier"] = (x.dequantize() if isinstance(x, xdnn.Quantized) else x).mean((1, 2))
    return xdnn.inner_product(inputs["classifier"], *layers["classifier"]), inputs, outputs


@jax.jit
def f32_logits(layers, images):
    """The folded network, with the same fusions."""
    return _network(layers, images, lambda name: {})[0]


def _quantize_layer(w, bias, x):
    """Rounding the weights shifts the mean output for inputs like `x`; the bias takes that back."""
    rounded = xdnn.quantize(w, axis=-1)
    error = (w - rounded.dequantize()).reshape(-1, *w.shape[-2:]).sum(0)
    return rounded, bias + x.reshape(-1, x.shape[-1]).mean(0) @ error


@jax.jit
def quantize_model(layers, calibration_images):
    """int8 weights with a scale per output channel, and a uint8 format for each activation.

    A format covers the range that the activation has on the calibration images.
    """
    _, inputs, outputs = _network(layers, calibration_images, lambda name: {})
    formats = {}
    for name, activation in (outputs | {"input": calibration_images}).items():
        observed = xdnn.quantize(activation, jnp.uint8)
        formats[name] = observed.scale, observed.zero_point
    weights = {name: _quantize_layer(*layers[name], x) for name, x in inputs.items()}
    return {"layers": weights, "formats": formats}


@jax.jit
def int8_logits(model, images):
    """Takes `quantize_model`'s result and f32 images. Only the classifier's input is f32."""

    def output_format(name):
        scale, zero_point = model["formats"][name]
        return {"out_scale": scale, "out_zero_point": zero_point}

    scale, zero_point = model["formats"]["input"]
    x = xdnn.quantize(images, jnp.uint8, scale=scale, zero_point=zero_point)
    return _network(model["layers"], x, output_format)[0]


def in_batches(function, images):
    return np.concatenate([function(images[i : i + BATCH]) for i in range(0, len(images), BATCH)])


def main():
    network = flax_networks.ResNet18()
    try:
        variables = pretrained.resnet18_variables()
    except ConnectionError as error:
        print(f"{error}: going on with seeded weights, whose classes mean nothing.")
        variables = flax_networks.seeded_variables(network)
    layers = jax.jit(fold_batch_norm)(variables)
    model = quantize_model(layers, crops(CALIBRATION_CROPS, seed=1))
    contenders = {
        "stock JAX, f32": functools.partial(jax.jit(network.apply), variables),
        "ours, f32": functools.partial(f32_logits, layers),
        "ours, int8": functools.partial(int8_logits, model),
    }

    images = crops(CROPS)
    logits = {name: in_batches(function, images) for name, function in contenders.items()}
    batch = jnp.asarray(images[:BATCH])
    times = timing.measure({name: functools.partial(f, batch) for name, f in contenders.items()})

    print(
        f"ResNet-18 on {CROPS} crops of {len(photographs.PHOTOGRAPHS)} photographs, calibrated on "
        f"{CALIBRATION_CROPS} other crops of them. {timing.processor()}.\n"
    )
    header = ["model", "same top-1", "logit error (L2)", f"ms for {BATCH} images", "speed-up"]
    table = timing.Table(header, contenders)
    reference, baseline = logits["stock JAX, f32"], times["stock JAX, f32"]
    for name, found in logits.items():
        table.row(
            name,
            f"{np.mean(found.argmax(1) == reference.argmax(1)):.1%}",
            f"{np.linalg.norm(found - reference) / np.linalg.norm(reference):.1e}",
            timing.milliseconds(times[name]),
            f"{baseline / times[name]:.2f}",
        )


if __name__ == "__main__":
    main()
