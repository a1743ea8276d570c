"""GPT-2 with its published weights, sharded as Megatron does, generating text. Needs distir[gpt2].

    python examples/gpt2.py --ranks 2                  two simulated ranks
    mpiexec -n 4 python examples/gpt2.py --mpi         a process for each rank
    python examples/gpt2.py --ranks 2 --compare        also check the logits; needs torch and transformers

One program serves the prompt and every later token, as its sequence lengths are dynamic. The keys and
values of earlier tokens stay on the ranks that own their heads.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

import distir

MEGATRON = {
    "wte.weight": "S[0]",
    "*.attn.[qkv].weight": "S[1]",
    "*.mlp.c_fc.weight": "S[1]",
    "*.c_proj.weight": "S[0]",
    "*.cache.*": "S[2]",
    "logits": "S[2]",
}
TOLERANCE = 1e-3


def linear(b, name, x, width):
    y = b.op("matmul", x, b.parameter(f"{name}.weight", [x.shape[-1], width]))
    return b.op("add", y, b.parameter(f"{name}.bias", [width]))


def layer_norm(b, name, x, config):
    gain, bias = (b.parameter(f"{name}.{role}", x.shape[-1:]) for role in ("weight", "bias"))
    return b.op("layer_norm", x, gain, bias, begin_norm_axis=2, epsilon=config["layer_norm_epsilon"])


def attention(b, name, x, config):
    width, heads = config["n_embd"], config["n_head"]

    def by_head(role):
        return b.op("reshape", linear(b, f"{name}.{role}", x, width), [0, 0, heads, width // heads])

    def with_past(role):
        past = b.input(f"{name}.cache.{role}", [1, -1, heads, width // heads])
        b.output(f"{name}.cache.{role}", both := b.op("concat", [past, by_head(role)], 1))
        return both

    mixed = b.op("flash_attn", by_head("q"), with_past("k"), with_past("v"), None, None, causal=True)
    return linear(b, f"{name}.c_proj", b.op("reshape", mixed, [0, 0, width]), width)


def layer(b, name, x, config):
    width = config["n_embd"]
    x = b.op("add", x, attention(b, f"{name}.attn", layer_norm(b, f"{name}.ln_1", x, config), config))
    h = layer_norm(b, f"{name}.ln_2", x, config)
    h = b.op("gelu", linear(b, f"{name}.mlp.c_fc", h, config.get("n_inner") or 4 * width), approximate=True)
    return b.op("add", x, linear(b, f"{name}.mlp.c_proj", h, width))


def gpt2(config):
    """From new tokens and the caches to the logits, the likeliest next tokens and longer caches."""
    b = distir.Builder()
    words = b.parameter("wte.weight", [config["vocab_size"], config["n_embd"]])
    places = b.parameter("wpe.weight", [config["n_positions"], config["n_embd"]])
    ids, positions = (b.input(name, [1, -1], "int64") for name in ("ids", "positions"))
    x = b.op("add", b.op("embedding", ids, words), b.op("embedding", positions, places))
    for index in range(config["n_layer"]):
        x = layer(b, f"h.{index}", x, config)
    logits = b.op("matmul", layer_norm(b, "ln_f", x, config), words, transpose_y=True)
    b.output("logits", logits)
    b.fetch("likeliest", b.op("argmax", logits, 2, dtype="int64"))
    return b.module()


def partitioned(config, ranks):
    mesh = distir.Mesh(list(range(ranks)), names=("tp",))
    return distir.partition(distir.annotate(gpt2(config), mesh, MEGATRON))


def load_weights(path, plan):
    """The weights that a plan takes, memory-mapped, with q, k and v apart so that each splits by head."""
    weights = {}
    for name, stored in distir.read_arrays(path).items():
        name = name.removeprefix("transformer.")
        if ".c_attn." in name:
            weights |= zip((name.replace("c_attn", role) for role in "qkv"), np.split(stored[...], 3, -1))
        else:
            weights[name] = stored
    # Published checkpoints hold each layer's causal mask too.
    return {name: array for name, array in weights.items() if name in plan.manifest.inputs}


def generate(session, prompt, count, keep_logits=False):
    """The next `count` tokens, chosen greedily, and if asked the logits of all tokens but the last."""
    caches = {name: port.tensor.shape for name, port in session.manifest.inputs.items() if ".cache." in name}
    empty = {name: np.empty((1, 0, *shape[2:]), np.float32) for name, shape in caches.items()}
    shards = session.scatter({"ids": [prompt], "positions": [range(len(prompt))], **empty})
    tokens, logits = [], []
    for position in range(len(prompt), len(prompt) + count):
        results = session.run_shards(shards)
        tokens.append(int(results[session.ranks[0]]["likeliest"][0, -1]))
        if keep_logits:
            logits.append(session.gather(results, everywhere=True)["logits"][0])
        step = session.scatter({"ids": [tokens[-1:]], "positions": [[position]], **empty})
        shards = {rank: step[rank] | {name: results[rank][name] for name in caches} for rank in results}
    return tokens, np.concatenate(logits) if logits else None


def reference_logits(folder, ids):
    import torch
    from transformers import GPT2LMHeadModel

    with torch.no_grad():
        return GPT2LMHeadModel.from_pretrained(folder)(torch.tensor([ids])).logits[0].numpy()


def model_folder(model):
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import hf_hub_download

    files = [hf_hub_download(model, name) for name in ("config.json", "tokenizer.json", "model.safetensors")]
    return Path(files[0]).parent


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--prompt", default="The quickest way to multiply two matrices is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--compare", action="store_true", help="check the logits against transformers")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--ranks", type=int, default=1, help="how many ranks to simulate")
    where.add_argument("--mpi", action="store_true", help="run a rank in each process of mpiexec")
    return parser.parse_args()


def main(args, ranks, leads):
    from tokenizers import Tokenizer

    folder = model_folder(args.model)
    config = json.loads((folder / "config.json").read_text("utf-8"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(args.prompt).ids
    if not prompt or not 0 < args.tokens <= config["n_positions"] - len(prompt):
        raise distir.DistirError(
            f"give a prompt and --tokens that total at most {config['n_positions']} tokens"
        )
    plan = partitioned(config, ranks)
    weights = load_weights(folder / "model.safetensors", plan)
    with distir.Session(plan, weights, backend="mpi" if args.mpi else "sim") as session:
        # The first run also pages the weights in, so the second is the one timed.
        _, logits = generate(session, prompt, args.tokens if args.compare else 1, args.compare)
        start = time.perf_counter()
        tokens, _ = generate(session, prompt, args.tokens)
        seconds = time.perf_counter() - start
    if not leads:
        return
    print(tokenizer.decode(prompt + tokens))
    print(
        f"ranks: {ranks}; {plan.report.collectives} collectives a token; {args.tokens / seconds:.1f} tokens/s"
    )
    if args.compare:
        difference = np.abs(logits - reference_logits(folder, prompt + tokens[:-1])).max()
        print(f"the logits differ from those of transformers by at most {difference:.1e}")
        if not difference <= TOLERANCE:
            raise distir.DistirError(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    args = parse_arguments()
    ranks, leads = args.ranks, True
    if args.mpi:
        from mpi4py.MPI import COMM_WORLD

        ranks, leads = COMM_WORLD.size, COMM_WORLD.rank == 0
    try:
        main(args, ranks, leads)
    except distir.DistirError as error:  # every process has the same one
        sys.exit(f"gpt2: error: {error}" if leads else 1)
