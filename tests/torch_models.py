"""Small torch models, with sizes that do not divide."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

VOCAB, WIDTH, HEADS = 23, 12, 3
MEGATRON = {
    "ids": "S[0], R",
    "labels": "S[0], R",
    "embed.weight": "R, S[0]",
    "*.qkv.weight": "R, S[0]",
    "*.up.weight": "R, S[0]",
    "*.down.weight": "R, S[1]",
}


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.qkv, self.drop = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, 17), nn.Linear(17, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        mixed = F.scaled_dot_product_attention(q, k, v, mask, self.drop.p * self.training)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.drop(self.down(F.gelu(self.up(x))))


class Decoder(nn.Module):
    """A language model whose head is its embedding."""

    def __init__(self, layers=1, dropout=0.0):
        super().__init__()
        self.embed, self.reentrant = nn.Embedding(VOCAB, WIDTH, padding_idx=2), "never"
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, labels=None):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x) if self.reentrant == "never" else checkpoint(layer, x, use_reentrant=self.reentrant)
        out = {"logits": self.head(x)}
        if labels is not None:
            out["loss"] = F.cross_entropy(out["logits"].flatten(0, 1), labels.flatten())
        return out


def batch(rows=5, length=7):
    """Rows have unequal numbers of ignored labels."""
    ids, labels = torch.randint(VOCAB, (2, rows, length))
    labels[0, 3:] = -100
    return {"ids": ids, "labels": labels}


def loss_of(out):
    return out["loss"]


class Function(nn.Module):
    """`function(x, *weights)`, with random weights `w.0`, `w.1`... of some shapes."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.w = function, nn.ParameterList(map(torch.randn, shapes))

    def forward(self, x):
        return self.function(x, *self.w)
