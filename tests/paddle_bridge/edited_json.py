"""Random edits of a saved model, after each of which distir must run it or refuse it with one message.

The tests take a few. For a longer run on any model, with inputs in an .npz:

    python tests/paddle_bridge/edited_json.py MODEL.json INPUTS.npz FIRST_SEED LAST_SEED
"""

import json
import random
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

import distir
from distir.convert.from_xdsl import read
from distir.formats.paddle.json_program import parse_json
from distir.formats.paddle.pdiparams import read_parameters
from distir.runtime.program import parameter_names

JUNK = [None, True, "", 1.5, [], {}, {"#": "NULL"}, 2**31 - 1, -(2**63), 2**40]


def places(item):
    for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
        if key != "OA":  # flags that nothing reads, and a third of the file
            yield item, key
            if isinstance(inner, dict | list):
                yield from places(inner)


def edited(text, seed):
    """Mostly edits that leave the file well formed: another number, or a like part from elsewhere in it."""
    rng, document = random.Random(seed), json.loads(text)
    spots = list(places(document))
    holder, key = rng.choice(spots)
    old, way = holder[key], rng.random()
    if way < 0.1:
        holder[key] = rng.choice(JUNK)
    elif way < 0.2:
        del holder[key]
    elif type(old) in (int, float) and way < 0.8:
        holder[key] = type(old)(rng.choice([0, -1, 1, 2, -3, 7, old + 1, old - 1]))
    else:
        like = [
            each[at] for each, at in spots if at == key and type(each[at]) is type(old) and each[at] != old
        ]
        holder[key] = json.loads(json.dumps(rng.choice(like or JUNK)))
    return json.dumps(document)


def try_edit(text, inputs, seed, kernels=("numpy", "paddle")):
    """How many runs, whole or split along the first input, gave a result. Only a DistirError is caught."""
    programs, results = [], 0
    with suppress(distir.DistirError):
        programs.append(module := parse_json(edited(text, seed)))
        programs.append(
            distir.partition(distir.annotate(module, distir.Mesh([0, 1]), {next(iter(inputs)): "S[0]"}))
        )
    for program in programs:
        for each in kernels:
            with suppress(distir.DistirError):
                distir.run(program, inputs, kernels=each)
                results += 1
    return results


def with_weights(path, inputs):
    names = parameter_names(read(distir.load(path)))
    return inputs | (read_parameters(path.with_suffix(".pdiparams"), names) if names else {})


if __name__ == "__main__":
    model, given = Path(sys.argv[1]), dict(np.load(sys.argv[2]))
    source, given = model.read_text(), with_weights(model, given)
    for number in range(int(sys.argv[3]), int(sys.argv[4]) + 1):
        print(number, try_edit(source, given, number), flush=True)
