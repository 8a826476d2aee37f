"""Caffe's layers must train as Caffe trains them, and the forks' as their formulas do in PyTorch.

Each case is a small net on HDF5 data. Both sides make three steps from the same weights, and must
log the same losses and end at the same weights. Caffe is run by the Python that CAFFE_PYTHON names,
or else by python3 if that can import it; without it, only the forks' layers are checked.
"""

import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import h5py
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

CAFFE_PYTHON = os.environ.get("CAFFE_PYTHON", "python3")
CAFFE_SCRIPT = """
import caffe, sys
solver = caffe.get_solver("solver.prototxt")
(solver.restore if "solverstate" in sys.argv[1] else solver.net.copy_from)(sys.argv[1])
solver.solve()
"""
STEPS, BATCH, RATE = 3, 4, 0.05
ROWS = STEPS * BATCH

Blobs = dict[str, Tensor]
Formula = Callable[[Blobs, Blobs], Tensor]
rng = np.random.default_rng(0)

DATA = {
    "x": rng.normal(size=(ROWS, 2, 7, 9)),
    "line": rng.normal(size=(ROWS, 2, 9)),
    "volume": rng.normal(size=(ROWS, 2, 5, 4, 6)),
    "label": rng.integers(0, 3, ROWS) + 0.4,
    "map": rng.integers(0, 4, (ROWS, 1, 7, 9)).astype("u1"),
    "index": rng.integers(0, BATCH, ROWS),
    "keep": np.array([1, 0, 1, 1, 0, 0, 1, 0, 0, 1, 0, 1.0]),
    "goes_on": (rng.random((ROWS, 2)) < 0.7).astype("i2"),
    "weight": rng.random((ROWS, 3)),
    "regions": np.column_stack(
        [
            rng.integers(0, BATCH, ROWS),
            rng.integers(-5, 9, (ROWS, 2)),
            rng.integers(4, 24, (ROWS, 2)),
        ]
    ),
    "photo": rng.normal(size=(ROWS, 3, 7, 9)),
    "signs": rng.integers(-1, 2, (ROWS, 3)),
    "flags": np.array([0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 1]),
}
RANDOM = "{ type: 'gaussian' std: 0.3 }"
FILLERS = f"weight_filler {RANDOM} bias_filler {RANDOM}"


def layer(kind: str, bottoms: str, tops: str, fields: str = "") -> str:
    ends = [f"bottom: '{name}'" for name in bottoms.split()]
    ends += [f"top: '{name}'" for name in tops.split()]
    name = tops.split()[0] if tops else "silence"
    return f"layer {{ name: '{name}' type: '{kind}' {' '.join(ends)} {fields} }}\n"


def conv(bottom: str, top: str, fields: str, kind: str = "Convolution") -> str:
    return layer(kind, bottom, top, f"convolution_param {{ {fields} {FILLERS} }}")


def product(bottom: str, top: str) -> str:
    return layer("InnerProduct", bottom, top, f"inner_product_param {{ num_output: 3 {FILLERS} }}")


def ending(bottom: str) -> str:
    """A loss that tells all of a blob's elements apart."""
    return (
        layer("Scale", bottom, "end", f"scale_param {{ axis: 0 num_axes: -1 filler {RANDOM} }}")
        + layer("TanH", "end", "bent")
        + layer("Reduction", "bent", "loss", "loss_weight: 1")
    )


FEATURES = conv("x", "c", "num_output: 3 kernel_size: 3 pad: 1")
SCORES = product("x", "s")
ODD = "num_output: 4 group: 2 kernel_size: [2, 3, 2] stride: [2, 1, 2] pad: [1, 1, 0]"


def recurrent(kind: str, bottoms: str, tops: str = "y", fields: str = "") -> str:
    block = f"recurrent_param {{ num_output: 3 {fields} {FILLERS} }}"
    return layer(kind, "line goes_on " + bottoms, tops, block) + ending("y")


def dummy(top: str, shape: str) -> str:
    block = f"dummy_data_param {{ shape {{ dim: [{shape}] }} data_filler {{ value: 0.5 }} }}"
    return layer("DummyData", "", top, block)


def mask(window: str) -> str:
    pooling = layer("Pooling", "r", "y m", f"pooling_param {{ {window} engine: CAFFE }}")
    product_of = layer("Eltwise", "y small", "z", "eltwise_param { operation: PROD }")
    small = layer("Power", "m", "small", "power_param { scale: 0.02 shift: 0.1 }")
    small = small.replace("top:", "propagate_down: false top:")
    return FEATURES + layer("ReLU", "c", "r") + pooling + small + product_of + ending("z")


STOCK = {
    "InfogainLoss": FEATURES
    + layer("Parameter", "", "p", "param { lr_mult: 0 } parameter_param { shape { dim: [3, 3] } }")
    + layer(
        "Bias",
        "p",
        "h",
        f"param {{ lr_mult: 0 }} bias_param {{ axis: 0 num_axes: 2 filler {RANDOM} }}",
    )
    + layer("InfogainLoss", "c map h", "loss", "loss_param { ignore_label: 3 }"),
    "cut labels": SCORES
    + layer("SoftmaxWithLoss", "s label", "loss")
    + layer("HingeLoss", "s label", "hinge"),
    "SPP": FEATURES + layer("SPP", "c", "y", "spp_param { pyramid_height: 2 }") + ending("y"),
    "SPP's mean": FEATURES
    + layer("SPP", "c", "y", "spp_param { pyramid_height: 3 pool: AVE }")
    + ending("y"),
    "Parameter": layer("Parameter", "", "p", "parameter_param { shape { dim: [2, 7, 9] } }")
    + layer("Bias", "x p", "y")
    + ending("y"),
    "Filter": SCORES
    + layer("Filter", "s label keep", "kept labels")
    + layer("HingeLoss", "s label", "hinge", "loss_weight: 0.1")
    + layer("Reduction", "kept", "loss", "loss_weight: 1 reduction_param { operation: SUMSQ }")
    + layer("Silence", "labels", ""),
    "BatchReindex": FEATURES + layer("BatchReindex", "c index", "y") + ending("y"),
    "Im2col": FEATURES
    + layer(
        "Im2col", "c", "y", "convolution_param { kernel_size: [2, 3] stride: 2 pad: 1 dilation: 2 }"
    )
    + ending("y"),
    "mask": mask("kernel_size: 2 stride: 2"),
    "mask of overlaps": mask("kernel_size: 3 stride: 2 pad: 1"),
    "global mask": mask("global_pooling: true"),
    "kernels that overhang": conv("x", "c", "num_output: 3 kernel_size: [9, 4] stride: [3, 2]")
    + layer("Pooling", "c", "p", "pooling_param { kernel_size: 2 stride: 2 }")
    + layer("Pooling", "p", "y", "pooling_param { pool: AVE kernel_size: 3 stride: 3 }")
    + ending("y"),
    "1-D convolution": conv("line", "y", "num_output: 3 kernel_size: 3 stride: 2") + ending("y"),
    "convolution on axis 2": conv("x", "y", "num_output: 3 kernel_size: 3 axis: 2") + ending("y"),
    "3-D convolution": conv("volume", "y", ODD + " dilation: [2, 1, 1]") + ending("y"),
    "3-D deconvolution": conv("volume", "y", ODD + " dilation: [2, 1, 1]", "Deconvolution")
    + ending("y"),
    "LSTM": recurrent("LSTM", ""),
    "RNN": recurrent("RNN", ""),
    "LSTM with a static input": dummy("static", "2, 5") + recurrent("LSTM", "static"),
    "LSTM with its state": dummy("h", "1, 2, 3")
    + recurrent("LSTM", "h h", "y last cell", "expose_hidden: true")
    + layer("Silence", "last cell", ""),
}


def features(data: Blobs, blobs: Blobs) -> Tensor:
    return functional.conv2d(data["x"], blobs["c/0"], blobs["c/1"], padding=1)


def scores(data: Blobs, blobs: Blobs, name: str = "s") -> Tensor:
    return functional.linear(data["x"].flatten(1), blobs[name + "/0"], blobs[name + "/1"])


def after_features(text: str, formula: Callable[[Tensor, Blobs], Tensor]) -> tuple[str, Formula]:
    def loss(data: Blobs, blobs: Blobs) -> Tensor:
        return (formula(features(data, blobs), blobs) * blobs["end/0"]).tanh().sum()

    return FEATURES + text + ending("y"), loss


def unpooled(size: int, pad: int) -> tuple[str, Formula]:
    def formula(x: Tensor, _: Blobs) -> Tensor:
        y, places = functional.max_pool2d(x, size, 2, pad, ceil_mode=True, return_indices=True)
        return torch.zeros_like(x).flatten(2).scatter(2, places.flatten(2), y.flatten(2)).view_as(x)

    window = f"pooling_param {{ kernel_size: {size} stride: 2 pad: {pad} }}"
    text = layer("Pooling", "c", "p m", window)
    text += layer("Upsample", "p m", "y", "upsample_param { pad_out_h: true pad_out_w: true }")
    return after_features(text, formula)


def interpolated(fields: str, size: tuple[int, int], crop: int = 0) -> tuple[str, Formula]:
    def formula(x: Tensor, _: Blobs) -> Tensor:
        return functional.interpolate(
            x[..., crop:, crop:], size, mode="bilinear", align_corners=True
        )

    return after_features(layer("Interp", "c", "y", f"interp_param {{ {fields} }}"), formula)


def normalized(fields: str, eps: float) -> tuple[str, Formula]:
    def formula(x: Tensor, blobs: Blobs) -> Tensor:
        mean, variance = x.mean((0, 2, 3), True), x.var((0, 2, 3), correction=0, keepdim=True)
        for name, statistic in ("y/2", mean), ("y/3", variance):
            if name in blobs:
                blobs[name].data.lerp_(statistic.detach(), 0.2)
        return (x - mean) / (variance + eps).sqrt() * blobs["y/0"] + blobs["y/1"]

    return after_features(layer("BN", "c", "y", f"bn_param {{ {fields} }}"), formula)


def smooth_l1(data: Blobs, blobs: Blobs) -> Tensor:
    gap = gaps(data, blobs) * data["weight"]
    losses = functional.smooth_l1_loss(gap, 0 * gap, beta=1 / 0.8**2, reduction="none")
    return (losses * data["weight"]).sum() / BATCH


def focal(data: Blobs, blobs: Blobs) -> Tensor:
    labels = data["map"][:, 0].long()
    losses = functional.cross_entropy(
        features(data, blobs), labels, ignore_index=3, reduction="none"
    )
    losses = losses[labels != 3]
    return (0.5 * (1 - (-losses).exp()) ** 1.5 * losses).mean()


def weighted(data: Blobs, blobs: Blobs) -> Tensor:
    labels, weights = data["map"][:, 0].long(), torch.tensor([0.5, 1, 3])
    total = functional.cross_entropy(
        features(data, blobs), labels, weights, ignore_index=3, reduction="sum"
    )
    return total / (labels != 3).sum()


def centre(data: Blobs, blobs: Blobs) -> Tensor:
    x, labels, centres = scores(data, blobs), data["label"].long(), blobs["loss/0"]
    gap = x - centres.detach()[labels]
    pull = torch.zeros_like(centres).index_add(0, labels, -gap.detach())
    centres.grad = pull / (labels.bincount(minlength=3) + 1)[:, None]
    return 0.3 * gap.square().sum() / (2 * BATCH)


def triplet(data: Blobs, blobs: Blobs) -> Tensor:
    def distance(a: Tensor, b: Tensor) -> Tensor:
        return (a - b).square().sum(1)

    three = [scores(data, blobs, name) for name in "stu"]
    return (
        functional.triplet_margin_with_distance_loss(*three, distance_function=distance, margin=5)
        / 2
    )


def pooled_volume(method: str, pool: Callable[..., Tensor]) -> tuple[str, Formula]:
    def loss(data: Blobs, blobs: Blobs) -> Tensor:
        x = functional.conv3d(data["volume"], blobs["c/0"], blobs["c/1"])
        return (pool(x, (3, 2, 3), 2, (1, 0, 1), ceil_mode=True) * blobs["end/0"]).tanh().sum()

    window = f"pool: {method} kernel_size: [3, 2, 3] stride: 2 pad: [1, 0, 1]"
    text = conv("volume", "c", "num_output: 2 kernel_size: 1")
    return text + layer("PoolingND", "c", "y", f"pooling_nd_param {{ {window} }}") + ending(
        "y"
    ), loss


def half_away(x: Tensor) -> Tensor:
    return x.sign() * (x.abs() + 0.5).floor()


def largest_in_bins(image: Tensor, box: Tensor) -> Tensor:
    left, top, right, bottom = half_away(box * 0.5)

    def bins(start: Tensor, last: Tensor, count: int) -> list[slice]:
        size = (last - start + 1).clamp(min=1) / count
        ends = [((i * size).floor(), ((i + 1) * size).ceil()) for i in range(count)]
        return [slice(max(int(a + start), 0), max(int(b + start), 0)) for a, b in ends]

    cells = [image[:, y, x] for y in bins(top, bottom, 2) for x in bins(left, right, 7)]
    pooled = [cell.amax((1, 2)) if cell.numel() else torch.zeros(8) for cell in cells]
    return torch.stack(pooled, 1).view(8, 2, 7)


def mean_in_bins(image: Tensor, box: Tensor) -> Tensor:
    left, top, right, bottom = (half_away(box) + torch.tensor([0, 0, 1, 1])) * 0.5

    def bin_of(start: Tensor, end: Tensor, i: int) -> slice:
        size = (end - start).clamp(min=0.1) / 2
        first, after = (i * size + start).floor(), ((i + 1) * size + start).ceil()
        return slice(max(int(first), 0), max(int(after), 0))

    cells = [
        image[c, bin_of(top, bottom, c // 2 % 2), bin_of(left, right, c % 2)] for c in range(8)
    ]
    return torch.stack([cell.sum() / max(cell.numel(), 1) for cell in cells]).view(2, 2, 2)


def by_region(kind: str, fields: str, pool: Callable[..., Tensor]) -> tuple[str, Formula]:
    def loss(data: Blobs, blobs: Blobs) -> Tensor:
        x = features(data, blobs)
        y = torch.stack([pool(x[int(region[0])], region[1:]) for region in data["regions"]])
        return (y * blobs["end/0"]).tanh().sum()

    text = conv("x", "c", "num_output: 8 kernel_size: 3 pad: 1")
    return text + layer(kind, "c regions", "y", fields) + ending("y"), loss


def sphere(name: str, margin: int) -> tuple[str, Formula]:
    """The value is the paper's, and the gradients are put together as the fork does it."""
    passes = itertools.count(3)

    def loss(data: Blobs, blobs: Blobs) -> Tensor:
        x, labels, weight = scores(data, blobs), data["label"].long(), blobs["y/0"]
        weight.data = functional.normalize(weight.data)
        blend, own = max(4 / (1 + 0.5 * next(passes)) ** 2, 0.4), weight.detach()[labels]
        dot = (x * own).sum(1).detach().double().requires_grad_()
        length = x.norm(dim=1).detach().double().requires_grad_()
        angle = (dot / length).acos()
        k = (margin * angle.detach() / torch.pi).floor()
        value = length * ((-1) ** k * (margin * angle).cos() - 2 * k)
        by_dot, by_length = torch.autograd.grad(value.sum(), (dot, length))
        pair = functional.normalize(torch.stack([by_dot, by_length / length.detach()], 1)).float()
        slope = (x * (pair[:, :1] * own + pair[:, 1:] * x.detach() + blend * own)).sum(1)
        slope = slope / (1 + blend) + (x.detach() * weight[labels]).sum(1)
        value = ((value + blend * dot) / (1 + blend)).detach().float() + slope - slope.detach()
        y = functional.linear(x, weight).scatter(1, labels[:, None], value[:, None])
        return functional.cross_entropy(y, labels)

    fields = f"num_output: 3 type: {name} weight_filler {RANDOM}"
    fields += " base: 4 gamma: 0.5 power: 2 iteration: 2 lambda_min: 0.4"
    block = f"margin_inner_product_param {{ {fields} }}"
    text = SCORES + layer("MarginInnerProduct", "s label", "y lambda", block)
    return text + layer("SoftmaxWithLoss", "y label", "loss"), loss


def additive_margin(data: Blobs, blobs: Blobs) -> Tensor:
    blobs["s/0"].data = functional.normalize(blobs["s/0"].data)
    y, labels = scores(data, blobs), data["label"].long()
    return functional.cross_entropy(y - 0.35 * functional.one_hot(labels, 3) * (y > 0.35), labels)


def reorganized(data: Blobs, blobs: Blobs) -> Tensor:
    x = functional.conv2d(data["x"], blobs["c/0"], blobs["c/1"])
    c, y, z = np.indices((8, 6, 8))
    places = (c % 2 * 12 + 2 * y + c // 4) * 16 + 2 * z + c // 2 % 2
    return (x.flatten(1)[:, places.ravel()].view(-1, 32, 3, 4) * blobs["end/0"]).tanh().sum()


def reversed_gradient() -> tuple[str, Formula]:
    iterations = itertools.count()

    def formula(x: Tensor, _: Blobs) -> Tensor:
        factor = 2 * 1.3 / (1 + np.exp(-3 * min(next(iterations) / 1.5, 1))) - 1.3 + 0.2
        x.register_hook(lambda gradient: -factor * gradient)
        return x

    fields = "gradient_scaler_param { lower_bound: 0.2 upper_bound: 1.5 alpha: 3 max_iter: 1.5 }"
    return after_features(layer("GradientScaler", "c", "y", fields), formula)


def lattice_blur(positions: np.ndarray) -> Tensor:
    """The permutohedral filter as a matrix, built point by point as in Adams, Baek and Davis."""
    n = positions.shape[1] + 1
    basis = np.triu(np.ones((n, n - 1))) - np.diag(np.arange(1, n), -1)[:, :-1]
    basis *= n * np.sqrt(2 / 3) / np.linalg.norm(basis, axis=0)
    corners: dict[tuple[int, ...], int] = {}
    splat = np.zeros((n * len(positions), len(positions)))
    for i, point in enumerate(positions @ basis.T):
        corner = np.round(point / n).astype(int) * n
        while excess := np.sign(corner.sum()):
            order = np.argsort(corner - point, kind="stable")
            corner[order[-1 if excess > 0 else 0]] -= excess * n
        order = np.argsort(corner - point, kind="stable")[::-1]
        rising = (point - corner)[order] / n
        for axis, weight in zip(order, np.diff(rising, prepend=rising[-1] - 1), strict=True):
            splat[corners.setdefault(tuple(corner), len(corners)), i] += weight
            corner += 1
            corner[axis] -= n
    held = splat
    for step in n * np.eye(n, dtype=int) - 1:
        blurred = held.copy()
        for (key, place), sign in itertools.product(corners.items(), (1, -1)):
            if (other := corners.get(tuple(key + sign * step))) is not None:
                blurred[place] += held[other] / 2
        held = blurred
    return functional.normalize(torch.tensor(splat.T @ held).float(), p=1)


def mean_field(data: Blobs, blobs: Blobs) -> Tensor:
    places, results = np.indices((7, 9)).reshape(2, -1)[::-1].T, []
    spatial, bilateral, compatibility = (blobs[f"y/{i}"][0, 0] for i in range(3))
    for unary, image in zip(features(data, blobs).flatten(2), data["photo"], strict=True):
        near = lattice_blur(places / 1.5)
        alike = lattice_blur(np.hstack([places / 4.3, image.flatten(1).T.numpy() / 0.7]))
        result = unary
        for _ in range(2):
            chances = result.softmax(0)
            messages = spatial @ chances @ near.T + bilateral @ chances @ alike.T
            result = unary - compatibility @ messages
        results.append(result.view(3, 7, 9))
    return (torch.stack(results) * blobs["end/0"]).tanh().sum()


def angular_margin(data: Blobs, blobs: Blobs) -> Tensor:
    y, labels = (0.3 * scores(data, blobs)).tanh(), data["label"].long()[:, None]
    own = y.gather(1, labels)
    angle = own.acos() + 1.2
    held = torch.where(angle < torch.pi, angle.cos(), own - 1.2 * np.sin(1.2))
    return functional.cross_entropy(y.scatter(1, labels, held), labels[:, 0])


def signed_targets(data: Blobs, blobs: Blobs) -> Tensor:
    """The value has the loss_weight of 0.3, and the gradient does not."""
    signs = data["signs"]
    loss = functional.soft_margin_loss(
        scores(data, blobs)[signs != 0], signs[signs != 0], reduction="sum"
    )
    return (loss - 0.7 * loss.detach()) / BATCH


def tiled() -> tuple[str, Formula]:
    def formula(x: Tensor, _: Blobs) -> Tensor:
        y = torch.zeros(BATCH, 3, 6, 8)
        for (top, left), (row, column) in zip(cut, put, strict=True):
            y[..., row : row + 3, column : column + 4] = x[..., top : top + 3, left : left + 4]
        return y

    def corners(places: list[tuple[int, int]]) -> str:
        return " ".join(f"ycoord: {top} xcoord: {left}" for top, left in places)

    cut, put = [(0, 0), (1, 2), (4, 5), (3, 0)], [(3, 0), (0, 4), (0, 0), (3, 4)]
    text = layer("Box", "c", "t u v w", f"box_param {{ height: 3 width: 4 {corners(cut)} }}")
    text += layer("Splice", "t u v w", "y", f"splice_param {{ {corners(put)} }}")
    return after_features(text, formula)


def flat_lstm(has_flags: bool, limit: float) -> tuple[str, Formula]:
    """PyTorch's cell has its third and fourth gates the other way round."""
    state = torch.zeros(2, 2, 3)

    def loss(data: Blobs, blobs: Blobs) -> Tensor:
        outputs, order = [], [0, 1, 2, 3, 4, 5, 9, 10, 11, 6, 7, 8]
        hidden, cell = state.clone() * has_flags
        for x, flag in zip(
            scores(data, blobs).view(2, 2, 3), data["flags"].view(2, 2, 1), strict=True
        ):
            if has_flags:
                hidden, cell = hidden * flag, cell * flag
            gates = x @ blobs["y/0"].T + hidden @ blobs["y/1"].T + blobs["y/2"]
            if limit:
                gates.register_hook(lambda gradient: gradient.clamp(-limit, limit))
            hidden, cell = torch.lstm_cell(
                gates[:, order], (hidden, cell), torch.eye(12), torch.zeros(12, 3)
            )
            outputs.append(hidden)
        state.copy_(torch.stack([hidden, cell]).detach())
        return (torch.cat(outputs) * blobs["end/0"]).tanh().sum()

    block = f"lstm_param {{ num_output: 3 batch_size: 2 clipping_threshold: {limit} {FILLERS} }}"
    return SCORES + layer("Lstm", "s flags" if has_flags else "s", "y", block) + ending("y"), loss


def gaps(data: Blobs, blobs: Blobs) -> Tensor:
    return scores(data, blobs) - scores(data, blobs, "t")


FORKS: dict[str, tuple[str, Formula]] = {
    "ROIPooling": by_region(
        "ROIPooling",
        "roi_pooling_param { pooled_h: 2 pooled_w: 7 spatial_scale: 0.5 }",
        largest_in_bins,
    ),
    "PSROIPooling": by_region(
        "PSROIPooling",
        "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.5 }",
        mean_in_bins,
    ),
    **{
        f"MarginInnerProduct, {name}": sphere(name, margin)
        for margin, name in enumerate(["SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"], 1)
    },
    "LabelSpecificAdd": (
        SCORES.replace("num_output", "normalize: true num_output")
        + layer("LabelSpecificAdd", "s label", "y", "label_specific_add_param { bias: -0.35 }")
        + layer("SoftmaxWithLoss", "y label", "loss"),
        additive_margin,
    ),
    "CosinAddm": (
        SCORES
        + layer("Power", "s", "p", "power_param { scale: 0.3 }")
        + layer("TanH", "p", "t")
        + layer("CosinAddm", "t label", "y", "cosin_add_m_param { m: 1.2 }")
        + layer("SoftmaxWithLoss", "y label", "loss"),
        angular_margin,
    ),
    "MultiSigmoidCrossEntropyLoss": (
        SCORES + layer("MultiSigmoidCrossEntropyLoss", "s signs", "loss", "loss_weight: 0.3"),
        signed_targets,
    ),
    "Box and Splice": tiled(),
    "Lstm": flat_lstm(False, 0),
    "Lstm that carries its state and clips": flat_lstm(True, 0.01),
    "Reorg": (
        conv("x", "c", "num_output: 8 kernel_size: 2")
        + layer("Reorg", "c", "y", "reorg_param { stride: 2 }")
        + ending("y"),
        reorganized,
    ),
    "Reverse": after_features(
        layer("Reverse", "c", "y", "reverse_param { axis: 2 }"), lambda x, _: x.flip(2)
    ),
    "GradientScaler": reversed_gradient(),
    "MultiStageMeanfield": (
        FEATURES
        + layer(
            "MultiStageMeanfield",
            "c c photo",
            "y",
            "multi_stage_meanfield_param { num_iterations: 2 theta_alpha: 4.3 theta_beta: 0.7"
            " theta_gamma: 1.5 spatial_filter_weights_str: '1 2 3' bilateral_filter_weight: 2 }",
        )
        + ending("y"),
        mean_field,
    ),
    "L1Loss": (
        SCORES + product("x", "t") + layer("L1Loss", "s t", "loss"),
        lambda data, blobs: gaps(data, blobs).abs().sum() / BATCH,
    ),
    "WeightedEuclideanLoss": (
        SCORES + product("x", "t") + layer("WeightedEuclideanLoss", "s t weight", "loss"),
        lambda data, blobs: (gaps(data, blobs).square() * data["weight"]).sum() / (2 * BATCH),
    ),
    "PoolingND": pooled_volume("MAX", functional.max_pool3d),
    "PoolingND's mean": pooled_volume("AVE", functional.avg_pool3d),
    "Transpose": after_features(
        layer("Transpose", "c", "y", "transpose_param { dim: [2, 0, 3, 1] }"),
        lambda x, _: x.permute(2, 0, 3, 1),
    ),
    "Normalize": after_features(
        layer("Normalize", "c", "y", "norm_param { across_spatial: false channel_shared: false }"),
        lambda x, blobs: functional.normalize(x) * blobs["y/0"][:, None, None],
    ),
    "Normalize with one scale": after_features(
        layer("Normalize", "c", "y", "norm_param { scale_filler { value: 5 } }"),
        lambda x, blobs: functional.normalize(x, dim=(1, 2, 3)) * blobs["y/0"],
    ),
    "Normalize without a blob": after_features(
        layer("Normalize", "c", "y"), lambda x, _: functional.normalize(x, dim=(1, 2, 3))
    ),
    "Interp": interpolated("zoom_factor: 3", (19, 25)),
    "Interp that shrinks": interpolated("shrink_factor: 2 pad_beg: -1", (3, 4), 1),
    "Interp to a size": interpolated("height: 5 width: 12", (5, 12)),
    "Upsample": after_features(
        layer("Upsample", "c", "y", "upsample_param { scale: 3 }"),
        lambda x, _: functional.interpolate(x, scale_factor=3),
    ),
    "Upsample by a mask": unpooled(2, 0),
    "Upsample by a mask of overlaps": unpooled(3, 1),
    "ReLU6": after_features(
        layer("Power", "c", "d", "power_param { scale: 5 }") + layer("ReLU6", "d", "y"),
        lambda x, _: functional.relu6(5 * x),
    ),
    "SegNet's BN": normalized(f"scale_filler {RANDOM} shift_filler {RANDOM}", 1e-9),
    "PSPNet's BN": normalized(f"slope_filler {RANDOM} momentum: 0.8 eps: 0.01", 0.01),
    "SmoothL1Loss": (
        SCORES
        + product("x", "t")
        + layer("SmoothL1Loss", "s t weight weight", "loss", "smooth_l1_loss_param { sigma: 0.8 }"),
        smooth_l1,
    ),
    "FocalLoss": (
        FEATURES
        + layer(
            "FocalLoss",
            "c map",
            "loss",
            "loss_param { ignore_label: 3 } focal_loss_param { alpha: 0.5 gamma: 1.5 }",
        ),
        focal,
    ),
    "class weights": (
        FEATURES
        + layer(
            "SoftmaxWithLoss",
            "c map",
            "loss",
            "loss_param { ignore_label: 3 weight_by_label_freqs: true"
            " class_weighting: [0.5, 1, 3] }",
        ),
        weighted,
    ),
    "CenterLoss": (
        SCORES
        + layer(
            "CenterLoss",
            "s label",
            "loss",
            f"loss_weight: 0.3 center_loss_param {{ num_output: 3 center_filler {RANDOM} }}",
        ),
        centre,
    ),
    "TripletLoss": (
        SCORES
        + product("x", "t")
        + product("x", "u")
        + layer("TripletLoss", "s t u", "loss", "triplet_loss_param { margin: 5 }"),
        triplet,
    ),
}


def write_job(text: str, steps: int = STEPS, more: str = "") -> None:
    tops = " ".join(name for name in DATA if f"'{name}'" in text)
    data = layer(
        "HDF5Data", "", tops, f"hdf5_data_param {{ source: 'list.txt' batch_size: {BATCH} }}"
    )
    Path("net.prototxt").write_text(data + text)
    Path("solver.prototxt").write_text(
        f"net: 'net.prototxt' base_lr: {RATE} lr_policy: 'fixed' max_iter: {steps} display: 1 "
        f"snapshot_prefix: 'out' snapshot_format: HDF5 solver_mode: CPU {more}"
    )


def read_blobs(path: str) -> Blobs:
    with h5py.File(path) as file:
        return {
            f"{name}/{number}": torch.tensor(blob[()])
            for name, group in file["data"].items()
            for number, blob in group.items()
        }


def run(*command: str, steps: int = STEPS) -> tuple[list[float], Blobs]:
    Path(f"out_iter_{steps}.caffemodel.h5").unlink(missing_ok=True)
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    losses = re.findall(r"Iteration \d+ \(.*, loss = (\S+)", done.stderr)
    return [float(loss) for loss in losses], read_blobs(f"out_iter_{steps}.caffemodel.h5")


def dnnlua(*flags: str, steps: int = STEPS) -> tuple[list[float], Blobs]:
    return run(os.environ["DNNLUA"], "train", "--solver=solver.prototxt", *flags, steps=steps)


def caffe(start: str) -> tuple[list[float], Blobs]:
    return run(CAFFE_PYTHON, "-c", CAFFE_SCRIPT, start)


def by_formula(formula: Formula) -> tuple[list[float], Blobs]:
    blobs, losses = read_blobs("start.h5"), []
    for blob in blobs.values():
        blob.requires_grad_()
    for step in range(STEPS):
        rows = slice(step * BATCH, (step + 1) * BATCH)
        loss = formula(
            {name: torch.tensor(array[rows]).float() for name, array in DATA.items()}, blobs
        )
        loss.backward()
        losses.append(loss.item())
        for blob in blobs.values():
            if blob.grad is not None:
                blob.data -= RATE * blob.grad
            blob.grad = None
    return losses, blobs


def compare(name: str, ours: tuple[list[float], Blobs], theirs: tuple[list[float], Blobs]) -> None:
    assert ours[0], name
    np.testing.assert_allclose(ours[0], theirs[0], rtol=2e-4, atol=2e-4, err_msg=name)
    torch.testing.assert_close(
        ours[1], theirs[1], rtol=2e-4, atol=2e-4, msg=lambda text: f"{name}: {text}"
    )
    print(f"ok {name}")


def check(name: str, text: str, formula: Formula | None = None) -> None:
    write_job(text, 0)
    dnnlua(steps=0)
    Path("out_iter_0.caffemodel.h5").rename("start.h5")
    write_job(text)
    theirs = by_formula(formula) if formula else caffe("start.h5")
    compare(name, dnnlua("--weights=start.h5"), theirs)


def check_snapshots() -> None:
    """Each resumes from the other's snapshot, of a net that shares a blob and has a batch norm."""
    shared = FEATURES.replace("top: 'c'", "top: 'c' param { name: 'w' }")
    text = shared + shared.replace("'c'", "'d'") + layer("BatchNorm", "c", "e")
    write_job(
        text + layer("Eltwise", "d e", "y") + ending("y"),
        2 * STEPS,
        f"momentum: 0.9 snapshot: {STEPS}",
    )
    ours = (os.environ["DNNLUA"], "train", "--solver=solver.prototxt")
    theirs, state = (CAFFE_PYTHON, "-c", CAFFE_SCRIPT), f"out_iter_{STEPS}.solverstate.h5"
    run(*ours)
    Path(f"out_iter_{STEPS}.caffemodel.h5").replace("start.h5")
    whole = run(*ours, "--weights=start.h5")[0]
    np.testing.assert_allclose(run(*theirs, state, steps=2 * STEPS)[0], whole[STEPS:], rtol=2e-3)
    run(*theirs, "start.h5")
    resumed = run(*ours, "--snapshot=" + state, steps=2 * STEPS)[0]
    np.testing.assert_allclose(resumed, whole[STEPS:], rtol=2e-3)
    print("ok HDF5 snapshots")


FIRST_BATCH = """
local Phase = require "dnnlua.interop.caffe.job.phase"
local definition = require "dnnlua.interop.caffe.read.definition"
local net = definition.select(definition.read "net.prototxt", { { phase = "TRAIN" } })
local phase = Phase.new(net, { dialect = "bvlc" })
io.write(phase:prepare(phase:next_batch())[1]:tobytes())
"""


def check_blurs() -> None:
    """Each of caffe-augmentation's blurs comes up, and is within a level of OpenCV's."""
    image = rng.integers(0, 256, (12, 15, 3), dtype=np.uint8)
    cv2.imwrite("a.png", image)
    Path("images.txt").write_text("a.png 0\n")
    Path("batch.lua").write_text(FIRST_BATCH)
    fields = "transform_param { smooth_filtering: true max_smooth: 8 apply_probability: 1 }"
    fields += " image_data_param { source: 'images.txt' batch_size: 200 }"
    Path("net.prototxt").write_text(layer("ImageData", "", "x y", fields))
    command = [os.environ["DNNLUA"], "--cpu", "batch.lua"]
    batch = np.frombuffer(subprocess.check_output(command), "f4").reshape(-1, 1, 3, 12, 15)
    blurs = [
        blurred.transpose(2, 0, 1)
        for width in (1, 3, 5, 7)
        for blurred in (
            cv2.GaussianBlur(image, (width, width), 0),
            cv2.blur(image, (width, width)),
            cv2.medianBlur(image, width),
            cv2.boxFilter(image, -1, (2 * width, 2 * width)),
        )
    ]
    matches = np.abs(batch - np.stack(blurs)).max((2, 3, 4)) <= 1
    assert matches.any(0).all() and matches.any(1).all()
    print("ok blurs")


def main() -> None:
    for part, rows in ("a", slice(0, 5)), ("b", slice(5, None)):
        with h5py.File(part + ".h5", "w") as file:
            for name, array in DATA.items():
                file.create_dataset(name, data=array[rows], compression="gzip")
    Path("list.txt").write_text("a.h5\nb.h5\n")
    wanted = re.compile(sys.argv[1] if sys.argv[1:] else "")
    for name in filter(wanted.search, FORKS):
        check(name, *FORKS[name])
    if wanted.search("blurs"):
        check_blurs()
    if subprocess.run(
        [CAFFE_PYTHON, "-c", "import caffe"], capture_output=True, check=False
    ).returncode:
        print("Caffe is not installed, so its own layers were not checked")
        return
    for name in filter(wanted.search, STOCK):
        check(name, STOCK[name])
    if wanted.search("snapshots"):
        check_snapshots()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
