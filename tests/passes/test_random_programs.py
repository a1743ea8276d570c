import pytest
from distir.passes.annotate import AnnotatePass
from distir.passes.box import BoxPass
from distir.passes.fuse import FusePass
from distir.passes.lower import LowerPass
from distir.passes.propagate import PropagatePass
from random_programs import RandomProgram, assert_same, check
from xdsl.context import Context

import distir
from distir.convert.from_xdsl import read
from distir.runtime.program import Program


@pytest.mark.parametrize("seed", range(200))
def test_ranks_compute_what_one_device_does(seed):
    check(seed)


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_each_pass_runs_alone_on_the_text_of_the_one_before(seed):
    program = RandomProgram(seed)
    module = program.b.module()
    want, text = distir.run(module, program.inputs, state=True), distir.to_pir(module)

    def apply(each_pass):
        each_pass.apply(Context(), current := distir.parse(text))
        current.verify()
        return current

    for each_pass in (AnnotatePass(), PropagatePass(), PropagatePass(keep=True), BoxPass(), FusePass()):
        text = distir.to_pir(apply(each_pass))
        assert_same(distir.run(distir.parse(text), program.inputs, state=True), want)
    ranks = Program(distir.partition(module).manifest, lambda rank: read(apply(LowerPass(rank))))
    assert_same(distir.run(ranks, program.inputs, state=True), want)
