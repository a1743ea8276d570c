"""examples/torch_finetune.py on a tiny random GPT-2."""

import runpy
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch
from torch_ranks import mesh, on_ranks


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
@on_ranks
def test_it_resumes_on_another_mesh_with_one_devices_losses(tmp_path):
    import transformers

    script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/torch_finetune.py")))
    config = transformers.GPT2Config(vocab_size=23, n_positions=8, n_embd=12, n_layer=1, n_head=3)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    torch.distributed.barrier()
    batches = [dict.fromkeys(["input_ids", "labels"], torch.randint(23, (3, 8)))] * 4
    losses = script.fine_tune(tmp_path, batches[:2], mesh(2, 2), tmp_path / "saved")
    later = script.fine_tune(tmp_path, batches, mesh(1, 4), tmp_path / "saved")
    assert list(later) == [2, 3]
    assert list((losses | later).values()) == pytest.approx(script.on_one_device(tmp_path, batches), abs=1e-5)
