"""Runs the op cases in PyTorch, in f64. After changing a case, run this in the project's root:

build/bin/dnnlua tests/ops/torch/record.lua |
    python -B tests/ops/torch/reference.py > tests/ops/torch/expected.tsv

A line has a case's name, then the shape and a weighted sum of each result and gradient.
"""

import json
import math
import sys

import torch
from translation import translate

MODULUS = 0x7FFFFFFF


def uniform(shape, seed, low, high):
    """As in samples.lua."""
    numbers, state = [], seed * seed * 1000003 % MODULUS
    for _ in range(math.prod(shape)):
        state = state * 48271 % MODULUS
        numbers.append(low + (high - low) * (state / MODULUS))
    return torch.tensor(numbers, dtype=torch.float64).reshape(shape)


def weights(shape, position):
    return (uniform(shape, 900 + position, -32, 64).floor() + 0.5) / 64


def draw(spec, seed):
    x = uniform(spec["shape"], seed, spec["low"], spec["high"] + spec["whole"])
    x += x.sign() * spec["gap"]
    return x.long() if spec["whole"] else x.requires_grad_(not spec["constant"])


def resolve(item, tensors):
    if isinstance(item, list):
        return [resolve(entry, tensors) for entry in item]
    if not isinstance(item, dict):
        return item
    if "tensor" in item:
        return tensors[item["tensor"] - 1]
    return {name: resolve(entry, tensors) for name, entry in item.items()}


def run(case):
    inputs = [draw(spec, 100 + i) for i, spec in enumerate(case["inputs"], 1)]
    tensors = list(inputs)
    for name, *arguments in case["calls"]:
        tensors.append(translate(name)(*resolve(arguments, tensors)))
    results = resolve(case["results"], tensors)
    parts = [(y * weights(y.shape, i)).sum() for i, y in enumerate(results, 1) if y.requires_grad]
    if parts:
        sum(parts).backward()
    return results + [x.grad for x in inputs if x.requires_grad]


def digest(x):
    return f"{list(x.shape)} {(x * weights(x.shape, 0)).sum().item():.9g}"


for line in sys.stdin:
    case = json.loads(line)
    print(case["name"], *map(digest, run(case)), sep="\t")
