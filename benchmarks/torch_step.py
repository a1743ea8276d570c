"""A training step of a two-layer Llama with AdamW on two gloo ranks: distir beside PyTorch's own ways.

    python benchmarks/torch_step.py [--compiled] [--mkl] [--width 64 512]

Each figure is the median of rounds that alternate between the contenders. `--compiled` adds distir, the
tensor-parallel styles and FSDP2 under Inductor, which takes minutes. `--mkl` turns oneDNN off, so that all
contenders multiply with the same kernel. It needs distir[torch] and transformers.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import distir.torch

SIZES = {64: (32, 40), 512: (128, 12)}
"""For each width, the length of the four rows and the number of rounds."""
CUTS = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "o_proj": 1, "gate_proj": 0, "up_proj": 0, "down_proj": 1}


class Reduced(torch.autograd.Function):
    """Megatron's two operators: a sum over the ranks of the value, or else of its gradient."""

    @staticmethod
    def forward(ctx, x, of_value):
        ctx.of_value = of_value
        if of_value:
            dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format))
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad if ctx.of_value else Reduced.apply(grad, True), None


def cut_layers(model):
    return [(name, CUTS[last]) for name, _ in model.named_modules() if (last := name.split(".")[-1]) in CUTS]


def by_hand(model, mesh):
    for name, dim in cut_layers(model):
        layer = model.get_submodule(name)
        layer.weight = nn.Parameter(layer.weight.detach().chunk(2, dim)[dist.get_rank()].clone())
        if dim:
            layer.register_forward_hook(lambda _, __, y: Reduced.apply(y, True))
    for layer in model.model.layers:
        for norm in layer.input_layernorm, layer.post_attention_layernorm:
            norm.register_forward_hook(lambda _, __, y: Reduced.apply(y, False))
    return model


def styles(model, mesh):
    plan = {name: RowwiseParallel() if dim else ColwiseParallel() for name, dim in cut_layers(model)}
    return parallelize_module(model, mesh, plan)


def fsdp(model, mesh):
    for part in *model.model.layers, model:
        fully_shard(part, mesh=mesh, reshard_after_forward=False)
    return model


def contenders(base, batch, compiled):
    mesh = init_device_mesh("cpu", (2,))
    makers = {
        "distir": lambda model, mesh: distir.torch.parallelize(model, mesh, kwargs=batch, auto=True),
        "styles": styles,
        "FSDP2": fsdp,
        "by hand": by_hand,
        "DDP": lambda model, _: nn.parallel.DistributedDataParallel(model),
    }
    models = {name: make(copy.deepcopy(base), mesh) for name, make in makers.items()}
    for name in ("distir", "styles", "FSDP2") if compiled else ():
        model = models[f"{name}, compiled"] = makers[name](copy.deepcopy(base), mesh)
        if name != "FSDP2":
            model.compile()
        for layer in model.model.layers if name == "FSDP2" else ():  # its hooks must stay outside
            layer.forward = torch.compile(layer.forward)
    return models


def compare(width, compiled):
    torch.manual_seed(0)
    torch.compiler.reset()
    length, rounds = SIZES[width]
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 2048}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=8, num_key_value_heads=4, use_cache=False
    )
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(2048, (4, length)))
    own_rows = {name: x.chunk(2)[dist.get_rank()] for name, x in batch.items()}
    models = contenders(transformers.LlamaForCausalLM(config), batch, compiled)
    optimizers = {name: torch.optim.AdamW(model.parameters(), lr=1e-4) for name, model in models.items()}
    times, losses = {name: [] for name in models}, {}
    for turn in range(rounds + 2):
        for name in list(models)[:: -1 if turn % 2 else 1]:
            dist.barrier()
            start = time.perf_counter(), time.process_time()
            loss = models[name](**(own_rows if "DP" in name else batch)).loss
            loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            times[name].append((time.perf_counter() - start[0], time.process_time() - start[1]))
            losses[name] = loss.detach()
    for name, each in times.items():
        dist.all_reduce(losses[name])
        note = "" if torch.allclose(losses[name], losses["distir"], rtol=1e-3) else "  (ANOTHER LOSS)"
        wall, cpu = (1e3 * statistics.median(column) for column in zip(*each[2:]))
        ratio = statistics.median(own[0] / ours[0] for own, ours in zip(each[2:], times["distir"][2:]))
        if dist.get_rank() == 0:
            print(
                f"width {width:<4} {name:<17} {wall:7.1f} ms ({cpu:.1f} of CPU)  {ratio:.2f}x{note}",
                flush=True,
            )


def run(rank, store, args):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    torch.backends.mkldnn.enabled = not args.mkl
    for width in args.width:
        compare(width, args.compiled)
    dist.barrier()  # gloo aborts a process that exits while its threads still hold tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--mkl", action="store_true")
    parser.add_argument("--width", type=int, nargs="+", choices=SIZES, default=list(SIZES))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (f"{folder}/store", parser.parse_args()), nprocs=2)
