"""Scores must agree with scikit-learn's, and ONNX Runtime must give what predict gives."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from scipy import special
from sklearn import calibration, metrics

SCORE = """
local set = dnn.data.tensors(dnn.load "outputs.npy", dnn.load "targets.npy")
local score = dnn.evaluate(dnn.nn.Identity(), set, { task = os.getenv "TASK", batch_size = 7 })
for _, name in ipairs { "mean_ap", "mean_auc", "mae", "rmse", "r2", "balanced_accuracy" } do
  if score[name] then print(name, score[name]) end
end
"""

CURVES = """
local set = dnn.data.tensors(dnn.load "outputs.npy", dnn.load "targets.npy")
local score = dnn.evaluate(dnn.nn.Identity(), set)
local roc, precision, calibration = table.unpack(score.curves)
print(require("dnnlua.cli.output").json {
  roc = roc.lines, precision = precision.lines, calibration = calibration.lines,
  gap = score.calibration_error,
})
"""

COVERAGE = """
local SAMPLES = {
  { "classify", "balanced_accuracy", function(count)
    local labels = dnn.rand(count):lt(0.2):to "i32" + 1
    return dnn.data.tensors(labels:one_hot(2) * 1.5 + dnn.randn(count, 2), labels)
  end },
  { "multilabel", "mean_auc", function(count)
    local has = dnn.rand(count, 3):lt(0.3):to "f32"
    return dnn.data.tensors(has + dnn.randn(count, 3), has)
  end },
  { "regress", "mae", function(count)
    return dnn.data.tensors(dnn.randn(count, 1), dnn.randn(count, 1))
  end },
}
for _, sample in ipairs(SAMPLES) do
  local task, name, draw = table.unpack(sample)
  local all = dnn.evaluate(dnn.nn.Identity(), draw(50000), { task = task, batch_size = 10000 })
  local truth = all[name]
  local held, settings = 0, { task = task, batch_size = 200, intervals = true }
  for _ = 1, 200 do
    local ends = dnn.evaluate(dnn.nn.Identity(), draw(200), settings).intervals[name]
    if ends[1] <= truth and truth <= ends[2] then held = held + 1 end
  end
  print(task, held / 200)
end
"""

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)
random = np.random.default_rng(0)


def dnnlua(*words: str, task: str = "") -> str:
    command = [os.environ["DNNLUA"], "--cpu", *words]
    environment = {**os.environ, "TASK": task}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_scores(task: str, outputs: np.ndarray, targets: np.ndarray, **wanted: float) -> None:
    np.save(folder / "outputs.npy", outputs)
    np.save(folder / "targets.npy", targets)
    found = dict(line.split() for line in dnnlua("-e", SCORE, task=task).splitlines())
    assert found.keys() == wanted.keys(), found
    for name, figure in wanted.items():
        np.testing.assert_allclose(float(found[name]), figure, rtol=1e-5, err_msg=name)


def check_onnx(task: str, columns: str, read: Callable[[dict], list[float]]) -> None:
    flags = f"--data list.csv --task {task} --label-column {columns} --out {task} --epochs 1"
    dnnlua("finetune", "--model", "resnet18", "--size", "32", "--no-crop", *flags.split())
    dnnlua("export", "--model", task, "--out", f"{task}.onnx", "--any-batch", "--normalize")
    names = ["0.png", "1.png", "2.png"]
    pixels = np.stack([np.asarray(Image.open(folder / name), np.float32) for name in names])
    session = onnxruntime.InferenceSession(folder / f"{task}.onnx")
    [found] = session.run(None, {"input": pixels.transpose(0, 3, 1, 2)})
    lines = dnnlua("predict", "--model", task, *names, "--json").splitlines()
    np.testing.assert_allclose(found, [read(json.loads(line)) for line in lines], rtol=1e-4)


# Rounding makes many ties.
has = (random.random((200, 5)) < 0.3).astype(np.float32)
logits = np.round(2 * has + 2 * random.normal(size=has.shape)).astype(np.float32)
check_scores(
    "multilabel",
    logits,
    has,
    mean_ap=metrics.average_precision_score(has, logits),
    mean_auc=metrics.roc_auc_score(has, logits),
)

truth = (random.normal(size=(200, 3)) * [1, 50, 1000] + 5000).astype(np.float32)
guess = (truth + random.normal(size=truth.shape) * [0.5, 10, 2000]).astype(np.float32)
check_scores(
    "regress",
    guess,
    truth,
    mae=metrics.mean_absolute_error(truth, guess),
    rmse=metrics.root_mean_squared_error(truth, guess),
    r2=metrics.r2_score(truth, guess),
)

labels = random.choice(3, 200, p=[0.8, 0.15, 0.05]).astype(np.int32)
scores = (np.eye(3)[labels] + random.normal(size=(200, 3))).astype(np.float32)
recall = metrics.balanced_accuracy_score(labels, scores.argmax(1))
check_scores("classify", scores, labels + 1, balanced_accuracy=recall)


def check_curves(logits: np.ndarray, labels: np.ndarray) -> None:
    np.save(folder / "outputs.npy", logits)
    np.save(folder / "targets.npy", labels + 1)
    found = json.loads(dnnlua("-e", CURVES))
    chances = special.softmax(logits.astype(np.float64), axis=1)
    for label, (roc, pr) in enumerate(zip(found["roc"], found["precision"], strict=True)):
        rates = metrics.roc_curve(labels == label, chances[:, label], drop_intermediate=False)
        precision, recall, _ = metrics.precision_recall_curve(labels == label, chances[:, label])
        for line, wanted in ((roc, rates[:2]), (pr, (recall, precision))):
            own, theirs = np.transpose([line["x"], line["y"]]), np.transpose(wanted)
            assert np.abs(own[:, None] - theirs).max(2).min(1).max() < 1e-4, line["name"]
    is_right, confidence = chances.argmax(1) == labels, chances.max(1)
    accuracy, claimed = calibration.calibration_curve(is_right, confidence, n_bins=15)
    line = found["calibration"][0]
    np.testing.assert_allclose([line["x"], line["y"]], [claimed, accuracy], atol=1e-4)
    counts = np.histogram(confidence, 15, (0, 1))[0]
    gap = np.average(np.abs(accuracy - claimed), weights=counts[counts > 0])
    np.testing.assert_allclose(found["gap"], gap, rtol=1e-4)


def check_coverage() -> None:
    """About 95 of 100 intervals must hold the figure of the population that the samples are of."""
    for task, share in map(str.split, dnnlua("-e", COVERAGE).splitlines()):
        print(f"{task}: {share} of the intervals hold the true figure")
        assert 0.9 <= float(share) <= 0.995


check_curves(scores, labels)
check_coverage()

lines = ["image,a,b,price"]
for i in range(16):
    Image.fromarray(random.integers(0, 255, (32, 32, 3), np.uint8)).save(folder / f"{i}.png")
    lines.append(f"{i}.png,{i % 2},{i // 8},{900 + 30 * i}")
(folder / "list.csv").write_text("\n".join(lines))


def by_name(prediction: dict) -> list[float]:
    return [each["probability"] for each in sorted(prediction["labels"], key=lambda x: x["class"])]


check_onnx("multilabel", "a,b", by_name)
check_onnx("regress", "price,a", lambda found: [each["value"] for each in found["values"]])
print("scores agree with scikit-learn, and exports with predict")
