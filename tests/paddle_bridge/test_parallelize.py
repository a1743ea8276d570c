"""`distir.paddle.parallelize` trains as Paddle's eager mode does on one device."""

import copy
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from runtime.programs import MPIEXEC, launch

paddle = pytest.importorskip("paddle")

import distir.paddle  # noqa: E402
from distir import DistirError  # noqa: E402

nn, optimizers = paddle.nn, paddle.optimizer
LOSS = nn.functional.cross_entropy
SHARD = {"x": "S[0], R", "y": "S[0], R", "up.weight": "R, S[1]", "down.weight": "R, S[0]"}


class Net(nn.Layer):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.norm = nn.Linear(30, 70, bias_attr=False), nn.BatchNorm1D(70)
        self.down = nn.Linear(70, 30, paddle.ParamAttr(learning_rate=0.5))
        self.again, self.unused, self.drop = nn.Linear(30, 70), nn.Linear(2, 2), nn.Dropout(dropout)
        self.again.weight = self.up.weight
        self.down.bias.stop_gradient = True

    def forward(self, x):
        hidden = self.down(self.drop(paddle.tanh(self.norm(self.up(x.reshape([-1, 30]))))))
        return self.again(hidden)[:, :5]


class Stack(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList([nn.Linear(30, 30) for _ in range(4)])

    def forward(self, x):
        x = x.flatten(1)
        for layer in self.layers:
            x = paddle.tanh(layer(x))
        return x


def batch(number, rows=7):
    random = np.random.default_rng(number)
    return {"x": random.standard_normal((rows, 5, 6), "float32"), "y": random.integers(0, 5, rows)}


def adamw(net):
    rate, clip = optimizers.lr.StepDecay(0.02, 2, 0.5), nn.ClipGradByGlobalNorm(0.5)
    spared = net.norm.weight.name
    return optimizers.AdamW(
        rate,
        parameters=net.parameters(),
        weight_decay=0.3,
        grad_clip=clip,
        apply_decay_param_fun=spared.__ne__,
    )


def in_groups(net):
    first, *others = net.parameters()
    groups = [
        {"params": [first], "weight_decay": 0.4, "learning_rate": 0.3, "beta1": 0.5},
        {"params": others},
    ]
    return optimizers.AdamW(0.02, parameters=groups, grad_clip=nn.ClipGradByValue(0.05))


def momentum(net):
    return optimizers.Momentum(
        0.1, parameters=net.parameters(), weight_decay=0.1, grad_clip=nn.ClipGradByNorm(0.5)
    )


def advance(optimizer):
    if hasattr(optimizer._learning_rate, "step"):
        optimizer._learning_rate.step()


def train_eagerly(net, optimizer, numbers, accumulate=1, rows=7):
    losses = []
    for at, number in enumerate(numbers, 1):
        x, y = map(paddle.to_tensor, batch(number, rows).values())
        loss = LOSS(net(x), y)
        (loss / accumulate).backward()
        losses.append(float(loss))
        if at % accumulate == 0:
            optimizer.step()
            optimizer.clear_grad()
            advance(optimizer)
    return losses


def train(step, optimizer, numbers, accumulate=1, rows=7):
    losses = []
    for number in numbers:
        losses.append(step(**batch(number, rows)))
        if step.calls % accumulate == 0:
            advance(optimizer)
    return losses


def parallelized(net, optimizer, mesh="dp=2,tp=2", shard=SHARD, rows=7, **options):
    return distir.paddle.parallelize(net, LOSS, optimizer, mesh, batch=batch(0, rows), shard=shard, **options)


@pytest.mark.parametrize(
    ("make", "options"),
    [(adamw, {}), (adamw, {"accumulate": 2}), (in_groups, {}), (momentum, {"auto": True, "memory": "1GB"})],
)
def test_losses_and_weights_are_paddles(make, options):
    """The step takes over from eager Paddle, which then goes on with the same layer and optimizer."""
    paddle.seed(0)
    optimizer, accumulate = make(net := Net()), options.get("accumulate", 1)
    train_eagerly(net, optimizer, [8, 9])
    schedule = copy.deepcopy(optimizer._learning_rate)
    with parallelized(net, optimizer, **options) as step:
        got, weights = train(step, optimizer, range(6), accumulate), step.state_dict()
    optimizer._learning_rate = schedule
    np.testing.assert_allclose(got, train_eagerly(net, optimizer, range(6), accumulate), rtol=1e-4)
    assert weights.keys() == net.state_dict().keys()
    for name, tensor in net.state_dict().items():
        np.testing.assert_allclose(weights[name], tensor.numpy(), rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("amp", ["bfloat16", "float16"])
def test_mixed_precision_multiplies_narrow_floats(amp):
    paddle.seed(0)
    optimizer = momentum(net := Net())
    step = parallelized(net, optimizer, amp=amp)
    products = [node for node in step.plan.source.nodes if "matmul" in node.name or "linear" in node.name]
    assert products and {node.operands[0].dtype for node in products} == {amp}
    got, want = train(step, optimizer, range(4)), train_eagerly(net, optimizer, range(4))
    assert got != want
    np.testing.assert_allclose(got, want, rtol=0.03)


def test_an_update_whose_gradients_overflow_is_skipped():
    optimizer = momentum(net := nn.Linear(3, 2))
    data = {"input": np.full((4, 3), 8, "float32"), "y": np.zeros((4, 2), "float32")}
    step = distir.paddle.parallelize(
        net,
        lambda out, y: (out - y).sum(),
        optimizer,
        "2",
        batch=data,
        shard={"input": "S[0]"},
        amp="float16",
    )
    updated = []
    for _ in range(7):
        step(**data)
        updated.append(not np.array_equal(step.state_dict()["weight"], net.weight.numpy()))
    # The gradient of the weight is 32, which fits in float16 once the scale has come down to 1024.
    assert updated[0] is False and updated[-1] is True and np.isfinite(step.state_dict()["weight"]).all()


def test_a_lazy_layer_starts_and_draws_alike_on_any_mesh_and_resumes_on_another(tmp_path):
    def started(mesh, shard, **options):
        with paddle.LazyGuard():
            net = Net(dropout=0.3)
        optimizer = adamw(net)
        step = parallelized(net, optimizer, mesh, shard, **options)
        assert not net.up.weight._is_initialized()
        return step, optimizer

    first, second = started("dp=2,tp=2", SHARD), started("3", {"*.weight": "S[0]"})
    np.testing.assert_equal(first[0].state_dict(), second[0].state_dict())
    assert 0.1 < first[0].state_dict()["up.weight"].std() < 0.2
    train(*first, range(3))
    first[0].save(tmp_path)
    second[0].load(tmp_path)
    assert second[0].calls == 3
    np.testing.assert_allclose(train(*second, range(3, 6)), train(*first, range(3, 6)), rtol=1e-4)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("2", {"micro_batches": 2, "recompute": "all"}),
        ("pp=2,dp=2", {"stages": 2, "micro_batches": 4}),
        ("pp=2", {"stages": 2, "micro_batches": 2, "schedule": "zero-bubble", "accumulate": 2}),
        (None, {"auto": True, "cluster": "h100,devices=2"}),
    ],
)
def test_the_options_of_partition_keep_the_losses(mesh, options):
    with paddle.LazyGuard():
        net = Stack()
    optimizer, accumulate = optimizers.Adam(0.02, parameters=net.parameters()), options.get("accumulate", 1)
    step = parallelized(net, optimizer, mesh, {}, rows=8, **options)
    (eager := Stack()).set_state_dict(step.state_dict())
    want = train_eagerly(eager, optimizers.Adam(0.02, parameters=eager.parameters()), range(4), accumulate, 8)
    np.testing.assert_allclose(train(step, optimizer, range(4), accumulate, 8), want, rtol=1e-4)
    assert "micro_batches" not in options or "prim.micro_batches" in step.plan.text(0)


def test_faults_are_named(tmp_path):
    optimizer = momentum(net := Net())
    for message, changes in {
        "as its forward does: x": {"batch": {"z": batch(0)["x"]}},
        "tensor of one element": {"loss": lambda out, y: out},
        "but the layer has not": {"optimizer": momentum(Net())},
        "no input or output matches 'upp.weight'": {"shard": {"upp.weight": "S[0]"}},
        "a step of its own": {"optimizer": optimizers.LBFGS(parameters=net.parameters())},
        "for amp": {"amp": "O2"},
    }.items():
        given = {"layer": net, "loss": LOSS, "optimizer": optimizer, "mesh": "2", "batch": batch(0)}
        with pytest.raises(DistirError, match=message):
            distir.paddle.parallelize(**given | changes)
        assert paddle.in_dynamic_mode() and isinstance(net.up.weight, paddle.Tensor)
    step = parallelized(net, optimizer, accumulate=2)
    with pytest.raises(DistirError, match="has shape"):
        step(**batch(0, rows=3))
    step(**batch(0))
    with pytest.raises(DistirError, match="being accumulated"):
        step.save(tmp_path)


@pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")
def test_two_processes_feed_their_rows_and_one_process_resumes(tmp_path):
    done = launch(2, sys.executable, "-m", "mpi4py", Path(__file__), tmp_path)
    assert done.returncode == 0, done.stderr[-2000:]
    assert [np.load(tmp_path / f"rows{rank}.npy").tolist() for rank in (0, 1)] == [[0, 4], [4, 7]]
    paddle.seed(0)
    want = train_eagerly(net := Net(), adamw(net), range(5))
    step = parallelized(net := Net(), optimizer := adamw(net))
    step.load(tmp_path / "checkpoint")
    got = [*np.load(tmp_path / "losses.npy"), *train(step, optimizer, range(3, 5))]
    np.testing.assert_allclose(got, want, rtol=1e-4)


def test_a_step_that_accumulates_leaves_room_for_the_optimizers_state():
    net = Stack()
    optimizer, moments = optimizers.Adam(parameters=net.parameters()), 2 * 4 * (30 * 30 + 30) * 4

    def peak(**options):
        given = {"batch": batch(0, 64), "shard": {"x": "S[0]"}, "accumulate": 2}
        with distir.paddle.parallelize(net, LOSS, optimizer, "dp=2", **given, **options) as step:
            return step.plan.report.peak_bytes

    unbounded = peak()
    assert peak(memory=unbounded) + moments <= unbounded
    with pytest.raises(DistirError, match="optimizer's state takes"):
        peak(memory=2 * moments)  # the weights and their sums take as much as the moments


def job(folder):
    """Each process draws other weights, and those of the first count."""
    from mpi4py import MPI

    paddle.seed(rank := MPI.COMM_WORLD.rank)
    optimizer, losses = adamw(net := Net()), []
    with parallelized(net, optimizer, "2", {"x": "S[0]", "y": "S[0]", "*.weight": "S[0]"}) as step:
        for number in range(3):
            losses.append(step(**{name: array[step.rows] for name, array in batch(number).items()}))
            advance(optimizer)
        step.save(folder / "checkpoint")
        np.save(folder / f"rows{rank}.npy", [step.rows.start, step.rows.stop])
        if step.leads:
            np.save(folder / "losses.npy", losses)


if __name__ == "__main__":
    job(Path(sys.argv[1]))
