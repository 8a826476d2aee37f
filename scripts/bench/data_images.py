"""Makes class folders of photo-like JPEGs for the data benchmarks.

Each is a random part of one of the photos that come with scikit-learn and scikit-image, with a
little noise, so that the files are about as large as ImageNet's.
"""

import argparse
from functools import cache, partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data
from sklearn.datasets import load_sample_images

CLASSES = 16


@cache
def photos() -> list[Image.Image]:
    arrays = [*load_sample_images().images, data.astronaut(), data.coffee()]
    return [Image.fromarray(array) for array in arrays]


def make(folder: Path, size: tuple[int, int], index: int) -> int:
    random = np.random.default_rng(index)
    photo = photos()[index % len(photos())]
    left, top, right, bottom = random.uniform(0, 0.15, 4) * np.tile(photo.size, 2)
    box = (left, top, photo.width - right, photo.height - bottom)
    pixels = np.asarray(photo.resize(size, Image.Resampling.BICUBIC, box))
    noisy = pixels + random.normal(0, 4, (size[1], size[0], 1))
    path = folder / f"{index % CLASSES:02}" / f"{index:06}.jpg"
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=95)
    return path.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, required=True)
    arguments = parser.parse_args()
    photos()
    for size in [(256, 256), (500, 375)]:
        folder = arguments.folder / f"{size[0]}x{size[1]}"
        for label in range(CLASSES):
            (folder / f"{label:02}").mkdir(parents=True)
        with Pool() as pool:
            sizes = pool.map(partial(make, folder, size), range(arguments.count))
        print(f"{folder.name}: {np.mean(sizes) / 1000:.0f} kB a file")


if __name__ == "__main__":
    main()
