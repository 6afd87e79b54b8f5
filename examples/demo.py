"""Classifies a photograph with an unchanged Flax ResNet-18 on our kernels, beside stock JAX."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_xpu_dnn as xdnn
from models import flax_networks, photographs, pretrained, timing

TOP = 5
TRAINING_BATCH = 8
TOLERANCE = 1e-4


def load(model):
    """The model's variables and its class names, or stand-ins for what cannot be downloaded."""
    print(f"Loading {pretrained.WEIGHTS} ...", flush=True)
    numbers = [f"class {index}" for index in range(model.classes)]
    try:
        variables = pretrained.resnet18_variables()
    except ConnectionError as error:
        print(f"No network: {error}.\nGoing on with seeded weights, so the labels mean nothing.")
        return flax_networks.seeded_variables(model), numbers
    try:
        return variables, pretrained.imagenet_names()
    except ConnectionError as error:
        print(f"No network: {error}.\nGoing on with class numbers in place of names.")
        return variables, numbers


def compare_labels(ours, stock, names):
    """Prints the best labels of both, and returns the logits' relative L2 distance."""
    print(f"\nThe top {TOP} labels of scikit-image's cat:\n")
    best, stock_best = (np.argsort(-logits)[:TOP] for logits in (ours, stock))
    chances = [np.asarray(jax.nn.softmax(logits)) for logits in (ours, stock)]
    table = timing.Table(["label", "accelerate", "stock JAX"], [names[index] for index in best])
    for index in best:
        table.row(names[index], *(f"{chance[index]:.2%}" for chance in chances))
    distance = np.linalg.norm(ours - stock) / np.linalg.norm(stock)
    print(
        f"\n{(best == stock_best).sum()} of {TOP} places agree with stock JAX, "
        f"and the logits differ by {distance:.1e} (relative L2).\n"
    )
    return distance


def main():
    model = flax_networks.ResNet18()
    variables, names = load(model)
    image = jnp.asarray(photographs.preprocess(photographs.photograph()))[None]

    ours, stock = xdnn.accelerate(model.apply), jax.jit(model.apply)
    backends = [record.backend for record in xdnn.explain(model.apply)(variables, image)]
    print(
        f"xdnn.accelerate(model.apply) runs {backends.count('native')} of {len(backends)} "
        f"convolutions and matmuls on our kernels.\nProcessor: {timing.processor()}."
    )
    logits = [np.asarray(apply(variables, image))[0] for apply in (ours, stock)]
    distance = compare_labels(*logits, names)

    step = flax_networks.training_step(model)
    batch = jnp.repeat(image, TRAINING_BATCH, axis=0), jnp.arange(TRAINING_BATCH)
    jobs = {
        "inference, 1 image": (ours, stock, (image,)),
        f"training step, {TRAINING_BATCH} images": (xdnn.accelerate(step), jax.jit(step), batch),
    }
    table = timing.Table(["milliseconds", "accelerate", "stock JAX", "speed-up"], jobs)
    for name, (*functions, data) in jobs.items():
        runs = [jax.tree_util.Partial(function, variables, *data) for function in functions]
        times = timing.measure(dict(zip(("ours", "stock"), runs, strict=True)), seconds=2)
        speed_up = times["stock"] / times["ours"]
        table.row(name, *map(timing.milliseconds, times.values()), f"{speed_up:.1f}x")

    if not distance <= TOLERANCE:
        sys.exit(f"The logits should be within {TOLERANCE:.0e} of stock JAX's.")


if __name__ == "__main__":
    with xdnn.use_backend("native"):
        main()
