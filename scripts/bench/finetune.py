"""The recipe of `dnnlua finetune` in PyTorch and timm, for comparing their accuracy.

Usage: python scripts/bench/finetune.py --model resnet18.a1_in1k --data omniglot178 --size 96
"""

import argparse
import copy
import math
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

BATCH, RELATIVE_RATE, HEAD_RATE_FACTOR, WEIGHT_DECAY = 32, 0.01, 5, 0.05
CROP_AREA, TEST_CROP, HEAD_GAIN = (0.7, 1.0), 0.875, 0.1
WARM_UP, AVERAGED, RAMP_UPDATES = 0.1, 0.03, 10


def loaders(model: torch.nn.Module, request: argparse.Namespace) -> tuple[DataLoader, DataLoader]:
    levels, size = model.pretrained_cfg, request.size
    finish = [transforms.ToTensor(), transforms.Normalize(levels["mean"], levels["std"])]
    flips = [] if request.no_flip else [transforms.RandomHorizontalFlip()]
    steps = {
        "train": [transforms.RandomResizedCrop(size, CROP_AREA), *flips],
        "val": [transforms.Resize(int(size / TEST_CROP)), transforms.CenterCrop(size)],
    }
    train, val = (
        datasets.ImageFolder(request.data / name, transforms.Compose(moves + finish))
        for name, moves in steps.items()
    )
    return DataLoader(train, BATCH, shuffle=True, drop_last=True), DataLoader(val, BATCH)


def replace_head(model: torch.nn.Module, classes: int) -> None:
    model.reset_classifier(classes)
    head = model.get_classifier()
    torch.nn.init.normal_(head.weight, std=HEAD_GAIN / math.sqrt(head.in_features))
    torch.nn.init.zeros_(head.bias)


def default_rate(model: torch.nn.Module) -> float:
    sizes = sorted(p.square().mean().sqrt().item() for p in model.parameters() if p.dim() > 1)
    return float(f"{RELATIVE_RATE * sizes[len(sizes) // 2]:.1e}")


def parameter_groups(model: torch.nn.Module) -> list[dict[str, object]]:
    head, rate = set(model.get_classifier().parameters()), default_rate(model)
    return [
        {
            "params": [parameter],
            "lr": rate * (HEAD_RATE_FACTOR if parameter in head else 1),
            "weight_decay": WEIGHT_DECAY if parameter.dim() > 1 else 0,
        }
        for parameter in model.parameters()
    ]


@torch.no_grad()
def follow(average: torch.nn.Module, model: torch.nn.Module, decay: float) -> None:
    for old, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        if old.is_floating_point():
            old.lerp_(new, 1 - decay)


@torch.no_grad()
def accuracy(model: torch.nn.Module, val: DataLoader, device: str) -> float:
    right = sum((model(x.to(device)).argmax(1).cpu() == labels).sum().item() for x, labels in val)
    return right / len(val.dataset)


def finetune(request: argparse.Namespace) -> float:
    torch.manual_seed(request.seed)
    model = timm.create_model(request.model, pretrained=True)
    train, val = loaders(model, request)
    replace_head(model, len(train.dataset.classes))
    average = copy.deepcopy(model.to(request.device)).eval()
    steps, best = len(train) * request.epochs, 0.0
    ramp, decay = math.ceil(WARM_UP * steps), 1 - 1 / max(AVERAGED * steps, 2)
    optimizer = torch.optim.AdamW(parameter_groups(model))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda done: min((done + 1) / ramp, 1) * (1 + math.cos(math.pi * done / steps)) / 2,
    )
    for epoch in range(1, request.epochs + 1):
        for x, labels in train:
            scores = model(x.to(request.device))
            torch.nn.functional.cross_entropy(scores, labels.to(request.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            done = schedule.last_epoch
            follow(average, model, min(decay, (1 + done) / (RAMP_UPDATES + done)))
            schedule.step()
        score = accuracy(average, val, request.device)
        best = max(best, score)
        print(f"epoch {epoch}: top-1 {score:.4f}", flush=True)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="timm's name for it")
    parser.add_argument("--data", type=Path, required=True, help="a folder with train/ and val/")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--no-flip", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    print(f"best top-1 {finetune(parser.parse_args()):.4f}")


if __name__ == "__main__":
    main()
