"""Sends that did not block can be made to, with no deadlock."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distir import DistirError, Tensor
from distir.graph.nodes import ASYNC, Block, Node, Value
from distir.paddle.blocking import blocking
from distir.runtime.verify import comm_sites, verify_comm_sites


def programs(messages, is_async):
    """Every rank sends all its messages before it receives any. Each message has a size of its own."""
    sends, receives = ({rank: [] for rank in range(4)} for _ in "sr")
    for size, (sender, receiver) in enumerate(messages):
        made, tensor = Value(Tensor((size,))), Tensor((size,))
        sends[sender].append(Node("prim.full", [], [made], {}))
        sends[sender].append(Node("comm.send", [made], [], {"peer": receiver, ASYNC: is_async}))
        receives[receiver].append(Node("comm.recv", [], [Value(tensor)], {"peer": sender}))
    return {rank: Block(sends[rank] + receives[rank]) for rank in sends}


def verify(ranks):
    verify_comm_sites({rank: list(comm_sites(program, rank)) for rank, program in ranks.items()})


def test_sends_that_cross_would_deadlock_as_they_stand():
    with pytest.raises(DistirError, match="deadlock"):
        verify(programs([(0, 1), (1, 0)], is_async=False))


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.permutations(range(4)).map(lambda ranks: ranks[:2]), min_size=1, max_size=12))
def test_receivers_take_their_messages_early(messages):
    before = programs(messages, is_async=True)
    verify(after := blocking(before))
    for rank, program in after.items():
        assert len(program.nodes) == len(before[rank].nodes)
        assert not any(ASYNC in node.attrs for node in program.nodes)
