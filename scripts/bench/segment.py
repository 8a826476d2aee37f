"""Trains segmentation_models_pytorch's U-Net on a ResNet-18, to compare with `--task segment`.

The data has images/ and masks/ of indices, and the same in test/.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
from dense_training import as_input, fit, loader, parse_arguments
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

AUGMENT = v2.Compose(
    [
        v2.RandomAffine(0, translate=(0.1, 0.1), scale=(0.75, 1.25)),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.2, 0.2),
    ]
)


class Masks(Dataset):
    def __init__(self, folder: Path, size: list[int], trains: bool) -> None:
        def read(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
            image = Image.open(path).convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR)
            mask = Image.open(folder / "masks" / f"{path.stem}.png")
            labels = np.array(mask.resize(size[::-1], Image.Resampling.NEAREST))
            return v2.functional.to_image(image).contiguous(), tv_tensors.Mask(labels)

        with ThreadPoolExecutor() as pool:
            self.examples = list(pool.map(read, sorted((folder / "images").iterdir())))
        self.trains = trains

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return AUGMENT(*self.examples[index]) if self.trains else self.examples[index]


def main() -> None:
    request = parse_arguments(__doc__, epochs=30, size=[512, 512])
    examples = Masks(request.data, request.size, trains=True)
    val = loader(Masks(request.data / "test", request.size, trains=False), request, trains=False)
    classes = 1 + max(int(mask.max()) for _, mask in examples.examples)
    model = smp.Unet("resnet18", encoder_weights=None, classes=classes)
    model.encoder.load_state_dict(load_file(request.weights))
    dice = smp.losses.DiceLoss("multiclass")

    def loss_of(x: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        scores, labels = model(x).float(), masks.to(request.device, non_blocking=True).long()
        return torch.nn.functional.cross_entropy(scores, labels) + dice(scores, labels)

    def mean_iou() -> float:
        counts = torch.zeros(classes * classes, device=request.device)
        for pixels, masks in val:
            found = model(as_input(pixels, request.device)).argmax(1)
            pairs = masks.to(request.device).long() * classes + found
            counts += pairs.flatten().bincount(minlength=classes * classes)
        confusion = counts.view(classes, classes)
        shared = confusion.diag()
        return (shared / (confusion.sum(0) + confusion.sum(1) - shared)).nanmean().item()

    best = fit(model, loader(examples, request, trains=True), loss_of, mean_iou, request)
    print(f"best mean IoU {best:.4f}")


if __name__ == "__main__":
    main()
