"""Uses the reshard planner alone, with no program and no xDSL.

It prices a reduction, and then moves a checkpoint's shards from eight ranks to three with a transport of
its own.
"""

import numpy as np

import distir
from distir.planning.exchange import Exchange


def show(tensor, source, target):
    plan = distir.plan_reshard(tensor, source, target, distir.CostModel(latency=10e-6, bandwidth=25e9))
    print(f"{tensor} from {source} to {target}, in {plan.seconds * 1e6:.0f} us:")
    for step in plan.steps:
        print(f"  {step.kind} to {step.target}")


def index(box, within):
    """Where a box lies in the array that holds a larger one."""
    return tuple(slice(start - base, stop - base) for (start, stop), (base, _) in zip(box, within))


def moved(shards, shape, source, target):
    """The target ranks' shards. Each fetches just the boxes that the planner lists for it."""
    exchange, new = Exchange(source, target), {}
    for rank in target.mesh.ids:
        new[rank] = np.empty(target.local_shape(shape, rank), np.float32)
        _, receives = exchange.transfers(shape, rank)
        for peer, box in receives:
            new[rank][index(box, target.box(shape, rank))] = shards[peer][index(box, source.box(shape, peer))]
        print(f"  rank {rank} takes", ", ".join(f"{box} from {peer}" for peer, box in receives))
    return new


def main():
    training, serving = distir.parse_mesh("dp=2,tp=4"), distir.parse_mesh("tp=3")
    pending, by_row = (distir.parse_layout(text, training, ndim=2) for text in ("P, R", "R, S[0]"))
    show(distir.Tensor((4096, 1024)), pending, by_row)

    weight = np.random.default_rng(0).standard_normal((10, 6), np.float32)
    served, whole = distir.parse_layout("S[0]", serving, ndim=2), [(0, n) for n in weight.shape]
    show(distir.Tensor(weight.shape), by_row, served)
    shards = {rank: weight[index(by_row.box(weight.shape, rank), whole)] for rank in training.ids}
    new = moved(shards, weight.shape, by_row, served)
    np.testing.assert_array_equal(np.concatenate([new[rank] for rank in serving.ids]), weight)
    print("the new shards make up the weight")


if __name__ == "__main__":
    main()
