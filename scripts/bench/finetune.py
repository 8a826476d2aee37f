"""Fine-tunes in PyTorch and timm, to compare accuracy and time with `dnnlua finetune`.

Usage: python scripts/bench/finetune.py --model resnet18.a1_in1k --data omniglot178 --size 96

By default it follows dnnlua's recipe, with the family's settings given as flags. `--recipe timm`
follows timm's usual one instead: AdamW at 1e-4 with a warm-up of one epoch and a cosine, drop path
and label smoothing of 0.1, and random crops of at least 35% of the area. Both keep the weights that
do best on the held-out set. On a GPU they run eagerly in bf16, with a fused optimizer.
"""

import argparse
import copy
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import timm
import timm.optim
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

BATCH, WEIGHT_DECAY, TEST_CROP = 32, 0.05, 0.875
CROP_AREA, HEAD_GAIN, WARM_UP, AVERAGED, RAMP_UPDATES = (0.7, 1.0), 0.1, 0.1, 0.03, 10
TIMM_RATE, TIMM_AREA, TIMM_SMOOTHING, TIMM_DROP_PATH = 1e-4, (0.35, 1.0), 0.1, 0.1


class Images:
    """A folder's batches. They reach the device as bytes, and are normalised there."""

    def __init__(self, folder: Path, model: torch.nn.Module, request: argparse.Namespace) -> None:
        config, size, trains = model.pretrained_cfg, request.size, folder.name == "train"
        how = {"interpolation": transforms.InterpolationMode(config["interpolation"])}
        steps = [transforms.Resize(int(size / TEST_CROP), **how), transforms.CenterCrop(size)]
        if trains:
            area = TIMM_AREA if request.recipe == "timm" else CROP_AREA
            steps = [transforms.RandomResizedCrop(size, area, **how)]
            steps += [] if request.no_flip else [transforms.RandomHorizontalFlip()]
        self.set = datasets.ImageFolder(
            folder, transforms.Compose([*steps, transforms.PILToTensor()])
        )
        workers = request.workers if trains else request.workers // 2
        self.loader = DataLoader(
            self.set,
            BATCH,
            shuffle=trains,
            drop_last=trains,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=request.device != "cpu",
        )
        self.mean, self.std = (
            255 * torch.tensor(config[name], device=request.device).view(-1, 1, 1)
            for name in ("mean", "std")
        )

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for batch in self.loader:
            x, labels = (each.to(self.mean.device, non_blocking=True) for each in batch)
            yield ((x - self.mean) / self.std).to(memory_format=torch.channels_last), labels


def load_model(request: argparse.Namespace) -> torch.nn.Module:
    drop_path = TIMM_DROP_PATH if request.recipe == "timm" else request.drop_path
    model = timm.create_model(request.model, not request.weights, drop_path_rate=drop_path)
    if request.weights:
        model.load_state_dict(safetensors.torch.load_file(request.weights))
    if hasattr(model, "set_input_size") and request.size != model.pretrained_cfg["input_size"][1]:
        model.set_input_size((request.size, request.size))
    model.reset_classifier(sum(path.is_dir() for path in (request.data / "train").iterdir()))
    head = model.get_classifier()
    torch.nn.init.normal_(head.weight, std=HEAD_GAIN / math.sqrt(head.in_features))
    torch.nn.init.zeros_(head.bias)
    return model.to(request.device, memory_format=torch.channels_last)


def parameter_groups(model: torch.nn.Module, request: argparse.Namespace) -> list[dict]:
    if request.recipe == "timm":
        spared = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()
        usual = timm.optim.param_groups_weight_decay(model, WEIGHT_DECAY, spared)
        return [{**group, "lr": TIMM_RATE} for group in usual]
    sizes = sorted(p.square().mean().sqrt().item() for p in model.parameters() if p.dim() > 1)
    rate = float(f"{request.relative_rate * sizes[len(sizes) // 2]:.1e}")
    head = set(model.get_classifier().parameters())
    groups: dict[tuple[float, float], list[torch.Tensor]] = {}
    for group in timm.optim.param_groups_layer_decay(model, layer_decay=request.layer_decay):
        for parameter in group["params"]:
            scale = request.head_lr_mult if parameter in head else group["lr_scale"]
            decay = WEIGHT_DECAY if parameter.dim() in (2, 4) else 0
            groups.setdefault((rate * scale, decay), []).append(parameter)
    return [{"params": own, "lr": lr, "weight_decay": decay} for (lr, decay), own in groups.items()]


def follower(average: torch.nn.Module, model: torch.nn.Module) -> Callable[[float], None]:
    old, new = (
        [tensor for tensor in net.state_dict().values() if tensor.is_floating_point()]
        for net in (average, model)
    )
    lerp = torch.optim.swa_utils.get_ema_multi_avg_fn
    return lambda decay: lerp(decay)(old, new, None)


@torch.no_grad()
def accuracy(model: torch.nn.Module, images: Images) -> float:
    model.eval()
    with torch.autocast("cuda", torch.bfloat16, enabled=images.mean.is_cuda):
        right = sum((model(x).argmax(1) == labels).sum() for x, labels in images)
    return float(right) / len(images.set)


def finetune(request: argparse.Namespace) -> None:
    torch.manual_seed(request.seed)
    model, is_timm, on_gpu = load_model(request), request.recipe == "timm", request.device != "cpu"
    train, val = (Images(request.data / name, model, request) for name in ("train", request.val))
    scored = model if is_timm else copy.deepcopy(model)
    follow, steps = follower(scored, model), len(train.loader) * request.epochs
    ramp = len(train.loader) if is_timm else math.ceil(WARM_UP * steps)
    decay, smoothing = 1 - 1 / max(AVERAGED * steps, 2), TIMM_SMOOTHING if is_timm else 0.0
    optimizer = torch.optim.AdamW(parameter_groups(model, request), fused=on_gpu)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda done: min((done + 1) / ramp, 1) * (1 + math.cos(math.pi * done / steps)) / 2,
    )
    best, kept = -1.0, {}
    for epoch in range(1, request.epochs + 1):
        model.train()
        for x, labels in train:
            with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
                loss = torch.nn.functional.cross_entropy(
                    model(x), labels, label_smoothing=smoothing
                )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if not is_timm:
                follow(min(decay, (1 + schedule.last_epoch) / (RAMP_UPDATES + schedule.last_epoch)))
            schedule.step()
        score = accuracy(scored, val)
        if score > best:
            best, kept = score, copy.deepcopy(scored.state_dict())
        print(f"epoch {epoch}: top-1 {score:.4f}", flush=True)
    if request.out:
        torch.save(kept, request.out)
    print(f"best top-1 {best:.4f}", flush=True)
    if request.test:
        scored.load_state_dict(kept)
        print(f"test top-1 {accuracy(scored, Images(request.test, model, request)):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="timm's name for it")
    parser.add_argument("--weights", help="its file, in place of the hub's")
    parser.add_argument("--data", type=Path, required=True, help="a folder with train/")
    parser.add_argument("--val", default="val", help="its held-out folder")
    parser.add_argument("--test", type=Path, help="a folder to score with the kept weights")
    parser.add_argument("--out", type=Path, help="a file for those weights")
    parser.add_argument("--recipe", choices=["dnnlua", "timm"], default="dnnlua")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--relative-rate", type=float, default=0.01)
    parser.add_argument("--head-lr-mult", type=float, default=5)
    parser.add_argument("--layer-decay", type=float, default=1)
    parser.add_argument("--drop-path", type=float, default=0)
    parser.add_argument("--no-flip", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=0)
    finetune(parser.parse_args())


if __name__ == "__main__":
    main()
