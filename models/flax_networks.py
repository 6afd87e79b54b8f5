"""Two ResNets and MobileNetV2 in plain Flax, and their training step. Nothing here knows of us."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

RESNET_WIDTHS = (64, 128, 256, 512)

# Expansion, output channels, blocks, and the first block's stride.
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)

LEARNING_RATE = 0.01


class ConvNorm(nn.Module):
    """A convolution named "conv", padded as in PyTorch, then a batch norm named "norm"."""

    features: int
    kernel: int
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(
            self.features,
            (self.kernel, self.kernel),
            self.stride,
            padding=self.kernel // 2,
            feature_group_count=self.groups,
            use_bias=False,
            name="conv",
        )(x)
        return nn.BatchNorm(use_running_average=not train, momentum=0.9, name="norm")(x)


class ResidualBlock(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x, train):
        y = nn.relu(ConvNorm(self.features, 3, self.stride, name="first")(x, train))
        y = ConvNorm(self.features, 3, name="second")(y, train)
        if x.shape != y.shape:
            x = ConvNorm(self.features, 1, self.stride, name="shortcut")(x, train)
        return nn.relu(x + y)


class ResNet18(nn.Module):
    """Takes `[N, H, W, 3]`. Its layers: "stem", "block{1..4}_{0,1}" and "classifier"."""

    classes: int = 1000

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(ConvNorm(RESNET_WIDTHS[0], 7, 2, name="stem")(x, train))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, features in enumerate(RESNET_WIDTHS, 1):
            x = ResidualBlock(features, 1 if stage == 1 else 2, name=f"block{stage}_0")(x, train)
            x = ResidualBlock(features, 1, name=f"block{stage}_1")(x, train)
        return nn.Dense(self.classes, name="classifier")(x.mean((1, 2)))


class Bottleneck(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x, train):
        y = nn.relu(ConvNorm(self.features, 1)(x, train))
        y = nn.relu(ConvNorm(self.features, 3, self.stride)(y, train))
        y = ConvNorm(4 * self.features, 1)(y, train)
        if x.shape != y.shape:
            x = ConvNorm(4 * self.features, 1, self.stride)(x, train)
        return nn.relu(x + y)


class ResNet50(nn.Module):
    """Takes `[N, H, W, 3]`."""

    classes: int = 1000

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(ConvNorm(RESNET_WIDTHS[0], 7, 2)(x, train))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, (features, blocks) in enumerate(zip(RESNET_WIDTHS, (3, 4, 6, 3), strict=True)):
            for block in range(blocks):
                x = Bottleneck(features, 2 if stage and not block else 1)(x, train)
        return nn.Dense(self.classes)(x.mean((1, 2)))


class InvertedResidual(nn.Module):
    expansion: int
    features: int
    stride: int

    @nn.compact
    def __call__(self, x, train):
        hidden = x.shape[-1] * self.expansion
        y = x if self.expansion == 1 else nn.relu6(ConvNorm(hidden, 1)(x, train))
        y = nn.relu6(ConvNorm(hidden, 3, self.stride, groups=hidden)(y, train))
        y = ConvNorm(self.features, 1)(y, train)
        return x + y if x.shape == y.shape else y


class MobileNetV2(nn.Module):
    """Takes `[N, H, W, 3]`."""

    classes: int = 1000

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu6(ConvNorm(32, 3, 2)(x, train))
        for expansion, features, blocks, stride in MOBILENET_STAGES:
            for block in range(blocks):
                x = InvertedResidual(expansion, features, 1 if block else stride)(x, train)
        x = nn.relu6(ConvNorm(1280, 1)(x, train))
        return nn.Dense(self.classes)(x.mean((1, 2)))


def seeded_variables(model, seed=0):
    """Flax's initial parameters and batch statistics."""
    return jax.jit(model.init)(jax.random.key(seed), jnp.zeros((1, 32, 32, 3)))


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def descend(params, gradients):
    return jax.tree.map(lambda value, slope: value - LEARNING_RATE * slope, params, gradients)


def training_loss(model, params, batch_stats, images, labels):
    """The loss, and the updated batch statistics."""
    variables = {"params": params, "batch_stats": batch_stats}
    logits, updated = model.apply(variables, images, train=True, mutable="batch_stats")
    return cross_entropy(logits, labels), updated["batch_stats"]


def training_step(model):
    """One step of SGD, as a function `(variables, images, labels) -> (variables, loss)`."""
    loss_and_gradients = jax.value_and_grad(functools.partial(training_loss, model), has_aux=True)

    def step(variables, images, labels):
        params, batch_stats = variables["params"], variables["batch_stats"]
        (loss, batch_stats), gradients = loss_and_gradients(params, batch_stats, images, labels)
        return {"params": descend(params, gradients), "batch_stats": batch_stats}, loss

    return step
