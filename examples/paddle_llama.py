"""A small Llama as a plain `paddle.nn.Layer`, and data that it can learn."""

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

VOCABULARY, LENGTH = 61, 16


class RMSNorm(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.gain = self.create_parameter([width], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain


class Block(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, RMSNorm(width), RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias_attr=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias_attr=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias_attr=False)

    def forward(self, x, cos, sin):
        def by_head(y):
            return y.reshape([*x.shape[:2], self.heads, -1]).transpose([0, 2, 1, 3])

        def rotated(y):
            first, second = y.chunk(2, -1)
            return y * cos + paddle.concat([-second, first], -1) * sin

        h = self.norm1(x)
        q, k, v = rotated(by_head(self.q(h))), rotated(by_head(self.k(h))), by_head(self.v(h))
        mask = paddle.triu(paddle.full([x.shape[1]] * 2, -np.inf), 1)
        weights = functional.softmax(paddle.matmul(q, k, transpose_y=True) * q.shape[-1] ** -0.5 + mask)
        x = x + self.out((weights @ v).transpose([0, 2, 1, 3]).reshape(x.shape))
        h = self.norm2(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Layer):
    def __init__(self, width=32, heads=4, layers=2, vocabulary=VOCABULARY, length=LENGTH):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.LayerList([Block(width, heads) for _ in range(layers)])
        self.norm, self.head = RMSNorm(width), nn.Linear(width, vocabulary, bias_attr=False)
        rates = 1e4 ** -np.linspace(0, 1, width // heads // 2, endpoint=False)
        angles = np.outer(np.arange(length), np.tile(rates, 2)).astype("float32")
        self.cos, self.sin = paddle.to_tensor(np.cos(angles)), paddle.to_tensor(np.sin(angles))

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(self.norm(x))


def batch(number, rows=8, vocabulary=VOCABULARY, length=LENGTH):
    """Each token follows from the one before."""
    firsts = np.random.default_rng(number).integers(0, vocabulary, (rows, 1))
    tokens = (firsts + 3 * np.arange(length + 1)) % vocabulary
    return {"ids": tokens[:, :-1], "labels": tokens[:, 1:]}
