"""Masks and boxes, from files to predictions.

Scores must be those that scikit-learn and pycocotools give for what `dnnlua predict` writes, and
ONNX Runtime must give the same masks and boxes.
"""

import contextlib
import io
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics
from torchvision.ops import batched_nms, box_convert

WIDTH, HEIGHT, COUNT, VOID = 64, 48, 24, 255
NAMES = ["red", "green", "blue"]

BACKBONE = """
local nn = dnn.nn
local function halve(inputs)
  return { nn.Conv2d(inputs, 8, 3, { stride = 2, pad = 1 }), nn.ReLU() }
end
local net = nn.Sequential { halve(3), halve(8), halve(8), nn.GlobalAvgPool(), nn.Conv2d(8, 2, 1) }
net.input_shape, net.classes = { 3, 32, 32 }, { "a", "b" }
dnn.models.save(net, "backbone.safetensors")
"""
DARKNET = f"""[net]\nwidth={WIDTH}\nheight={HEIGHT}\nchannels=3
[convolutional]\nbatch_normalize=1\nfilters=16\nsize=5\nstride=4\npad=1\nactivation=leaky
[convolutional]\nbatch_normalize=1\nfilters=32\nsize=5\nstride=2\npad=1\nactivation=leaky
[convolutional]\nfilters=12\nsize=1\nactivation=linear
[yolo]\nanchors=10,10,20,20\nnum=2\nclasses=1
"""
SCORE = """
local score = dnn.evaluate(dnn.models.load(os.getenv "RUN"), os.getenv "DATA", { batch_size = 5 })
print(require("dnnlua.cli.output").json(score))
"""
PAINTED = """
dnn.save("painted.npy", dnn.data.open("set/outlines.json", { targets = "mask" }):labels())
"""

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)
random = np.random.default_rng(0)


def dnnlua(line: str, *words: str, **variables: str) -> str:
    command = [os.environ["DNNLUA"], "--cpu", *line.split(), *words]
    environment = os.environ | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def make_scenes() -> dict:
    """Noisy rectangles, with a void border in the masks and some crowds among the boxes."""
    categories = [{"id": 3 * i + 1, "name": name} for i, name in enumerate(NAMES)]
    content = {"info": {}, "images": [], "annotations": [], "categories": categories}
    for name in ["images", "masks"]:
        (folder / "set" / name).mkdir(parents=True)
    for i in range(COUNT):
        image, mask = Image.new("RGB", (WIDTH, HEIGHT)), Image.new("P", (WIDTH, HEIGHT))
        mask.putpalette(bytes(np.random.default_rng(1).integers(0, 256, 768, np.uint8)))
        content["images"].append({"id": i, "file_name": f"{i}.png"})
        for _ in range(i % 4):
            label, (w, h) = int(random.integers(3)), random.integers(8, 24, 2).tolist()
            left, top = int(random.integers(WIDTH - w)), int(random.integers(HEIGHT - h))
            edges = [left, top, left + w - 1, top + h - 1]
            ImageDraw.Draw(image).rectangle(edges, NAMES[label])
            ImageDraw.Draw(mask).rectangle(edges, label + 1, outline=VOID)
            number = len(content["annotations"]) + 1
            box = {"id": number, "image_id": i, "category_id": 3 * label + 1, "area": w * h}
            box |= {"bbox": [left, top, w, h], "iscrowd": int(number % 7 == 0)}
            content["annotations"].append(box)
        noisy = np.asarray(image) * 0.7 + random.integers(0, 70, (HEIGHT, WIDTH, 3))
        Image.fromarray(noisy.astype(np.uint8)).save(folder / f"set/images/{i}.png")
        mask.save(folder / f"set/masks/{i}.png")
    (folder / "set/boxes.json").write_text(json.dumps(content))
    return content


def train(run: str, flags: str, data: str) -> tuple[dict, list[np.ndarray]]:
    """Returns the model's score on all images, and ONNX Runtime's output for each."""
    dnnlua(f"finetune --data {data} --out {run} --size {WIDTH}x{HEIGHT} --batch 4 {flags}")
    dnnlua(f"export --model {run} --out {run}.onnx --normalize --any-batch")
    images = [np.asarray(Image.open(folder / f"set/images/{i}.png")) for i in range(COUNT)]
    pixels = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32)
    [outputs] = onnxruntime.InferenceSession(folder / f"{run}.onnx").run(None, {"input": pixels})
    return json.loads(dnnlua("-e", SCORE, RUN=run, DATA=data)), list(outputs)


def check_masks() -> None:
    score, outputs = train("masks", "--task segment --model backbone.safetensors --epochs 6", "set")
    dnnlua("predict --model masks set/images --out found")
    truth, found = (
        np.stack([Image.open(folder / f"{name}/{i}.png") for i in range(COUNT)])
        for name in ["set/masks", "found"]
    )
    assert (np.stack(outputs).argmax(1) != found).mean() < 1e-4
    np.testing.assert_allclose(np.stack(outputs).sum(1), 1, rtol=1e-5)
    truth, found = truth[truth != VOID], found[truth != VOID]
    each = metrics.jaccard_score(truth, found, average=None)
    assert 0.3 < each.mean() < 0.999, each
    np.testing.assert_allclose([row["iou"] for row in score["classes"]], each, atol=1e-4)
    np.testing.assert_allclose(score["mean_iou"], each.mean(), atol=1e-4)
    dice = metrics.f1_score(truth, found, average="macro")
    np.testing.assert_allclose(score["dice"], dice, atol=1e-4)


def check_outlines(content: dict) -> None:
    """Run lengths are exact. pycocotools rounds a polygon's edges to a fifth of a pixel."""
    things, wanted = [], []
    for i in range(COUNT):
        shape = [(random.random((5, 2)) * [WIDTH + 8, HEIGHT + 8] - 4).ravel().tolist()]
        [runs] = coco_masks.frPyObjects(shape, HEIGHT, WIDTH)
        wanted.append(coco_masks.decode(runs))
        outline = shape if i % 2 else runs | {"counts": runs["counts"].decode()}
        thing = {"image_id": i, "category_id": 1, "bbox": [0, 0, WIDTH, HEIGHT]}
        things.append(thing | {"segmentation": outline})
    (folder / "set/outlines.json").write_text(json.dumps(content | {"annotations": things}))
    dnnlua("-e", PAINTED)
    differs = np.load(folder / "painted.npy") - 1 != np.stack(wanted)
    assert not differs[::2].any()
    assert differs[1::2].mean() < 0.005, differs[1::2].mean()


def suppress(output: np.ndarray, threshold: float) -> np.ndarray:
    """Rows of left, top, width, height and probability, the best first."""
    rows = torch.from_numpy(output)
    places, labels = (rows[:, 4:] > threshold).nonzero().T
    boxes = rows[places, :4] * torch.tensor([WIDTH, HEIGHT] * 2)
    scores = rows[places, 4 + labels]
    kept = batched_nms(box_convert(boxes, "cxcywh", "xyxy"), scores, labels, 0.45)
    return torch.cat([box_convert(boxes, "cxcywh", "xywh"), scores[:, None]], 1)[kept].numpy()


def check_boxes(run: str, flags: str) -> None:
    score, outputs = train(run, flags, "set/boxes.json")
    results = []
    printed = dnnlua(f"predict --model {run} set/images --json --threshold 0.005 --out {run}-found")
    for prediction in map(json.loads, printed.splitlines()):
        i, keys = int(Path(prediction["file"]).stem), ["left", "top", "width", "height"]
        rows = [[box[key] for key in [*keys, "probability"]] for box in prediction["boxes"]]
        sure = np.reshape([row for row in rows if row[4] > 0.1], (-1, 5))
        np.testing.assert_allclose(suppress(outputs[i], 0.1), sure, atol=2e-3)
        for row, box in zip(rows, prediction["boxes"], strict=True):
            category = 3 * NAMES.index(box["class"]) + 1
            results.append(
                {"image_id": i, "category_id": category, "bbox": row[:4], "score": row[4]}
            )
    with contextlib.redirect_stdout(io.StringIO()):
        truths = COCO(folder / "set/boxes.json")
        judge = COCOeval(truths, truths.loadRes(results), "bbox")
        judge.evaluate()
        judge.accumulate()
        judge.summarize()
    assert 0.05 < judge.stats[0] < 0.95, judge.stats
    np.testing.assert_allclose([score["map"], score["map50"]], judge.stats[:2], atol=1e-4)


scenes = make_scenes()
dnnlua("-e", BACKBONE)
(folder / "net.cfg").write_text(DARKNET)
check_masks()
check_boxes("boxes", "--model backbone.safetensors --epochs 10")
check_boxes("darknet", "--model net.cfg --epochs 40 --lr 0.005")
check_outlines(scenes)
print("masks and boxes agree with scikit-learn, pycocotools and ONNX Runtime")
