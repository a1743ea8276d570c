"""Small models that are built, and compute their shapes, as published ones do.

`check` saves one with a dynamic batch, splits the batch over two ranks, and holds it to Paddle's results. The
tests take a few. For all of them, with every family of `paddle.vision.models`:

    python tests/paddle_bridge/real_models.py [NAME...]
"""

import itertools
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.vision import models

import distir
from distir.convert.from_xdsl import read
from distir.formats.paddle.pdiparams import read_parameters
from distir.runtime.program import parameter_names

WIDTH, HEADS, POINTS, QUERIES, CLASSES = 8, 2, 2, 5, 3


def stage(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2D(inputs, outputs, 3, stride, 1), nn.BatchNorm2D(outputs), nn.Hardswish())


class Backbone(nn.Layer):
    def __init__(self, levels):
        super().__init__()
        self.stages = nn.LayerList(stage(WIDTH if level else 3, WIDTH, 2) for level in range(levels))

    def forward(self, x):
        maps = []
        for each in self.stages:
            x = each(x)
            maps.append(x)
        return maps


class TextDetector(nn.Layer):
    """Differentiable binarization: a feature pyramid that upsamples by factors and to measured sizes."""

    def __init__(self):
        super().__init__()
        self.backbone, self.gate = Backbone(3), nn.Conv2D(WIDTH, WIDTH, 1)
        self.head = nn.Sequential(stage(3 * WIDTH, 4, 1), nn.Conv2DTranspose(4, 1, 2, 2), nn.Sigmoid())

    def forward(self, x):
        fine, middle, coarse = self.backbone(x)
        coarse = coarse * functional.hardsigmoid(self.gate(functional.adaptive_avg_pool2d(coarse, 1)))
        middle = middle + functional.upsample(coarse, scale_factor=2, mode="nearest", align_mode=1)
        size = paddle.shape(fine)[2:]
        fine = fine + functional.interpolate(middle, size, mode="bilinear")
        coarse = functional.interpolate(coarse, fine.shape[2:], mode="bicubic", align_corners=True)
        middle = functional.interpolate(middle, [middle.shape[2] * 2, middle.shape[3] * 2])
        return self.head(paddle.concat([coarse, middle, fine], 1))


class DeformableAttention(nn.Layer):
    def __init__(self, levels):
        super().__init__()
        self.values, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.offsets = nn.Linear(WIDTH, HEADS * levels * POINTS * 2)
        self.weights = nn.Linear(WIDTH, HEADS * levels * POINTS)

    def forward(self, query, boxes, memory, sizes):
        (batch, count), levels, depth = query.shape[:2], len(sizes), WIDTH // HEADS
        values = self.values(memory).reshape([batch, memory.shape[1], HEADS, depth])
        offsets = self.offsets(query).reshape([batch, count, HEADS, levels, POINTS, 2])
        weights = functional.softmax(self.weights(query).reshape([batch, count, HEADS, levels * POINTS]))
        boxes = boxes[:, :, None, None, None]
        grids = 2 * (boxes[..., :2] + offsets / POINTS * boxes[..., 2:] * 0.5) - 1
        parts, samples = values.split([h * w for h, w in sizes], axis=1), []
        for level, (h, w) in enumerate(sizes):
            image = parts[level].flatten(2).transpose([0, 2, 1]).reshape([batch * HEADS, depth, h, w])
            grid = grids[:, :, :, level].transpose([0, 2, 1, 3, 4]).flatten(0, 1)
            samples.append(functional.grid_sample(image, grid, align_corners=False))
        weights = weights.transpose([0, 2, 1, 3]).reshape([batch * HEADS, 1, count, levels * POINTS])
        mixed = (paddle.stack(samples, axis=-2).flatten(-2) * weights).sum(-1)
        return self.out(mixed.reshape([batch, WIDTH, count]).transpose([0, 2, 1]))


def pick(x, index):
    """`x[b, index[b, q]]`, as detectors spell it."""
    rows = paddle.arange(end=index.shape[0], dtype=index.dtype).unsqueeze(-1).tile([1, index.shape[1]])
    return paddle.gather_nd(x, paddle.stack([rows, index], axis=-1))


def anchors_of(sizes):
    anchors = []
    for h, w in sizes:
        ys, xs = paddle.meshgrid(paddle.arange(h).astype("float32"), paddle.arange(w).astype("float32"))
        centres = (paddle.stack([xs, ys], -1).unsqueeze(0) + 0.5) / paddle.to_tensor([w, h]).astype("float32")
        anchors.append(paddle.concat([centres, paddle.ones_like(centres) * 0.3], -1).reshape([-1, h * w, 4]))
    anchors = paddle.concat(anchors, 1)
    return paddle.log(anchors / (1 - anchors))


class LayoutDetector(nn.Layer):
    """A real-time detection transformer: an encoder, the choice of queries, a decoder, and the boxes."""

    def __init__(self):
        super().__init__()
        self.backbone, self.encoder = Backbone(3), nn.TransformerEncoderLayer(WIDTH, HEADS, 16)
        self.queries, self.norm = nn.Embedding(QUERIES, WIDTH), nn.LayerNorm(WIDTH)
        self.own, self.cross = nn.MultiHeadAttention(WIDTH, HEADS), DeformableAttention(2)
        self.scores, self.boxes = nn.Linear(WIDTH, CLASSES), nn.Linear(WIDTH, 4)

    def forward(self, x, scale):
        _, fine, coarse = self.backbone(x)
        h, w = paddle.shape(coarse)[2], paddle.shape(coarse)[3]
        coarse = self.encoder(coarse.flatten(2).transpose([0, 2, 1]))
        coarse = coarse.transpose([0, 2, 1]).reshape([-1, WIDTH, h, w])
        maps = [fine + functional.interpolate(coarse, scale_factor=2.0), coarse]
        sizes = [each.shape[2:] for each in maps]
        memory = self.norm(paddle.concat([each.flatten(2).transpose([0, 2, 1]) for each in maps], 1))

        _, best = paddle.topk(self.scores(memory).max(-1), QUERIES, axis=1)
        boxes = pick(self.boxes(memory) + anchors_of(sizes), best)
        query = pick(memory, best) + self.queries.weight.unsqueeze(0).tile([memory.shape[0], 1, 1])
        query = self.norm(query + self.own(query))
        query = self.norm(query + self.cross(query, functional.sigmoid(boxes), memory, sizes))

        boxes = functional.sigmoid(paddle.stack([boxes + self.boxes(query)])[-1])
        boxes = boxes * scale.flip(1).tile([1, 2]).reshape([-1, 1, 4])
        scores, best = paddle.topk(functional.sigmoid(self.scores(query)).flatten(1), 4, axis=-1)
        labels = (best % CLASSES).unsqueeze(-1).astype("float32")
        found = paddle.concat([labels, scores.unsqueeze(-1), pick(boxes, best // CLASSES)], -1)
        return found.reshape([-1, 6]), paddle.to_tensor(4, dtype="int32").tile([found.shape[0]])


class Recognizer(nn.Layer):
    """Recurrent layers over the columns of an image of any width."""

    def __init__(self):
        super().__init__()
        self.stem, self.lstm = stage(3, WIDTH, 2), nn.LSTM(WIDTH, 6, 2, direction="bidirect")
        self.gru, self.plain = nn.GRU(12, 5, time_major=True), nn.SimpleRNN(5, 4)

    def forward(self, x):
        columns, _ = self.lstm(self.stem(x).mean(2).transpose([0, 2, 1]))
        columns, _ = self.gru(columns.transpose([1, 0, 2]))
        columns, last = self.plain(columns.transpose([1, 0, 2]))
        return functional.softmax(columns), last


class Cells(nn.Layer):
    """A loop over a cell, whose outputs are gathered in a tensor array."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(nn.LSTMCell(4, 6))

    def forward(self, x):
        return self.rnn(x)[0]


class Patches(nn.Layer):
    """A vision transformer's class token, and a decoder that shuffles pixels."""

    def __init__(self):
        super().__init__()
        self.stem, self.token = nn.Conv2D(3, WIDTH, 4, 4), self.create_parameter([1, 1, WIDTH])
        self.encoder = nn.TransformerEncoderLayer(WIDTH, HEADS, 16)

    def forward(self, x):
        x = self.stem(x)
        batch, _, h, w = paddle.shape(x)
        x = paddle.concat([self.token.expand([batch, -1, -1]), x.flatten(2).transpose([0, 2, 1])], 1)
        x = self.encoder(x)
        x[:, 0] = x[:, 0] + paddle.ones([batch, WIDTH])
        image = x[:, 1:].reshape([batch, h, w, WIDTH]).transpose([0, 3, 1, 2])
        return x[:, 0], functional.pixel_shuffle(image, 2)


def family(make, side, channels=3, **options):
    return lambda: make(num_classes=4, **options), {"x": (channels, side, side)}


# Each has the sizes of its inputs after the batch. Those that are negative are saved as dynamic.
MODELS = {
    "text_detector": (TextDetector, {"x": (3, -16, -24)}),
    "layout_detector": (LayoutDetector, {"x": (3, 16, 24), "scale": (2,)}),
    "layout_detector_of_any_size": (LayoutDetector, {"x": (3, -16, -24), "scale": (2,)}),
    "recognizer": (Recognizer, {"x": (3, 4, -10)}),
    "cells": (Cells, {"x": (-5, 4)}),
    "patches": (Patches, {"x": (3, -8, -12)}),
    "lenet": family(models.LeNet, 28, channels=1),
    "alexnet": family(models.alexnet, 224),
    "densenet": family(models.densenet121, 32),
    "googlenet": family(models.googlenet, 224),
    "inception": family(models.inception_v3, 75),
    "mobilenet_v1": family(models.mobilenet_v1, 32, scale=0.25),
    "mobilenet_v2": family(models.mobilenet_v2, 32, scale=0.25),
    "mobilenet_v3": family(models.mobilenet_v3_small, 32, scale=0.5),
    "resnet": family(models.resnet18, 32),
    "resnext": family(models.resnext50_32x4d, 32),
    "wide_resnet": family(models.wide_resnet50_2, 32),
    "shufflenet": family(models.shufflenet_v2_x0_25, 32),
    "squeezenet": family(models.squeezenet1_1, 32),
    "vgg": family(models.vgg11, 32),
}


def save(name, path):
    """Save a model, and give a function from a batch size to its inputs and Paddle's outputs."""
    make, sizes = MODELS[name]
    paddle.seed(0)
    model = make()
    model.eval()
    specs = [
        paddle.static.InputSpec([None, *(n if n > 0 else None for n in shape)], "float32", key)
        for key, shape in sizes.items()
    ]

    def sample(rows):
        rng = np.random.default_rng(rows)
        inputs = {
            key: rng.standard_normal((rows, *map(abs, shape)), "float32") for key, shape in sizes.items()
        }
        with paddle.no_grad():
            outputs = model(*map(paddle.to_tensor, inputs.values()))
        return inputs, [each.numpy() for each in paddle.utils.flatten(outputs)]

    with warnings.catch_warnings(action="ignore"):
        paddle.jit.save(model, str(path), specs)
    return sample


def check(name, folder, kernels=("numpy",)):
    """Gives the collectives that are left once each output that has the batch as a dimension stays split.

    Three rows make unequal shards, and one leaves a rank with none.
    """
    sample = save(name, path := Path(folder, name))
    module, samples = distir.load(path.with_suffix(".json")), [sample(3), sample(1)]
    weights = read_parameters(path.with_suffix(".pdiparams"), parameter_names(read(module)))
    split = dict.fromkeys(MODELS[name][1], "S[0]")
    kept_split = {
        f"fetch_name_{at}": f"S[{dim}]"
        for at, (many, one) in enumerate(zip(samples[0][1], samples[1][1]))
        for dim, sizes in enumerate(zip(many.shape, one.shape))
        if sizes == (3, 1)
    }
    plan, apart = (
        distir.partition(distir.annotate(module, distir.Mesh([0, 1]), each))
        for each in (split, split | kept_split)
    )
    assert not plan.report.fallbacks and not apart.report.fallbacks
    for (inputs, wanted), (program, kind) in itertools.product(
        samples, [(plan, "numpy"), *((apart, each) for each in kernels)]
    ):
        for got, want in zip(
            distir.run(program, inputs | weights, kernels=kind).values(), wanted, strict=True
        ):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * np.abs(want).max(), strict=True)
    return apart.report.collectives


if __name__ == "__main__":
    for chosen in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{chosen}: {check(chosen, scratch, ('numpy', 'paddle'))} collectives", flush=True)
