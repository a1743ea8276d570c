"""A parallel module behaves as the module does."""

import dataclasses

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import functional as F
from torch_models import MEGATRON, Decoder, Function, batch, loss_of
from torch_ranks import assert_alike, assert_close, assert_steps_alike, calls, mesh, on_ranks, parallel, whole

import distir


def pair(shard=MEGATRON, **settings):
    one = Decoder(**settings)
    return parallel(one, kwargs=batch(), shard=shard), one


@on_ranks
def test_training_with_accumulation_clipping_and_stock_optimizers():
    many, one = pair()
    assert many.head.weight is many.embed.weight
    assert many.layers[0].down.weight.placements == (Replicate(), Shard(1))
    for make in (
        lambda weights: torch.optim.AdamW(weights, 1e-2, eps=1e-3),
        lambda weights: torch.optim.AdamW(weights, 1e-2, eps=1e-3, foreach=True),
        lambda weights: torch.optim.SGD(weights, 1e-2, momentum=0.9, fused=False),
    ):
        optimizers = [make(model.parameters()) for model in (many, one)]
        for _ in range(2):
            batches = [batch(), batch()]
            for model, optimizer in zip((many, one), optimizers):
                optimizer.zero_grad()
                for each in batches:
                    loss = model(**each)["loss"]
                    loss /= 2
                    loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
            assert_alike(many, one)


@on_ranks
def test_other_sizes_and_empty_shards():
    many, one = pair()
    for rows, length in (1, 4), (4, 9), (5, 7):
        assert_steps_alike(many, one, loss=loss_of, **batch(rows, length))
    plan = many.plan
    many(**batch(1, 4))
    assert many.plan is not plan
    many(**batch())
    assert many.plan is plan


@on_ranks
def test_outputs_keep_their_structure_and_any_of_them_may_get_gradients():
    many, one = pair(MEGATRON | {"output.logits": "S[0], S[2]"})
    out = many(**(given := batch()))
    assert type(out["loss"]) is torch.Tensor and out["logits"].placements == (Shard(0), Shard(2))
    for loss in (
        lambda out: whole(out["logits"]).square().mean() + out["loss"],
        lambda out: out["logits"].sum(),
        loss_of,
    ):
        assert_steps_alike(many, one, loss=loss, **given)
    with torch.no_grad():
        assert_close(many(given["ids"])["logits"], one(given["ids"])["logits"])
    with torch.inference_mode():
        assert not many(**given)["loss"].requires_grad


@dataclasses.dataclass
class Pair:
    first: object
    rest: list


@on_ranks
def test_objects_among_the_outputs_and_arguments_that_need_gradients():
    one = Function(lambda x, w, unused: (Pair(x @ w, [x.argmax(1), "text"]), None, x), (3, 5), (2,))
    given = [torch.linspace(-1, 2, 21).reshape(7, 3).requires_grad_() for _ in "ab"]
    many = parallel(one, given[0], shard={"x": "S[0], S[0]"})
    outs = [model(x) for model, x in zip((many, one), given)]
    assert outs[0][0].rest[1] == "text" and outs[0][1] is None
    assert_close(outs[0][0].rest[0], outs[1][0].rest[0])
    for out in outs:
        whole(out[0].first).sin().sum().backward()
    assert_alike(many, one)
    assert type(given[0].grad) is torch.Tensor
    assert_close(given[0].grad, given[1].grad)


@on_ranks
def test_each_rank_may_load_its_own_rows():
    (many, one), given = pair(), batch()
    home = many.home("ids")
    rows = {
        name: DTensor.from_local(
            x[home.box].clone(), mesh(), home.placements, shape=x.shape, stride=x.stride()
        )
        for name, x in given.items()
    }
    assert_close(many(**rows)["loss"], one(**given)["loss"])
    rows["ids"] = rows["ids"].redistribute(placements=[Replicate(), Shard(1)])
    assert_close(many(**rows)["loss"], one(**given)["loss"])


@on_ranks
def test_frozen_weights_may_thaw():
    many, one = pair()
    for frozen in True, False:
        for model in many, one:
            model.embed.requires_grad_(not frozen)
        assert_steps_alike(many, one, loss=loss_of, **batch())


@on_ranks
def test_gradients_share_no_memory():
    one = Function(lambda x, a, b, c: ((x + a + b).square() + c.sum()).sum(), (4, 3), (4, 3), (5,))
    many = parallel(one, x := torch.randn(4, 3), shard={"w.0": "S[0], R", "w.1": "S[0], R"})
    for _ in range(2):
        assert_steps_alike(many, one, x)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.Conv2d(5, 2, 1)
        )
        self.register_buffer("level", torch.ones(2, 1, 1))
        self.table = torch.randn(2, 6, 6)

    def forward(self, x):
        y = self.net(x) * self.level * self.table
        self.level = 0.9 * self.level + y.detach().mean()
        return y.square().mean()


@on_ranks
def test_buffers_in_train_and_eval():
    one, x = Normed(), torch.randn(5, 3, 8, 8)
    many = parallel(one, x, shard={"x": "S[0], R", "net.0.weight": "R, S[0]"})
    for training in True, True, False:
        assert many.train(training) is many
        one.train(training)
        assert_steps_alike(many, one, x)


@on_ranks
def test_autocast():
    many, one = pair()
    given = batch()
    with torch.autocast("cpu", torch.bfloat16):
        outs = [model(**given) for model in (many, one)]
    assert outs[0]["logits"].dtype == torch.bfloat16
    for out in outs:
        out["loss"].backward()
    assert_alike(many, one, tolerance=5e-2)
    assert many(**given)["logits"].dtype == torch.float32


@on_ranks
def test_dropout_draws_alike_on_replicas_and_anew_in_each_call():
    one = Function(lambda x, w: F.dropout(x * w, 0.25), (64,))
    many = parallel(one, x := torch.ones(101, 64), shard={"x": "S[0], R", "output": "S[0], R"})
    torch.manual_seed(dist.get_rank())
    out = many(x)
    kept, again = whole(out) != 0, whole(many(x)) != 0
    dist.broadcast(first := kept.clone(), 0)
    assert kept.equal(first) and len(kept.unique(dim=0)) == len(kept)
    assert kept.float().mean() == pytest.approx(0.75, abs=0.02)
    assert (kept & again).float().mean() == pytest.approx(0.75**2, abs=0.02)
    out.sum().backward()
    assert_close(many.w[0].grad, kept.sum(0) / 0.75)


@on_ranks
def test_gradients_under_dropout_are_those_of_the_loss():
    one, given = Decoder(2, dropout=0.3).double(), batch()
    many = parallel(one, kwargs=given, shard=MEGATRON)

    def loss():
        torch.manual_seed(1)
        return many(**given)["loss"]

    (before := loss()).backward()
    with torch.no_grad():
        slope = sum(whole(weight.grad).square().sum() for weight in many.parameters())
        for weight in many.parameters():
            weight += 1e-8 * weight.grad
    assert (loss() - before).item() / 1e-8 == pytest.approx(slope.item(), rel=1e-4)
    assert_close(many.eval()(**given)["loss"], one.eval()(**given)["loss"])


@on_ranks
def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    (first, one), given = pair(), batch()
    second = parallel(Decoder(), kwargs=given, shape=(4,), shard={"*.weight": "S[0]"})
    optimizers = {
        model: torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3) for model in (one, first, second)
    }

    def step(model):
        optimizers[model].zero_grad()
        model(**given)["loss"].backward()
        optimizers[model].step()

    def state(model):
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizers[model])))

    step(one), step(first)
    dcp.save(state(first), checkpoint_id=tmp_path)
    dcp.load(loaded := state(second), checkpoint_id=tmp_path)
    set_state_dict(second, optimizers[second], **loaded)
    step(one), step(second)
    assert_alike(second, one)


@on_ranks
def test_all_ranks_have_the_first_ranks_weights_and_plan():
    one, given = Decoder(), batch()
    torch.manual_seed(dist.get_rank())
    own = [one, Decoder(), Decoder(), Decoder().to("meta")][dist.get_rank()]
    own.head.weight = own.embed.weight
    many = distir.torch.parallelize(own, mesh(), kwargs=given)
    assert_close(many(**given)["loss"], one(**given)["loss"])
    dist.all_gather_object(texts := [None] * 4, many.plan.text(3))
    assert len(set(texts)) == 1 and "aten.addmm" in texts[0]
    assert repr(distir.explain(many.plan))


@on_ranks
def test_a_mesh_of_some_of_the_ranks():
    torch.manual_seed(dist.get_rank() // 2)
    one, given = Decoder(), batch()
    many = distir.torch.parallelize(one, mesh()["b"], kwargs=given, shard={"*.weight": "S[0]"})
    assert_steps_alike(many, one, loss=loss_of, **given)


@pytest.mark.parametrize("by_method", [False, True])
@on_ranks
def test_the_graphs_pass_through_torch_compile(by_method):
    (many, one), seen = pair({"ids": "S[0], R", "embed.weight": "R, S[0]"}, layers=0), []

    def backend(graph, inputs):
        seen.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    if by_method:
        many.compile(backend=backend, fullgraph=True)
    compiled = many if by_method else torch.compile(many, backend=backend)
    for given in batch(), batch():
        for model in compiled, one:
            model(**given)["loss"].backward()
        assert_alike(many, one)
    assert len(seen) == 2 and any(calls(graph, "wait_tensor") for graph in seen)


@pytest.mark.parametrize("layout", ["S[0], S[0]", "S[1], S[2]"])
@on_ranks
def test_split_norms_in_bfloat16_are_as_accurate_as_on_one_device(layout):
    """The mean is far from 0, so statistics or sums that were rounded on the way would show."""
    x, seed = (4 + torch.randn(6, 8, 40)).bfloat16(), torch.randn(6, 8, 40).bfloat16()

    def results(model, dtype):
        out = whole(model(given := x.to(dtype, copy=True).requires_grad_()))
        out.backward(seed.to(dtype))
        return [out, given.grad, *(whole(each.grad) for each in model.parameters())]

    for norm in nn.BatchNorm1d(8), nn.LayerNorm(40), nn.GroupNorm(2, 8), nn.RMSNorm(40):
        shard = {"input" if not isinstance(norm, nn.RMSNorm) else "x": layout}
        many = parallel(norm.bfloat16(), x.clone().requires_grad_(), shard=shard)
        split, one = results(many, torch.bfloat16), results(norm, torch.bfloat16)
        norm.zero_grad()
        for ours, theirs, truth in zip(split, one, results(norm.double(), torch.float64)):
            assert (ours - truth).norm() <= 1.25 * (theirs - truth).norm() + 2**-9 * truth.norm(), norm


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.terms, self.table = None, [1.0, 2.0], torch.arange(4.0)

    def forward(self, x):
        return x * (self.gain or 1) * self.table + sum(self.terms)


@on_ranks
def test_a_change_of_a_plain_attribute_is_seen():
    one, x = Scaled(), torch.randn(3, 4)
    many = parallel(one, x)
    for change in (
        lambda model: setattr(model, "gain", 3.0),
        lambda model: model.terms.append(4.0),
        lambda model: model.table.neg_(),
        lambda model: setattr(model, "table", torch.ones(4)),
    ):
        change(one)
        change(many)
        assert_close(many(x), one(x))
    graphs = many.graphs
    many(x)
    assert many.graphs is graphs


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@on_ranks
def test_a_uniform_draw_is_never_rounded_up_to_one(dtype):
    x = torch.zeros(256, 256, dtype=getattr(torch, dtype))
    for draw in torch.rand_like, lambda x: torch.rand(x.shape, dtype=x.dtype):
        assert 0.99 < whole(parallel(Function(draw), x)(x)).max() < 1
