"""Checks that dnnlua reads the files that Pillow and tifffile write, with their very pixels."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps

LOAD = """
for i = 1, #arg, 2 do
  local settings = { channels = math.tointeger(arg[i + 1]), range = { 0, 255 } }
  dnn.save(arg[i] .. ".npy", dnn.image.load(arg[i], settings):permute(2, 3, 1):to "f32")
end
"""

RANDOM = np.random.default_rng(0)
Case = tuple[Path, np.ndarray]


def noise(channels: int, dtype: Any = np.uint8) -> np.ndarray:
    return RANDOM.integers(0, np.iinfo(dtype).max, (37, 45, channels), dtype, endpoint=True)


def on_white(path: Path) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


def from_pillow(folder: Path) -> Iterator[Case]:
    source = Image.fromarray(noise(4))
    turned = Image.Exif()
    turned[0x0112] = 6
    forms: list[tuple[str, str, dict[str, Any]]] = [
        ("png", "1 L LA P RGB RGBA", {"exif": turned}),
        ("bmp", "1 L P RGB", {}),
        ("gif", "L P", {"interlace": True}),
        ("gif", "P", {"transparency": 3}),
        ("jp2", "L LA RGB RGBA", {}),
        ("j2k", "RGB", {}),
        ("ppm", "1 L RGB", {}),
        ("webp", "RGB RGBA", {"lossless": True, "exif": turned}),
        ("webp", "RGB", {"quality": 80}),
        ("tif", "1 L LA P RGB RGBA CMYK", {"compression": "tiff_lzw"}),
        ("tif", "1", {"compression": "group4"}),
        ("tif", "RGB", {"compression": "jpeg"}),
        ("tif", "P RGB", {"exif": turned, "compression": "tiff_lzw"}),
    ]
    for number, (extension, modes, options) in enumerate(forms):
        for mode in modes.split():
            path = folder / f"{number}-{mode}.{extension}"
            (source if "A" in mode else source.convert("RGB")).convert(mode).save(path, **options)
            yield path, on_white(path)


def deep_and_wide(folder: Path) -> Iterator[Case]:
    forms: list[tuple[int, Any, dict[str, Any]]] = [
        (1, np.uint16, {"byteorder": ">"}),
        (1, np.uint16, {"tile": (16, 32), "compression": "zlib", "bigtiff": True}),
        (3, np.uint16, {"photometric": "rgb", "rowsperstrip": 5}),
        (4, np.uint8, {"photometric": "rgb", "extrasamples": [0]}),
        (6, np.uint16, {"photometric": "minisblack", "planarconfig": "separate", "tile": (16, 16)}),
    ]
    for number, (channels, dtype, options) in enumerate(forms):
        path, pixels = folder / f"wide-{number}.tif", noise(channels, dtype)
        is_planar = options.get("planarconfig") == "separate"
        tifffile.imwrite(
            path, np.moveaxis(pixels, 2, 0) if is_planar else pixels.squeeze(), **options
        )
        yield path, pixels
    for extension in ("png", "pgm"):
        path, pixels = folder / f"deep.{extension}", noise(1, np.uint16)
        Image.fromarray(pixels.squeeze()).save(path)
        yield path, pixels


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        cases = [*from_pillow(Path(name)), *deep_and_wide(Path(name))]
        words = [str(word) for path, pixels in cases for word in (path, pixels.shape[2])]
        command = [os.environ["DNNLUA"], "--cpu", "-", *words]
        subprocess.run(command, input=LOAD, text=True, check=True)
        for path, pixels in cases:
            # Blending with white and converting inks may round the other way.
            allowed = 1 if any(mode in path.stem for mode in ("A", "CMYK")) else 0
            np.testing.assert_allclose(
                np.load(f"{path}.npy"), pixels, 0, allowed, err_msg=path.name
            )
        print(f"{len(cases)} files have the right pixels")


if __name__ == "__main__":
    main()
