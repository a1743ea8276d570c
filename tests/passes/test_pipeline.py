"""The passes, run one by one on each other's text, print what `partition` prints, under every option."""

import random

import pytest
from cluster_files import cluster_dict, write_cluster
from distir.passes.auto_shard import AutoShardPass
from distir.passes.box import BoxPass
from distir.passes.canonicalize import CanonicalizePass
from distir.passes.fuse import FusePass
from distir.passes.lower import LowerPass
from distir.passes.propagate import PropagatePass
from random_programs import RandomProgram
from xdsl.context import Context

import distir
from distir.formats.mlir import parse_mlir

FIGURES = [
    {},
    {"latency": 0.0},
    {"latency": 1e-9, "flops": 1e3},
    {"bandwidth": 1e6, "latency": 1e-3},
    {"memory_bandwidth": 1e6},
]
SYNTAXES = [(distir.parse, distir.to_pir), (parse_mlir, distir.to_mlir)]


def draw_options(seed, module, folder):
    """A bound on memory is near the peak that the plan has without one, so that it often bites."""
    draws = random.Random(seed)
    figures, options = draws.choice(FIGURES), {name: draws.random() < 0.25 for name in ("auto", "keep")}
    if draws.random() < 0.3:
        machines = cluster_dict([[0, 2, 4, 6], [1, 3, 5, 7]], sp_gflops=draws.choice([1e-6, 100]))
        options["cluster"] = str(write_cluster(folder, machines))
    if draws.random() < 0.5:
        peak = distir.partition(module, figures, **options).report.peak_bytes
        options["memory"] = int(peak * draws.choice([0.85, 0.95, 0.99]))
    return figures, options | {"strict": draws.random() < 0.1}


def outcome(work):
    """What `work` gives, or else the cause for which it is refused."""
    try:
        return work()
    except distir.DistirError as error:
        return error.cause


def check_pipeline(seed, folder):
    parse, printed = SYNTAXES[seed % 2]
    source = printed(RandomProgram(seed).b.module())
    figures, options = draw_options(seed, parse(source), folder)

    def whole():
        plan = distir.partition(parse(source), figures, **options)
        return {rank: plan.text(rank) for rank in plan.ranks}

    def after(each_pass, text):
        each_pass.apply(Context(), module := parse(text))
        return module

    def one_by_one():
        passes = [*[CanonicalizePass()] * (seed % 3 == 0), PropagatePass(**figures, **options)]
        if options["auto"] and seed % 4 < 2:
            others = {name: value for name, value in options.items() if name != "auto"}
            passes = [
                AutoShardPass(**figures, **others),
                PropagatePass(keep=options["keep"], strict=options["strict"]),
            ]
        text = source
        for each_pass in *passes, BoxPass(), FusePass():
            text = printed(after(each_pass, text))
        return {rank: distir.to_pir(after(LowerPass(rank), text)) for rank in want}

    want = outcome(whole)
    assert outcome(one_by_one) == want


@pytest.mark.parametrize("seed", range(2000, 2060))
def test_the_passes_print_what_partition_prints(seed, tmp_path):
    check_pipeline(seed, tmp_path)
