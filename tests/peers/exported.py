"""ONNX Runtime and OpenCV must give dnnlua's outputs from the files that it exports."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import onnxruntime

# Relative to the largest output.
TOLERANCE = 1e-4

# What the export may use. TensorRT 7.1's parser lists each as supported.
TENSORRT = """
Abs Add ArgMax ArgMin AveragePool Cast Ceil Clip Concat Conv ConvTranspose Cos Div Elu Equal Erf Exp
Expand Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool Greater HardSigmoid Identity
LeakyRelu Less Log LogSoftmax LRN MatMul Max MaxPool Min Mul Not Pad Pow PRelu ReduceMax ReduceMean
ReduceMin ReduceSum Relu Reshape Resize Sigmoid Sin Slice Softmax Softplus Sqrt Sub Tanh TopK
Transpose Where
"""


def run_onnx(path: Path, x: Any) -> list[Any]:
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    for node in model.graph.node:
        assert node.op_type in TENSORRT.split(), node.op_type
        assert all(attribute.name != "ceil_mode" for attribute in node.attribute)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return list(session.run(None, {model.graph.input[0].name: x}))


def run_caffe(path: Path, x: Any) -> list[Any]:
    net = cv2.dnn.readNetFromCaffe(str(path.with_suffix(".deploy.prototxt")), str(path))
    net.enableWinograd(False)
    net.setInput(x)
    outputs = json.loads(path.with_suffix(".info.json").read_text())["outputs"]
    return list(net.forward([output["name"] for output in outputs]))


def error_of(path: Path) -> float:
    run = run_onnx if path.suffix == ".onnx" else run_caffe
    results = run(path, np.load(path.parent / "input.npy"))
    worst = 0.0
    for got, file in zip(results, sorted(path.parent.glob("output*.npy")), strict=True):
        wanted = np.load(file).astype(np.float64)
        assert got.shape == wanted.shape, (got.shape, wanted.shape)
        worst = np.maximum(worst, np.abs(got - wanted).max() / np.abs(wanted).max())
    return worst


def check(folder: Path) -> int:
    failures = 0
    for path in sorted([*folder.glob("*/*.onnx"), *folder.glob("*/*.caffemodel")]):
        print(f"{path.relative_to(folder)}: ", end="", flush=True)
        error = error_of(path)
        print(f"{error:.1e}" + ("" if error <= TOLERANCE else " FAILED"))
        failures += not error <= TOLERANCE
    return failures


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(__file__).with_suffix(".lua")
        subprocess.run([os.environ["DNNLUA"], "--cpu", script, folder], check=True)
        sys.exit(1 if check(Path(folder)) else 0)


if __name__ == "__main__":
    main()
