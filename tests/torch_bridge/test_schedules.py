"""Recomputation, overlap, micro-batches and stages give what one device gives."""

import pytest

pytest.importorskip("torch")

import torch
from torch.nn.utils import clip_grad_norm_
from torch_models import MEGATRON, Decoder, batch, loss_of
from torch_ranks import SLOW, assert_alike, assert_close, assert_steps_alike, calls, on_ranks, parallel, whole

import distir
from distir.errors import CompileError


def saved_bytes(model, given):
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(**given)
    return sum(saved.values())


@pytest.mark.parametrize("is_tied", [False, True])
@on_ranks
def test_the_users_checkpoints_are_recomputed(is_tied):
    one, given = Decoder(2), batch(6, 32)
    if not is_tied:
        one.head.weight = torch.nn.Parameter(one.head.weight.flip(0))
    many = parallel(one, kwargs=given, shard=MEGATRON)
    kept = saved_bytes(many, given)
    for reentrant in False, True:
        one.reentrant = many.reentrant = reentrant
        assert saved_bytes(many, given) < kept / 2
        assert [calls(graph, "gelu.") for graph in (many.graphs.forward, many.graphs.backward)] == [2, 2]
        assert_steps_alike(many, one, loss=loss_of, **given)


@on_ranks
def test_recomputed_dropout_drops_the_same():
    one, given = Decoder(2, dropout=0.3), batch()
    models = [parallel(one, kwargs=given, shard=MEGATRON, recompute=each) for each in ("none", "all")]
    for model in models:
        torch.manual_seed(1)
        model(**given)["loss"].backward()
    assert calls(models[1].graphs.backward, "gelu.")
    for first, second in zip(*(model.parameters() for model in models)):
        assert_close(second.grad, whole(first.grad))


@on_ranks
def test_a_bound_on_memory_is_met():
    one, given = Decoder(2), batch(8, 32)
    bound = int(0.6 * parallel(one, kwargs=given, shard=MEGATRON).plan.report.peak_bytes)
    many = parallel(one, kwargs=given, shard=MEGATRON, memory=bound, optimizer_states=0)
    assert many.plan.report.peak_bytes <= bound
    assert_steps_alike(many, one, loss=loss_of, **given)


@pytest.mark.parametrize(
    ("rows", "share", "options"),
    [
        (16, 0.6, {"cost": distir.CostModel()}),  # with no bound, all weights stay whole
        (256, 0.9, {"shard": {"input": "S[0], S[0]"}}),
        (256, 0.9, {"stages": 2, "micro_batches": 4}),
    ],
    ids=["auto", "annotated", "stages"],
)
@on_ranks
def test_a_bound_on_memory_leaves_room_for_adams_state(rows, share, options):
    one, x = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4))), torch.randn(rows, 32)

    def need(model):
        optimizer = torch.optim.AdamW(model.parameters())
        whole(model(x)).square().sum().backward()
        optimizer.step()
        state = [each for kept in optimizer.state.values() for each in kept.values() if each.ndim]
        return model.plan.report.peak_bytes + sum(each.to_local().nbytes for each in state)

    torch.distributed.broadcast(unbounded := torch.tensor(need(parallel(one, x, **options))), 0)
    bound = int(share * unbounded)
    assert need(parallel(one, x, memory=bound, **options)) <= bound


@pytest.mark.parametrize("bound", [{"memory": 50_000}, {"cluster": "h100,devices=4,memory=50000"}], ids=str)
@on_ranks
def test_a_plan_that_fits_only_without_the_optimizers_state_is_refused(bound):
    one, x, options = torch.nn.Linear(64, 64), torch.ones(4, 64), {"shard": {"*": "R, R"}, **bound}
    parallel(one, x, optimizer_states=0, **options)
    with pytest.raises(CompileError, match=r"state takes 33,280 more \(optimizer_states=2\)"):
        parallel(one, x, **options)
    with pytest.raises(CompileError, match="how many tensors the optimizer keeps"):
        parallel(one, x, optimizer_states=-1, **options)
    one.weight.requires_grad_(False)
    parallel(one, x, **options)


@on_ranks
def test_traffic_overlaps_work():
    one, given = Decoder(2), batch()
    cost = distir.CostModel(latency=1e-4, bandwidth=1e6, flops=1e6, overlap=True)
    shard = {"ids": "S[0], S[0]", "labels": "S[0], S[0]", "*.weight": "S[0], S[0]"}
    many = parallel(one, kwargs=given, shard=shard, cost=cost)
    assert "comm.wait" in many.plan.text(0)
    waits = [node for node in many.graphs.backward.graph.nodes if "wait_tensor" in str(node.target)]
    assert any(node.prev is not node.args[0] for node in waits)
    assert_steps_alike(many, one, loss=loss_of, **given)


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batches": 2},
        {"stages": 2, "micro_batches": 1},
        {"stages": 2, "micro_batches": 3, "cost": distir.CostModel(flops=1e6, overlap=True)},
        {"stages": 2, "micro_batches": 2, "schedule": "zero-bubble"},
    ],
    ids=lambda options: "-".join(str(value)[:12] for value in options.values()),
)
@on_ranks
def test_micro_batches_and_stages(options):
    one, given = Decoder(2), batch()
    many = parallel(one, kwargs=given, shard=MEGATRON, **options)
    torch.distributed.all_reduce(layers := torch.tensor(calls(many.graphs.forward, "gelu.")))
    assert layers == options["micro_batches"] * 2 * 4 // options.get("stages", 1)
    assert_steps_alike(many, one, loss=lambda out: 3 * out["loss"], **given)
    assert_close(*(clip_grad_norm_(model.parameters(), 0.1) for model in (many, one)))
    assert_alike(many, one)


@on_ranks
def test_a_pipeline_whose_loss_is_outside_it():
    one, ids = Decoder(2), batch(4)["ids"]
    many = parallel(one, ids, stages=2, micro_batches=2, cost=SLOW)
    assert_steps_alike(many, one, ids, loss=lambda out: whole(out["logits"]).sin().mean())
    with torch.no_grad():
        assert_close(many(ids[:3])["logits"], one(ids[:3])["logits"])


@on_ranks
def test_micro_batches_drop_other_elements():
    many = parallel(
        torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Dropout()),
        x := torch.ones(8, 2),
        micro_batches=4,
    )
    assert len((whole(many(x)) == 0).unique(dim=0)) == 8


@on_ranks
def test_weights_travel_to_their_stages_together():
    one, given = Decoder(2), batch()
    many = parallel(one, kwargs=given, stages=2, micro_batches=2)
    targets = [str(node.target) for node in many.graphs.forward.graph.nodes]
    before_any_wait = targets[: next(at for at, target in enumerate(targets) if "wait_tensor" in target)]
    assert sum("_c10d_functional" in target for target in before_any_wait) > 5
    assert_steps_alike(many, one, loss=loss_of, **given)
