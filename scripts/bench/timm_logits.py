"""Checks that each model of the zoo gives timm's logits from the same weights, in fp32.

Usage: python scripts/bench/timm_logits.py [NAME...]

It needs torch and timm. A name with a tag, such as resnet18.a1_in1k, takes pretrained weights from
the hub. Any other gets random ones.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from timm.models._hub import save_for_hf

DNNLUA = os.environ.get("DNNLUA", str(Path(__file__).parents[2] / "build/bin/dnnlua"))
TOLERANCE = 1e-4

FORWARD = """
local model = dnn.models.load(arg[1], { quiet = true }):eval()
dnn.save(arg[3], dnn.no_grad(dnn.compile(function(x) return model(x) end), dnn.load(arg[2])))
"""


def dnnlua(code: str, *words: object) -> str:
    command = [DNNLUA, "--cpu", "-", *map(str, words)]
    return subprocess.run(command, input=code, text=True, check=True, stdout=subprocess.PIPE).stdout


def randomise(model: torch.nn.Module) -> None:
    """A new net hides its blocks behind scales of zero, and its statistics fit no input."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.dim() == 1:
            is_last_of_block = parameter.abs().max() < 1e-3
            parameter.uniform_(*((0.1, 0.3) if is_last_of_block else (0.8, 1.2)))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(torch.randn(2, 3, 224, 224))


@torch.no_grad()
def compare(name: str, folder: Path) -> tuple[float, float]:
    """The largest difference, and the largest logit."""
    torch.manual_seed(0)
    is_pretrained = "." in name
    model = timm.create_model(name, pretrained=is_pretrained)
    if not is_pretrained:
        randomise(model)
        save_for_hf(model, str(folder), safe_serialization=True)
    x = torch.randn(2, 3, 224, 224)
    np.save(folder / "x.npy", x.numpy())
    dnnlua(FORWARD, f"timm/{name}" if is_pretrained else folder, folder / "x.npy", folder / "y.npy")
    wanted = model.eval()(x).numpy()
    return float(np.abs(np.load(folder / "y.npy") - wanted).max()), float(np.abs(wanted).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all that timm has too")
    zoo = dnnlua("print(table.concat(dnn.models.list(), ' '))").split()
    failures = 0
    print(f"{'model':24} {'difference':>10} {'largest logit':>14}")
    for name in parser.parse_args().names or filter(timm.is_model, zoo):
        with tempfile.TemporaryDirectory() as folder:
            difference, largest = compare(name, Path(folder))
        agrees = difference <= TOLERANCE
        failures += not agrees
        print(
            f"{name:24} {difference:10.1e} {largest:14.2f}{'' if agrees else '  FAILED'}",
            flush=True,
        )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
