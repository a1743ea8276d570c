"""Fine-tunes distilgpt2 on a text, saves, and resumes on any mesh. Needs distir[torch] and transformers.

    torchrun --standalone --nproc-per-node 2 examples/torch_finetune.py --mesh 2x1 --until 3
    torchrun --standalone --nproc-per-node 2 examples/torch_finetune.py --mesh 1x2 --until 6 --compare

The mesh is data-parallel ranks by tensor-parallel ranks. No rank ever holds the whole of a split weight.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from huggingface_hub import snapshot_download
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import distir.torch

ROWS, LENGTH = 3, 32
SHARD = {
    "input_ids": "S[0], R",
    "*.c_fc.weight": "R, S[1]",
    "*.c_proj.weight": "R, S[0]",
    "*.wte.weight": "R, S[0]",
}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # so that runs can be compared


def train(model, optimizer, batches):
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def fine_tune(folder, batches, mesh, checkpoint):
    """The losses of the batches that the checkpoint has not yet seen."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder, use_cache=False, **NO_DROPOUT)
        )
    model = distir.torch.parallelize(model, mesh, kwargs=batches[0], shard=SHARD)
    distir.torch.load_safetensors(model, folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def state(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model_state_dict": weights, "optim_state_dict": moments, "step": step}

    start = 0
    if checkpoint.exists():
        dcp.load(stored := state(0), checkpoint_id=checkpoint)
        start = stored.pop("step")
        set_state_dict(model, optimizer, **stored)
    losses = dict(enumerate(train(model, optimizer, batches[start:]), start))
    dcp.save(state(len(batches)), checkpoint_id=checkpoint)
    return losses


def on_one_device(folder, batches):
    model = AutoModelForCausalLM.from_pretrained(folder, use_cache=False, **NO_DROPOUT).train()
    return list(train(model, torch.optim.AdamW(model.parameters(), lr=1e-4), batches))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a GPT-2's name on the hub, or its folder"
    )
    parser.add_argument(
        "--text", type=Path, default=Path(__file__), help="what to learn; by default this file"
    )
    parser.add_argument("--mesh", default="2x1")
    parser.add_argument("--until", type=int, default=3, help="the step to stop at")
    parser.add_argument("--checkpoint", type=Path, default=Path("build/distilgpt2"))
    parser.add_argument("--compare", action="store_true", help="also train on one device")
    args = parser.parse_args()

    files = ["*.json", "*.txt", "model.safetensors"]
    folder = args.model if os.path.isdir(args.model) else snapshot_download(args.model, allow_patterns=files)
    ids = torch.tensor(
        AutoTokenizer.from_pretrained(folder, model_max_length=1 << 60).encode(args.text.read_text())
    )
    rows = ids.unfold(0, LENGTH, LENGTH).split(ROWS)
    batches = [dict.fromkeys(["input_ids", "labels"], rows[step % len(rows)]) for step in range(args.until)]

    mesh = init_device_mesh(
        "cuda" if torch.cuda.is_available() else "cpu", tuple(map(int, args.mesh.split("x")))
    )
    losses = fine_tune(folder, batches, mesh, args.checkpoint)
    if dist.get_rank() == 0:
        alone = on_one_device(folder, batches) if args.compare else None
        for step, loss in losses.items():
            print(f"step {step}: loss {loss:.5f}" + (f", on one device {alone[step]:.5f}" if alone else ""))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
