"""Times a training step of whole networks under `accelerate`, beside stock JAX and PyTorch."""

import argparse
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch

import jax_xpu_dnn as xdnn
from benchmarks.layers import memory
from models import equinox_resnet, flax_networks, timing, torch_networks

EQUINOX = "ResNet-18, Equinox"


def _flax_contenders(model, torch_model, images, labels):
    step = flax_networks.training_step(model)
    args = flax_networks.seeded_variables(model), jnp.asarray(images), jnp.asarray(labels)
    return {
        "ours": functools.partial(xdnn.accelerate(step), *args),
        "jax": functools.partial(jax.jit(step), *args),
        "torch": torch_networks.training_step(torch_model, images, labels),
    }


def _equinox_contenders(images, labels):
    step = equinox_resnet.training_step
    images = jnp.asarray(images.transpose(0, 3, 1, 2))
    args = *equinox_resnet.seeded_model(), images, jnp.asarray(labels)
    return {
        "equinox, ours": functools.partial(xdnn.accelerate(step), *args),
        "equinox, jax": functools.partial(eqx.filter_jit(step), *args),
    }


def _compiled_step(model, transformation, images, labels):
    args = flax_networks.seeded_variables(model), jnp.asarray(images), jnp.asarray(labels)
    step = transformation(flax_networks.training_step(model))
    return functools.partial(jax.jit(step).lower(*args).compile(), *args)


def _print_memory(images, labels):
    print("\nMegabytes at the peak of a step, beyond its arguments and results.\n")
    table = timing.Table(["model", "accelerate", "stock JAX"], [EQUINOX])
    for name, model in (
        ("ResNet-18", flax_networks.ResNet18()),
        ("MobileNetV2", flax_networks.MobileNetV2()),
    ):
        peaks = (
            memory.first_call_bytes(_compiled_step, model, transformation, images, labels)
            for transformation in (xdnn.accelerate, jax.jit)
        )
        table.row(f"{name}, Flax", *map(memory.megabytes, peaks))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224, help="the images' height and width")
    parser.add_argument("--seconds", type=float, default=5, help="for each contender")
    options = parser.parse_args()

    torch.set_num_threads(timing.cores())
    generator = np.random.default_rng(0)
    images = generator.standard_normal((options.batch, options.size, options.size, 3), np.float32)
    data = images, generator.integers(torch_networks.CLASSES, size=options.batch, dtype=np.int32)
    print(
        f"Milliseconds for a training step, batch {options.batch}, {options.size}x{options.size}, "
        f"f32, on {timing.processor()}; jax {jax.__version__}, torch {torch.__version__}.\n"
    )
    header = ["model", "accelerate", "stock JAX", "PyTorch", "JAX / ours", "PyTorch / ours"]
    table = timing.Table(header, [EQUINOX])

    def row(name, ours, *peers):
        ratios = (f"{peer / ours:.2f}" for peer in peers)
        table.row(name, *map(timing.milliseconds, (ours, *peers)), *ratios)

    contenders = _flax_contenders(flax_networks.ResNet18(), torch_networks.resnet18(), *data)
    resnet = timing.measure(contenders | _equinox_contenders(*data), options.seconds)
    row("ResNet-18, Flax", resnet["ours"], resnet["jax"], resnet["torch"])
    row(EQUINOX, resnet["equinox, ours"], resnet["equinox, jax"], resnet["torch"])

    contenders = _flax_contenders(flax_networks.MobileNetV2(), torch_networks.mobilenet_v2(), *data)
    row("MobileNetV2, Flax", *timing.measure(contenders, options.seconds).values())

    ratio = resnet["equinox, ours"] / resnet["ours"]
    print(f"\nThe channels-first Equinox ResNet takes {ratio:.2f} times the Flax one's time.")
    _print_memory(*data)


if __name__ == "__main__":
    main()
