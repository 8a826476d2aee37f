"""OpenCV must run the .weights that dnnlua writes, and ONNX Runtime its detector, as it does."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

CFG = """
[net] width=32 height=32 channels=3
[convolutional] batch_normalize=1 filters=8 size=3 stride=2 pad=1 activation=mish
[maxpool] size=2 stride=2
[convolutional] batch_normalize=1 filters=8 size=3 stride=1 pad=1 activation=leaky
[maxpool] size=2 stride=1
[shortcut] from=-3 activation=linear
[convolutional] filters=16 size=1 stride=1 activation=linear
[yolo] classes=3 num=3 mask=1,2 anchors=4,6,9,8,20,14 scale_x_y=1.1
[route] layers=-3 groups=2 group_id=1
[upsample] stride=2
[route] layers=-1,0
[convolutional] filters=8 size=1 stride=1 activation=linear
[yolo] classes=3 num=3 mask=0 anchors=4,6,9,8,20,14
"""

SCRIPT = """
local net = dnn.models.load("net.cfg"):replace_head(2)
for _, statistic in ipairs(net:tensors "*.running_*") do statistic:uniform_(1, 2) end
for _, parameter in ipairs(net:parameters()) do parameter:add_(0.3 * dnn.randn(parameter.shape)) end
dnn.models.export(net, "two.weights")
dnn.models.export(net, "two.onnx")
local x = dnn.rand(1, 3, 32, 32)
dnn.save("input.npy", x)
for i, y in ipairs { net:eval()(x) } do dnn.save(i .. ".npy", y) end
"""


def check(folder: Path) -> None:
    x = np.load(folder / "input.npy")
    wanted = [np.load(folder / f"{i}.npy") for i in (1, 2)]
    session = onnxruntime.InferenceSession(folder / "two.onnx", providers=["CPUExecutionProvider"])
    for got, own in zip(session.run(None, {"input": x}), wanted, strict=True):
        np.testing.assert_allclose(got, own, atol=1e-4)

    net = cv2.dnn.readNetFromDarknet(str(folder / "two.cfg"), str(folder / "two.weights"))
    net.enableWinograd(False)
    net.setInput(x)
    heads = json.loads((folder / "two.info.json").read_text())["heads"]
    outputs = net.forward(net.getUnconnectedOutLayersNames())
    for got, own, head in zip(outputs, wanted, heads, strict=True):
        # OpenCV gives a row for each prediction, with its box in shares of the image.
        rows = own[0].transpose(1, 2, 0).reshape(-1, len(head["mask"]), 7)
        anchors = np.array([head["anchors"][i - 1] for i in head["mask"]])
        sizes = np.exp(rows[..., 2:4]) * anchors / 32
        np.testing.assert_allclose(got[:, 2:4], sizes.reshape(-1, 2), rtol=1e-3)
        np.testing.assert_allclose(got[:, 4], rows[..., 4].ravel(), atol=1e-4)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "net.cfg").write_text("\n".join(CFG.split()))
        subprocess.run([os.environ["DNNLUA"], "--cpu", "-e", SCRIPT], cwd=folder, check=True)
        check(folder)


if __name__ == "__main__":
    main()
