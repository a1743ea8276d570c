"""Builds a pre-norm transformer and shards it as Megatron does. Run it to print `transformer.pir`."""

import distir

MEGATRON = {
    "x": "S[0], R",
    "*_[qkv]_w": "R, S[1]",
    "*_up_w": "R, S[1]",
    "*_o_w": "R, S[0]",
    "*_down_w": "R, S[0]",
    "y": "S[0], R",
}


def linear(b, name, x, width):
    y = b.op(
        "matmul", x, b.parameter(f"{name}_w", [x.shape[-1], width]), transpose_x=False, transpose_y=False
    )
    return b.op("add", y, b.parameter(f"{name}_b", [width]))


def layer_norm(b, name, x):
    gain, bias = (b.parameter(f"{name}_{role}", x.shape[-1:]) for role in "gb")
    return b.op("layer_norm", x, gain, bias, begin_norm_axis=2, epsilon=1e-5)


def attention(b, name, x, heads):
    width = x.shape[-1]

    def by_head(role):
        split = b.op("reshape", linear(b, f"{name}_{role}", x, width), [0, 0, heads, width // heads])
        return b.op("transpose", split, perm=[0, 2, 1, 3])

    q, k, v = map(by_head, "qkv")
    scores = b.op("matmul", q, k, transpose_x=False, transpose_y=True)
    scores = b.op("scale", scores, (width // heads) ** -0.5, bias=0.0, bias_after_scale=True)
    mixed = b.op("matmul", b.op("softmax", scores, axis=-1), v, transpose_x=False, transpose_y=False)
    merged = b.op("reshape", b.op("transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])
    return linear(b, f"{name}_o", merged, width)


def layer(b, name, x, heads, hidden):
    x = b.op("add", x, attention(b, name, layer_norm(b, f"{name}_ln1", x), heads))
    h = b.op("gelu", linear(b, f"{name}_up", layer_norm(b, f"{name}_ln2", x), hidden), approximate=False)
    return b.op("add", x, linear(b, f"{name}_down", h, x.shape[-1]))


def transformer(layers=1, batch=8, tokens=128, width=512, heads=8):
    b = distir.Builder()
    x = b.input("x", [batch, tokens, width])
    for index in range(layers):
        x = layer(b, f"l{index}", x, heads, 4 * width)
    b.output("y", x)
    return b.module()


if __name__ == "__main__":
    mesh = distir.Mesh([[0, 1], [2, 3]], names=("dp", "tp"))
    print(distir.to_pir(distir.annotate(transformer(), mesh, MEGATRON)), end="")
