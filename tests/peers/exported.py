"""ONNX Runtime, OpenCV and Caffe must give dnnlua's outputs from the files that it exports.

Caffe is run by the Python that CAFFE_PYTHON names, or else by python3 if that can import it.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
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

CAFFE_PYTHON = os.environ.get("CAFFE_PYTHON", "python3")

# Its arguments are the prototxt, the weights, the input, a file for the results, and their names.
CAFFE_SCRIPT = """
import sys, caffe, numpy
net = caffe.Net(sys.argv[1], caffe.TEST, weights=sys.argv[2])
net.forward(**{net.inputs[0]: numpy.load(sys.argv[3])})
numpy.savez(sys.argv[4], *[net.blobs[name].data for name in sys.argv[5:]])
"""

Runner = Callable[[Path, Any], list[Any]]


def run_onnx(path: Path, x: Any) -> list[Any]:
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    for node in model.graph.node:
        assert node.op_type in TENSORRT.split(), node.op_type
        assert all(attribute.name != "ceil_mode" for attribute in node.attribute)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return list(session.run(None, {model.graph.input[0].name: x}))


def output_names(path: Path) -> list[str]:
    outputs = json.loads(path.with_suffix(".info.json").read_text())["outputs"]
    return [output["name"] for output in outputs]


def run_opencv(path: Path, x: Any) -> list[Any]:
    net = cv2.dnn.readNetFromCaffe(str(path.with_suffix(".deploy.prototxt")), str(path))
    net.enableWinograd(False)
    net.setInput(x)
    return list(net.forward(output_names(path)))


def run_caffe(path: Path, x: Any) -> list[Any]:
    given, results = path.with_name("to_caffe.npy"), path.with_name("from_caffe.npz")
    np.save(given, x)
    files = [path.with_suffix(".deploy.prototxt"), path, given, results]
    command = [CAFFE_PYTHON, "-c", CAFFE_SCRIPT, *map(str, files), *output_names(path)]
    subprocess.run(command, check=True, env={**os.environ, "GLOG_minloglevel": "2"})
    return list(np.load(results).values())


def has_caffe() -> bool:
    if "CAFFE_PYTHON" in os.environ:
        return True
    probe = subprocess.run(
        [CAFFE_PYTHON, "-c", "from caffe import Net"], capture_output=True, check=False
    )
    return probe.returncode == 0


def error_of(path: Path, run: Runner) -> float:
    results = run(path, np.load(path.parent / "input.npy"))
    worst = 0.0
    for got, file in zip(results, sorted(path.parent.glob("output*.npy")), strict=True):
        wanted = np.load(file).astype(np.float64)
        assert got.shape == wanted.shape, (got.shape, wanted.shape)
        worst = np.maximum(worst, np.abs(got - wanted).max() / np.abs(wanted).max())
    return worst


def check(folder: Path) -> int:
    peers: list[tuple[str, str, Runner]] = [
        ("ONNX Runtime", "onnx", run_onnx),
        ("OpenCV", "caffemodel", run_opencv),
    ]
    if has_caffe():
        peers.append(("Caffe", "caffemodel", run_caffe))
    else:
        print(
            "skipped Caffe itself, which is not installed; CAFFE_PYTHON names a Python that has it"
        )
    failures = 0
    for peer, extension, run in peers:
        for path in sorted(folder.glob(f"*/*.{extension}")):
            print(f"{peer}, {path.relative_to(folder)}: ", end="", flush=True)
            error = error_of(path, run)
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
