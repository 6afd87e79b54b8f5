"""The networks of `flax_networks.py` in PyTorch."""

import torch
from torch import nn

from models.flax_networks import LEARNING_RATE, MOBILENET_STAGES, RESNET_WIDTHS

CLASSES = 1000


def _conv_norm(inputs, features, kernel, stride=1, groups=1):
    conv = nn.Conv2d(inputs, features, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(features)]


def _classifier(inputs):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES)]


class _Residual(nn.Module):
    def __init__(self, body, shortcut=()):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), nn.Sequential(*shortcut)

    def forward(self, x):
        return self.body(x).add_(self.shortcut(x))


def resnet18():
    inputs = RESNET_WIDTHS[0]
    layers = [*_conv_norm(3, inputs, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for features in (width for width in RESNET_WIDTHS for _ in range(2)):
        widens = inputs != features
        body = [*_conv_norm(inputs, features, 3, 2 if widens else 1), nn.ReLU(inplace=True)]
        body += _conv_norm(features, features, 3)
        shortcut = _conv_norm(inputs, features, 1, 2) if widens else ()
        layers += [_Residual(body, shortcut), nn.ReLU(inplace=True)]
        inputs = features
    return nn.Sequential(*layers, *_classifier(inputs))


def mobilenet_v2():
    def unit(*args, **kwargs):
        return [*_conv_norm(*args, **kwargs), nn.ReLU6(inplace=True)]

    inputs = 32
    layers = unit(3, inputs, 3, 2)
    for expansion, features, blocks, first_stride in MOBILENET_STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = inputs * expansion
            body = [] if expansion == 1 else unit(inputs, hidden, 1)
            body += unit(hidden, hidden, 3, stride, groups=hidden) + _conv_norm(hidden, features, 1)
            layers += [_Residual(body)] if stride == 1 and inputs == features else body
            inputs = features
    return nn.Sequential(*layers, *unit(inputs, 1280, 1), *_classifier(1280))


def training_step(model, images, labels):
    """A function that takes one step of SGD, channels-last, on NumPy's `[N, H, W, 3]` images."""
    model = model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    images, labels = torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels).long()

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step
