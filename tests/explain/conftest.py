import pytest

import distir


@pytest.fixture
def mlp():
    """Makes a Megatron MLP of some layers, read back from text so that its ops have lines."""

    def make(layers=1, name="x", axes=("dp", "tp"), shape=(2, 2), width=4096):
        b = distir.Builder()
        x = b.input(name, [shape[0] * 32, width])
        for index in range(layers):
            for role in ("up", "down"):
                weight = b.parameter(f"l{index}_{role}", [width, width])
                x = b.op("tanh", b.op("matmul", x, weight, transpose_x=False, transpose_y=False))
        b.output("y", x)
        module = distir.parse(distir.to_pir(b.module()), "mlp.pir")
        placements = {name: "S[0], R", "l*_up": "R, S[1]", "l*_down": "R, S[0]", "y": "S[0], R"}
        return distir.annotate(module, distir.Mesh.from_shape(shape, names=axes), placements)

    return make
