"""Images per CPU-second of PyTorch's DataLoader, to compare with `data.lua loader`."""

import argparse
import os
import time
from pathlib import Path

import psutil
import torch
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import datasets, io
from torchvision.transforms import v2

BATCH, PASSES = 256, 4
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def cpu_seconds() -> float:
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in [own, *own.children()])


def decode(path: str) -> torch.Tensor:
    return io.decode_jpeg(io.read_file(path), io.ImageReadMode.RGB)


def open_folder(folder: Path, is_lean: bool) -> datasets.ImageFolder:
    """The usual pipeline of Pillow and floats, or a lean one that sends bytes to the GPU."""
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    if is_lean:
        return datasets.ImageFolder(folder, v2.Compose(steps), loader=decode)
    steps += [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return datasets.ImageFolder(folder, v2.Compose(steps))


def measure(folder: Path, is_lean: bool) -> None:
    images: ConcatDataset[object] = ConcatDataset([open_folder(folder, is_lean)] * PASSES)
    workers = len(os.sched_getaffinity(0))
    loader = DataLoader(
        images, BATCH, shuffle=True, num_workers=workers, pin_memory=True, persistent_workers=True
    )
    for _ in range(2):  # the first pass starts the workers and pins memory
        start, used = time.perf_counter(), cpu_seconds()
        for x, labels in loader:
            x.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        torch.cuda.synchronize()
        seconds, used = time.perf_counter() - start, cpu_seconds() - used
    print(
        f"PyTorch, {'lean' if is_lean else 'usual'}, {folder.name}: "
        f"{len(images) / used:.0f} images a CPU-second, {len(images) / seconds:.0f} a second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    torch.set_num_threads(1)
    for folder in parser.parse_args().folders:
        measure(folder, is_lean=False)
        measure(folder, is_lean=True)


if __name__ == "__main__":
    main()
