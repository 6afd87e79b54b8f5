"""ResNet-18 in plain Equinox: channels-first, and written for one image."""

import equinox as eqx
import jax

from models.flax_networks import LEARNING_RATE, RESNET_WIDTHS, cross_entropy


class ConvNorm(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm

    def __init__(self, inputs, features, kernel, stride, key):
        self.conv = eqx.nn.Conv2d(
            inputs, features, kernel, stride, kernel // 2, use_bias=False, key=key
        )
        self.norm = eqx.nn.BatchNorm(features, "batch", momentum=0.9, mode="batch")

    def __call__(self, x, state):
        return self.norm(self.conv(x), state)


class ResidualBlock(eqx.Module):
    first: ConvNorm
    second: ConvNorm
    shortcut: ConvNorm | None

    def __init__(self, inputs, features, key):
        keys = jax.random.split(key, 3)
        widens = inputs != features
        self.first = ConvNorm(inputs, features, 3, 2 if widens else 1, keys[0])
        self.second = ConvNorm(features, features, 3, 1, keys[1])
        self.shortcut = ConvNorm(inputs, features, 1, 2, keys[2]) if widens else None

    def __call__(self, x, state):
        y, state = self.first(x, state)
        y, state = self.second(jax.nn.relu(y), state)
        if self.shortcut is not None:
            x, state = self.shortcut(x, state)
        return jax.nn.relu(x + y), state


class ResNet18(eqx.Module):
    stem: ConvNorm
    blocks: list[ResidualBlock]
    classifier: eqx.nn.Linear

    def __init__(self, key, classes=1000):
        widths = [width for width in RESNET_WIDTHS for _ in range(2)]
        first, last, *keys = jax.random.split(key, 2 + len(widths))
        self.stem = ConvNorm(3, widths[0], 7, 2, first)
        self.blocks = list(map(ResidualBlock, [widths[0], *widths], widths, keys))
        self.classifier = eqx.nn.Linear(widths[-1], classes, key=last)

    def __call__(self, x, state):
        x, state = self.stem(x, state)
        x = eqx.nn.MaxPool2d(3, 2, 1)(jax.nn.relu(x))
        for block in self.blocks:
            x, state = block(x, state)
        return self.classifier(x.mean((1, 2))), state


def seeded_model():
    """The model and its batch statistics."""
    return eqx.nn.make_with_state(ResNet18)(jax.random.key(0))


def _loss(model, state, images, labels):
    logits, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(images, state)
    return cross_entropy(logits, labels), state


def training_step(model, state, images, labels):
    """One step of SGD on `[N, 3, H, W]` images: the new model and state, and the loss."""
    loss_and_gradients = eqx.filter_value_and_grad(_loss, has_aux=True)
    (loss, state), gradients = loss_and_gradients(model, state, images, labels)
    updates = jax.tree.map(lambda slope: -LEARNING_RATE * slope, gradients)
    return eqx.apply_updates(model, updates), state, loss
