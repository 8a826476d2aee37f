"""Prints the numbers that optimizer_spec.lua holds its reference to."""

import math

import torch
from torch import optim

RULES = [
    (optim.SGD, {"lr": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    (optim.Adam, {"lr": 0.1, "weight_decay": 0.1}),
    (optim.Adam, {"lr": 0.1, "betas": (0.5, 0.75), "eps": 0.1}),
    (optim.AdamW, {"lr": 0.1}),
    (optim.RMSprop, {"lr": 0.01}),
    (optim.RMSprop, {"lr": 0.1, "momentum": 0.5, "alpha": 0.75, "eps": 0.1}),
    (optim.Adagrad, {"lr": 0.1}),
    (optim.Adadelta, {"eps": 0.01}),
]

for rule, settings in RULES:
    weight = torch.tensor(math.cos(2), dtype=torch.float64, requires_grad=True)
    optimizer = rule([weight], **settings)
    for step in range(1, 6):
        optimizer.param_groups[0]["lr"] = settings.get("lr", 1) / step
        weight.grad = math.sin(2 + 3 * step) + weight.detach() / 2
        optimizer.step()
    print(rule.__name__, settings, f"{weight.item():.12f}")
