"""Runs tests on four gloo ranks, on loopback. The ranks stay from test to test, unless one fails."""

import atexit
import copy
import datetime
import functools
import multiprocessing
import os
import runpy
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import distir
import distir.torch

SIZE, PATIENCE = 4, 240
SLOW = distir.CostModel(latency=0.0, flops=1e6)
"""Makes even tiny ops worth splitting."""

_PRELOADED = [
    "distir.torch",
    "pytest",
    "torch._dynamo.backends.debugging",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
]
"""What takes seconds to import is imported once, before the ranks are forked."""

_pool = []


def on_ranks(test):
    """The test runs on every rank, and not in this process."""
    if dist.is_initialized():
        return test

    @functools.wraps(test)
    def dispatch(**arguments):
        if not _pool:
            _start()
        for _, pipe in _pool:
            pipe.send((test.__code__.co_filename, test.__name__, arguments))
        busy = [pipe for _, pipe in _pool]
        while busy:
            ready = wait(busy, PATIENCE)
            try:
                failure = ready[0].recv() if ready else "no answer"
            except EOFError:
                failure = "a rank died"
            if failure:
                _stop()
                pytest.fail(failure, pytrace=False)
            busy.remove(ready[0])

    return dispatch


def _start():
    context, folder = multiprocessing.get_context("forkserver"), tempfile.TemporaryDirectory()
    context.set_forkserver_preload(_PRELOADED)
    atexit.register(folder.cleanup)
    atexit.register(_stop)
    for rank in range(SIZE):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(rank, f"{folder.name}/store", theirs), daemon=True)
        process.start()
        theirs.close()
        _pool.append((process, ours))


def _stop():
    while _pool:
        process, _ = _pool.pop()
        process.kill()
        process.join()


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, SIZE), rank=rank, world_size=SIZE, timeout=timeout
    )
    warnings.simplefilter("error", distir.torch.FallbackWarning)
    load = functools.cache(runpy.run_path)
    while True:
        file, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            load(file)[name](**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape := shape or (2, 2), mesh_dim_names=tuple("abc"[: len(shape)]))


def parallel(model, *args, shape=(), kwargs=None, **options):
    """A parallel copy of a model."""
    options = options if "cluster" in options else {"cost": SLOW, **options}
    return distir.torch.parallelize(copy.deepcopy(model), mesh(*shape), args, kwargs, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(got, wanted, what="", tolerance=1e-4):
    scale = float(wanted.detach().abs().max()) if wanted.numel() and wanted.is_floating_point() else 0
    torch.testing.assert_close(
        whole(got),
        wanted,
        rtol=tolerance,
        atol=tolerance * max(scale, 1e-2),
        msg=lambda text: f"{what}: {text}",
    )


def assert_alike(many, one, tolerance=1e-4):
    """The same parameters, gradients and buffers, under the same names."""
    assert list(many.state_dict()) == list(one.state_dict())
    for (name, got), wanted in zip(many.named_parameters(), one.parameters(), strict=True):
        assert_close(got, wanted, name, tolerance)
        assert (got.grad is None) == (wanted.grad is None), name
        if wanted.grad is not None:
            assert got.grad.placements == got.placements
            assert_close(got.grad, wanted.grad, f"the gradient of {name}", tolerance)
    for (name, got), wanted in zip(many.named_buffers(), one.buffers(), strict=True):
        assert_close(got, wanted, name, tolerance)


def assert_steps_alike(many, one, *args, loss=lambda out: out, tolerance=1e-4, **kwargs):
    """One forward and backward pass of each."""
    losses = [whole(loss(model(*args, **kwargs))) for model in (many, one)]
    assert_close(*losses, "the loss", tolerance)
    for each in losses:
        each.backward()
    assert_alike(many, one, tolerance)


def calls(graph, name):
    """How often a rank's graph calls ops with this in their names."""
    return sum(name in str(node.target) for node in graph.graph.nodes if node.op == "call_function")
