"""Models that are built on the meta device."""

import json
from importlib.util import find_spec

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch_models import MEGATRON, Decoder, Function, batch, loss_of
from torch_ranks import assert_close, assert_steps_alike, calls, on_ranks, parallel, whole

import distir
from distir.errors import CompileError, FormatError, RunError


def on_meta(**options):
    with torch.device("meta"):
        model = Decoder()
    return parallel(model, kwargs=batch(), **({"shard": MEGATRON} | options))


@on_ranks
def test_initial_values_do_not_depend_on_the_mesh():
    models = [on_meta(), on_meta(shape=(4,), shard={"*.weight": "S[0]"})]
    with pytest.raises(RunError, match=r"embed.weight is on the meta device"):
        models[0](**batch())
    for model in models:
        weight = model.embed.weight
        torch.manual_seed(dist.get_rank())
        distir.torch.initialize(model)
        assert model.head.weight is weight and weight.requires_grad
    for first, second in zip(*(model.parameters() for model in models)):
        assert_close(first, whole(second))
    torch.manual_seed(0)
    (one := Decoder()).load_state_dict({name: whole(x) for name, x in models[0].state_dict().items()})
    assert one.layers[0].norm.weight.eq(1).all() and one.layers[0].up.weight.abs().max() <= 12**-0.5
    assert_steps_alike(models[0], one, loss=loss_of, **batch())


@on_ranks
def test_an_initializer_may_write_to_any_part():
    with torch.device("meta"):
        model = Function(lambda x, *weights: sum(w.sum() for w in weights) * x, *[(201, 99)] * 3)
    many = parallel(model, torch.ones(()), shard={"w.*": "S[0], S[1]"})

    def init(model):
        nn.init.normal_(model.w[0], 1.0, 2.0)[150].zero_()
        nn.init.trunc_normal_(model.w[1], std=1.0, a=-0.5, b=2.0)
        model.w[2].data.uniform_(-3, 1)

    with pytest.raises(CompileError, match=r"nothing gives w.1, w.2 a value"):
        distir.torch.initialize(many, lambda model: model.w[0].zero_())
    distir.torch.initialize(many, init)
    init(one := Function(None, *[(201, 99)] * 3).requires_grad_(False))
    assert not whole(many.w[0])[150].any()
    shares = torch.linspace(0.05, 0.95, 10)
    for got, wanted in zip(map(whole, many.w), one.w):
        torch.testing.assert_close(got.quantile(shares), wanted.quantile(shares), atol=0.12, rtol=0)
        assert torch.corrcoef(got[:150]).fill_diagonal_(0).abs().max() < 0.55


@on_ranks
def test_safetensors_in_several_files(tmp_path):
    one, many = Decoder(), on_meta()
    state = {name: x for name, x in one.state_dict().items() if name != "embed.weight"}
    files = {name: f"{at % 2}.safetensors" for at, name in enumerate(state)}
    if dist.get_rank() == 0:
        for file in set(files.values()):
            save_file({name: x.double() for name, x in state.items() if files[name] == file}, tmp_path / file)
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        save_file(state | {"head.weight": torch.ones(2)}, tmp_path / "other")
    dist.barrier()
    for path, message in {
        "0.safetensors": "lacks .*layers.0.norm.bias",
        "other": r"head.weight is \[2\], but the model's is \[23, 12\]",
        "model.safetensors.index.json": "cannot read it as safetensors",
        "absent": "cannot read",
    }.items():
        with pytest.raises(FormatError, match=message):
            distir.torch.load_safetensors(many, tmp_path / path)
        assert all(weight.is_meta for weight in many.parameters())
    distir.torch.load_safetensors(many, tmp_path)
    assert_steps_alike(many, one, loss=loss_of, **batch())


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
@on_ranks
def test_llama_from_its_own_files(tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 21, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=23)
    one, given = transformers.LlamaForCausalLM(config), batch()
    given["input_ids"] = given.pop("ids")
    one.save_pretrained(tmp_path)
    dist.barrier()
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    many = parallel(model, kwargs=given, shard={"input_ids": "S[0], R", "*.[qkv]_proj.weight": "R, S[0]"})
    distir.torch.load_safetensors(many, tmp_path)
    assert_steps_alike(many, one, loss=lambda out: out.loss, **given)
    assert calls(many.graphs.forward, "flash_attention") == 1
    assert_close(*(model(**given).past_key_values.layers[0].keys for model in (many, one)))
    assert many.config is many.original.config
