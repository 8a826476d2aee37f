"""The recipe of examples/cifar10_fast.lua in PyTorch, to compare accuracy and time.

All cores decode the images once. They then stay on the device, and are augmented there. The net,
the augmentation and Muon's orthogonalization go through torch.compile, unless --eager is given.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

SIDE, SHIFT, WHITENING_EPOCHS = 32, 2, 3


class Dataset(NamedTuple):
    images: Tensor  # [N, H, W, 3]
    labels: Tensor
    classes: int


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
    train, test = read(folder / "train"), read(folder / "test")  # forks, so before CUDA starts
    std, mean = torch.std_mean(train.images.to(device).float(), dim=(0, 1, 2), correction=0)

    def place(data: Dataset) -> Dataset:
        return Dataset((data.images.to(device) - mean) / std, data.labels.to(device), data.classes)

    return place(train), place(test)


def conv(inputs: int, outputs: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:inputs])
    return layer


def activate(width: int) -> nn.Module:
    norm = nn.BatchNorm2d(width, momentum=0.4, eps=1e-12)
    norm.weight.requires_grad = False
    return nn.Sequential(norm, nn.GELU())


def stage(inputs: int, width: int) -> nn.Module:
    first, second = conv(inputs, width), conv(width, width)
    return nn.Sequential(first, nn.MaxPool2d(2), activate(width), second, activate(width))


class Net(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.whiten = nn.Conv2d(3, 24, 2)
        self.body = nn.Sequential(stage(24, 64), stage(64, 256), stage(256, 256))
        self.head = nn.Linear(256, classes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.float16, enabled=x.is_cuda):
            features = F.max_pool2d(self.body(F.gelu(self.whiten(x))), 3)
            return self.head(features.flatten(1)).float() / 256

    @torch.no_grad()
    def restart(self, sample: Tensor) -> None:
        """Draws new weights in place, so that the compiled code serves every seed."""
        self.load_state_dict(Net(self.head.out_features).state_dict())
        patches = F.unfold(sample.permute(0, 3, 1, 2), 2)
        variances, directions = torch.linalg.eigh((patches @ patches.mT).mean(0) / patches.size(2))
        filters = (directions / (variances + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
        self.whiten.weight.copy_(torch.cat([filters, -filters])).requires_grad = False
        self.head.weight /= self.head.weight.std()


@torch.compile(dynamic=False)
def augmented(images: Tensor, chosen: Tensor, is_flipped: Tensor, mirrored: Tensor) -> Tensor:
    def shifted(lines: Tensor) -> Tensor:
        return mirrored[lines + torch.randint(2 * SHIFT + 1, (len(chosen), 1), device=lines.device)]

    places = torch.arange(SIDE, device=images.device)
    rows = shifted(places)
    columns = shifted(torch.where(is_flipped[chosen], SIDE - 1 - places, places))
    return images[chosen[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


@torch.compile(dynamic=False)
def muon(filters: list[Tensor], gradients: list[Tensor], means: list[Tensor], rate: Tensor) -> None:
    for w, g, velocity in zip(filters, gradients, means, strict=True):
        x = (g + 0.6 * velocity.mul_(0.6).add_(g)).flatten(1)
        x = (x / (x.norm() + 1e-7)).to(torch.bfloat16 if x.is_cuda else torch.float32)
        for _ in range(3):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        w.mul_(len(w) ** 0.5 / w.norm()).sub_(rate * x.view(w.shape))


def fit(net: Net, train: Dataset, epochs: int, batch: int) -> None:
    count, device = len(train.labels), train.labels.device
    batches = count // batch
    filters = [p for p in net.body.parameters() if p.dim() == 4]
    biases = [p for name, p in net.body.named_parameters() if name.endswith("bias")]
    plans = [(biases, 0.053, epochs), ([net.head.weight], 0.67, epochs)]
    plans.append(([net.whiten.bias], 0.053, WHITENING_EPOCHS))
    groups = [{"params": p, "weight_decay": 2e-6 * batch / rate} for p, rate, _ in plans]
    optimizer = torch.optim.SGD(groups, momentum=0.85, nesterov=True, fused=True)
    velocities, muon_rate = [torch.zeros_like(w) for w in filters], torch.zeros((), device=device)
    images = train.images.half() if device.type == "cuda" else train.images
    starts_flipped = torch.rand(count, 1, device=device) < 0.5
    lines = torch.arange(-SHIFT, SIDE + SHIFT, device=device)
    mirrored = SIDE - 1 - (SIDE - 1 - lines.abs()).abs()
    for epoch in range(epochs):
        net.whiten.bias.requires_grad = epoch < WHITENING_EPOCHS
        started, is_flipped = time.perf_counter(), starts_flipped ^ (epoch % 2 == 1)
        order = torch.randperm(count, device=device)[: batches * batch]
        for step, chosen in enumerate(order.split(batch), epoch * batches):
            logits = net(augmented(images, chosen.clone(), is_flipped, mirrored))
            loss = F.cross_entropy(
                logits, train.labels[chosen], label_smoothing=0.2, reduction="sum"
            )
            loss.backward()
            for group, (_, rate, length) in zip(optimizer.param_groups, plans, strict=True):
                group["lr"] = rate * max(1 - step / (length * batches), 0)
            optimizer.step()
            muon_rate.fill_(0.24 * (1 - step / (epochs * batches)))
            muon([w.data for w in filters], [w.grad for w in filters], velocities, muon_rate)
            net.zero_grad()
        muon_rate.item()  # waits for the device
        print(f"epoch {epoch + 1}: {time.perf_counter() - started:.3f} s", file=sys.stderr)


@torch.no_grad()
def accuracy(net: Net, test: Dataset) -> float:
    def guess(images: Tensor) -> Tensor:
        padded = F.pad(images.permute(0, 3, 1, 2), (1, 1, 1, 1), "reflect")
        views = [padded[:, :, first : first + SIDE, first : first + SIDE] for first in range(3)]
        logits = [net.forward(view) + net.forward(view.flip(3)) for view in views]
        return (logits[0] + 2 * logits[1] + logits[2]).argmax(1)

    guesses = torch.cat([guess(images) for images in test.images.split(500)])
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
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch", type=int, default=2000)
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    request = parser.parse_args()

    torch.backends.cudnn.benchmark = True
    train, test = load(request.dir, request.device)
    torch.compiler.set_stance("force_eager" if request.eager else "default")
    net = Net(train.classes).to(request.device, memory_format=torch.channels_last)
    net.compile(dynamic=False)
    scores: list[float] = []
    for seed in request.seed:
        torch.manual_seed(seed)
        net.restart(train.images[:5000])
        fit(net.train(), train, request.epochs, request.batch)
        scores.append(accuracy(net.eval(), test))
        age = f", {process_age():.2f} s after the process began" if len(scores) == 1 else ""
        print(f"accuracy {scores[-1]:.4f} on {len(test.labels)} test images{age}", flush=True)
    if len(scores) > 1:
        print(f"mean {statistics.mean(scores):.4f}, deviation {statistics.stdev(scores):.4f}")


if __name__ == "__main__":
    main()
