"""Trains two small ResNets, made of timm's blocks, for ten SGD steps in PyTorch.

usage: python tests/parity/generate.py > tests/parity/expected.json

Weights and data come from a formula that parity_spec.lua shares, and each trained tensor is kept
as two numbers. Standard error gets the distance from the same run in float64: the rounding noise
that the spec's tolerances have to allow for.

If rounding can tip a ReLU or a max pool the other way, two correct runs drift apart by percents.
So the formula's seed is the first with which no such decision is closer than MARGIN.
"""

import contextlib
import itertools
import json
import math
import sys
from collections import OrderedDict

import timm
import torch
from timm.models.resnet import BasicBlock, Bottleneck, downsample_conv
from torch import nn

STEPS, BATCH, SIDE, CLASSES, WIDTH, DEPTHS = 10, 4, 19, 5, 8, (2, 1, 1)
MARGIN = 2e-5
NETS = {
    "resnet": (BasicBlock, {}),
    "seresnext": (Bottleneck, {"cardinality": 4, "base_width": 32, "attn_layer": "se"}),
}


class Numbers:
    """Park and Miller's generator, spread over -1 to 1."""

    def __init__(self, seed):
        self.state = seed

    def draw(self, shape):
        numbers = []
        for _ in range(math.prod(shape)):
            self.state = self.state * 48271 % 2147483647
            numbers.append(self.state / 2**30 - 1)
        return torch.tensor(numbers, dtype=torch.float64).reshape(shape)


def build(block, options):
    layers = OrderedDict(
        conv1=nn.Conv2d(3, WIDTH, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(WIDTH),
        act1=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    channels = WIDTH
    for stage, depth in enumerate(DEPTHS):
        blocks, width = [], WIDTH << stage
        for i in range(depth):
            stride, outputs = 2 if stage > 0 and i == 0 else 1, width * block.expansion
            changes = stride > 1 or channels != outputs
            shortcut = downsample_conv(channels, outputs, 1, stride) if changes else None
            blocks.append(block(channels, width, stride, shortcut, **options))
            channels = outputs
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(channels, CLASSES))
    return nn.Sequential(layers)


def initial(name, noise):
    if noise.dim() > 1:
        return noise * math.sqrt(3 / noise[0].numel())
    return noise / 4 + (1 if name.endswith(("weight", "running_var")) else 0)


class CloseCall(Exception):
    pass


def reject_close_calls(layer, inputs):
    x = inputs[0].detach()
    if isinstance(layer, nn.MaxPool2d):
        windows = nn.functional.unfold(x.flatten(0, 1)[:, None], 3, padding=1, stride=2)
        first, second = windows.topk(2, dim=1).values.unbind(1)
        x = (first - second)[first > 0]
    if x.abs().min() < MARGIN:
        raise CloseCall


def train(net, seed, dtype):
    numbers, net = Numbers(seed), net.to(dtype)
    for layer in net.modules():
        if isinstance(layer, nn.ReLU | nn.MaxPool2d):
            layer.register_forward_pre_hook(reject_close_calls)
    tensors = {name: t for name, t in net.state_dict().items() if t.is_floating_point()}
    for name, tensor in tensors.items():
        tensor.copy_(initial(name, numbers.draw(tensor.shape)).float())
    before = {name: tensor.double().clone() for name, tensor in tensors.items()}

    def images():
        return numbers.draw((BATCH, 3, SIDE, SIDE)).float().to(dtype)

    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)
    losses = []
    for step in range(STEPS):
        labels = (torch.arange(BATCH) * 2 + step) % CLASSES
        loss = nn.functional.cross_entropy(net(images()), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    logits = net.eval()(images()).flatten().tolist()

    changes = []
    for name, tensor in tensors.items():
        change = tensor.double() - before[name]
        projection = (change * numbers.draw(tensor.shape)).sum()
        changes.append([name, change.norm().item(), projection.item()])
    return {"seed": seed, "losses": losses, "logits": logits, "changes": changes}


def report_noise(name, single, double):
    noise = {
        key: max(abs(a - b) for a, b in zip(single[key], double[key], strict=True))
        for key in ("losses", "logits")
    }
    noise["changes"] = max(
        max(abs(a[1] - b[1]), abs(a[2] - b[2])) / b[1]
        for a, b in zip(single["changes"], double["changes"], strict=True)
    )
    print(name, *(f"{key} {value:.1e}" for key, value in noise.items()), file=sys.stderr)


def main():
    results = {"source": f"torch {torch.__version__}, timm {timm.__version__}, float32, CPU"}
    for name, plan in NETS.items():
        for seed in itertools.count(1):
            with contextlib.suppress(CloseCall):
                results[name] = train(build(*plan), seed, torch.float32)
                report_noise(name, results[name], train(build(*plan), seed, torch.float64))
                break
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.9g}"))
    print(json.dumps(rounded).replace("], ", "],\n").replace("}, ", "},\n"))


main()
