"""The recipe of examples/cifar10_fast.lua in PyTorch, to compare accuracy and wall time.

All cores decode the images once. They then stay on the device, and are augmented there. The net
runs eagerly, since torch.compile would take longer than all the training.
"""

import argparse
import math
import multiprocessing
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

PEAK_RATE, RISE, MOMENTUM, WEIGHT_DECAY, LABEL_SMOOTHING = 0.4, 0.25, 0.9, 5e-4, 0.1
SIDE, SHIFT, FILL = 32, 4, 128


class Dataset(NamedTuple):
    images: Tensor  # [N, H, W, 3]
    labels: Tensor
    classes: int


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x


class Shrink(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return logits / 8


def conv(inputs: int, outputs: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def residual(width: int) -> nn.Module:
    return Residual(conv(width, width), conv(width, width))


def resnet9(classes: int) -> nn.Module:
    return nn.Sequential(
        conv(3, 64),
        nn.Sequential(conv(64, 128), nn.MaxPool2d(2), residual(128)),
        nn.Sequential(conv(128, 256), nn.MaxPool2d(2)),
        nn.Sequential(conv(256, 512), nn.MaxPool2d(2), residual(512)),
        nn.Sequential(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(512, classes, bias=False)),
        Shrink(),
    )


def decode(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))


def read(folder: Path) -> Dataset:
    classes = [sorted(each.iterdir()) for each in sorted(folder.iterdir())]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        images = pool.map(decode, [path for paths in classes for path in paths])
    labels = [label for label, paths in enumerate(classes) for _ in paths]
    return Dataset(torch.from_numpy(np.stack(images)), torch.tensor(labels), len(classes))


def load(folder: Path, device: str) -> tuple[Dataset, Dataset]:
    """Both sets, normalised. The training images get the border that a shift brings in."""
    train, test = read(folder / "train"), read(folder / "test")  # forks, so before CUDA starts
    pixels = train.images.to(device).float()
    std, mean = torch.std_mean(pixels, dim=(0, 1, 2), correction=0)
    padded = nn.functional.pad(pixels, (0, 0, SHIFT, SHIFT, SHIFT, SHIFT), value=FILL)
    return (
        Dataset((padded - mean) / std, train.labels.to(device), train.classes),
        Dataset((test.images.to(device) - mean) / std, test.labels.to(device), test.classes),
    )


def epoch(train: Dataset, batch: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Whole batches in a new order. One gather shuffles, shifts and flips all of them."""
    count, device = len(train.labels) // batch * batch, train.labels.device
    order = torch.randperm(len(train.labels), device=device)[:count]
    corners = torch.randint(2 * SHIFT + 1, (2, count, 1), device=device)
    rows, columns = corners + torch.arange(SIDE, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    images = train.images[order[:, None, None], rows[:, :, None], columns[:, None, :]]
    return zip(images.split(batch), train.labels[order].split(batch), strict=True)


def one_cycle(done: float) -> float:
    """The rate of dnn.schedule.one_cycle, when that part of the run is done."""

    def ease(start: float, end: float, part: float) -> float:
        return end + (start - end) * (1 + math.cos(math.pi * part)) / 2

    if done < RISE:
        return ease(PEAK_RATE / 25, PEAK_RATE, done / RISE)
    return ease(PEAK_RATE, 0, (done - RISE) / (1 - RISE))


def forward(net: nn.Module, images: Tensor) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
        return net(images.permute(0, 3, 1, 2)).float()  # a view, in channels_last


def fit(net: nn.Module, train: Dataset, epochs: int, batch: int) -> None:
    optimizer = torch.optim.SGD(
        net.parameters(), momentum=MOMENTUM, weight_decay=WEIGHT_DECAY, nesterov=True, fused=True
    )
    steps = len(train.labels) // batch * epochs
    batches = (each for _ in range(epochs) for each in epoch(train, batch))
    for step, (images, labels) in enumerate(batches):
        optimizer.param_groups[0]["lr"] = one_cycle(step / steps)
        optimizer.zero_grad()
        logits = forward(net, images)
        nn.functional.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(net: nn.Module, test: Dataset, batch: int) -> float:
    net.eval()
    guesses = torch.cat([forward(net, images).argmax(1) for images in test.images.split(batch)])
    return (guesses == test.labels).float().mean().item()


def process_age() -> float:
    """Seconds since this process began, which includes the imports."""
    start_ticks = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]
    uptime = Path("/proc/uptime").read_text().split()[0]
    return float(uptime) - int(start_ticks) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path, help="holds train/ and test/, each with class folders")
    parser.add_argument("--seed", type=int, nargs="+", default=[1], help="a run for each")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    request = parser.parse_args()

    torch.backends.cudnn.benchmark = True
    train, test = load(request.dir, request.device)
    scores: list[float] = []
    for seed in request.seed:
        torch.manual_seed(seed)
        net = resnet9(train.classes).to(request.device, memory_format=torch.channels_last)
        fit(net, train, request.epochs, request.batch)
        scores.append(accuracy(net, test, request.batch))
        age = f", {process_age():.2f} s after the process began" if len(scores) == 1 else ""
        print(f"accuracy {scores[-1]:.4f} on {len(test.labels)} test images{age}", flush=True)
    if len(scores) > 1:
        print(f"mean {statistics.mean(scores):.4f}, deviation {statistics.stdev(scores):.4f}")


if __name__ == "__main__":
    main()
