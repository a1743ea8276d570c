"""Times `distir.torch.parallelize` on Llama, on the meta device, for one rank of the fake process group.

python benchmarks/torch_planning.py [8B] [70B]
"""

import sys
import time
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import distir.torch
from distir.torch import compiler, planning

MODELS = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
MESH, ROWS, LENGTH = {"dp": 8, "tp": 8}, 16, 2048


def llama(width, hidden, layers, heads):
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).bfloat16()


def timed(owner, name, seconds):
    function = getattr(owner, name)

    def run(*args, **kwargs):
        start = time.process_time()
        result = function(*args, **kwargs)
        seconds[name] += time.process_time() - start
        return result

    return mock.patch.object(owner, name, run)


def main(names):
    dist.init_process_group("fake", store=FakeStore(), rank=37, world_size=64)
    mesh = init_device_mesh("cpu", tuple(MESH.values()), mesh_dim_names=tuple(MESH))
    batch = {name: torch.zeros(ROWS, LENGTH, dtype=torch.int64) for name in ("input_ids", "labels")}
    for name in names:
        model, seconds, start = llama(*MODELS[name]), Counter(), time.process_time()
        with timed(compiler, "capture", seconds), timed(planning, "partition", seconds):
            model = distir.torch.parallelize(model, mesh, kwargs=batch, auto=True, cluster="h100,machines=8")
        total, report = time.process_time() - start, model.plan.report
        with FakeTensorMode(allow_non_fake_inputs=True):  # a step, for its shapes
            model.to_empty(device="cpu")(**batch).loss.backward()
        print(
            f"Llama {name}: {total:.1f} s of CPU, of which capture {seconds['capture']:.1f} s and search "
            f"{seconds['partition']:.1f} s. Modelled: a step of {report.seconds:.3f} s, "
            f"and a peak of {report.peak_bytes / 1e9:.1f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))
