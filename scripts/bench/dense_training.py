"""What the PyTorch twins of `dnnlua finetune --task segment` and `--task detect` share.

They run as a careful user would run them: in bf16 with channels last, on a GPU with cuDNN's tuning,
and with decoded images kept in memory by loader processes that live through the run.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1) * 255
STD = torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1) * 255
WARM_UP, WEIGHT_DECAY = 0.1, 0.05


def parse_arguments(description: str | None, epochs: int, size: list[int]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--weights", required=True, help="timm's ResNet-18, as .safetensors")
    parser.add_argument("--out", type=Path, required=True, help="where the best weights are saved")
    parser.add_argument("--size", type=int, nargs=2, default=size, help="height and width")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    request = parser.parse_args()
    torch.manual_seed(request.seed)
    torch.backends.cudnn.benchmark = True
    return request


def loader(examples: Dataset, request: argparse.Namespace, trains: bool, **more: Any) -> DataLoader:
    workers = request.workers if trains else request.workers // 4
    return DataLoader(
        examples,
        request.batch,
        shuffle=trains,
        drop_last=trains,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=request.device == "cuda",
        **more,
    )


def as_input(pixels: torch.Tensor, device: str) -> torch.Tensor:
    x = (pixels.to(device, non_blocking=True) - MEAN.to(device)) / STD.to(device)
    return x.contiguous(memory_format=torch.channels_last)


def fit(
    model: torch.nn.Module,
    train: DataLoader,
    loss_of: Callable[[torch.Tensor, Any], torch.Tensor],
    score: Callable[[], float],
    request: argparse.Namespace,
) -> float:
    """Scores the model after each epoch, saves its best weights, and returns their score."""
    model.to(request.device, memory_format=torch.channels_last)
    is_gpu, steps = request.device == "cuda", len(train) * request.epochs
    optimizer = torch.optim.AdamW(
        model.parameters(), request.lr, weight_decay=WEIGHT_DECAY, fused=is_gpu
    )
    ramp = math.ceil(WARM_UP * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda done: min((done + 1) / ramp, 1) * (1 + math.cos(math.pi * done / steps)) / 2,
    )
    best, kept = -1.0, {}
    for epoch in range(1, request.epochs + 1):
        model.train()
        for pixels, targets in train:
            with torch.autocast(request.device, torch.bfloat16, enabled=is_gpu):
                loss = loss_of(as_input(pixels, request.device), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        model.eval()
        with torch.no_grad(), torch.autocast(request.device, torch.bfloat16, enabled=is_gpu):
            latest = score()
        print(f"epoch {epoch}: {latest:.4f}", flush=True)
        if latest > best:
            best, kept = latest, {name: x.clone() for name, x in model.state_dict().items()}
    torch.save(kept, request.out)
    return best
