"""An MPI job: trains each partitioned folder that is named, and saves its losses and state beside it."""

import sys

import numpy as np

import distir

for folder in sys.argv[1:]:
    batches = np.load(f"{folder}.tokens.npy")
    with distir.Session(folder, dict(np.load(f"{folder}.start.npz")), backend="mpi") as session:
        steps = [session({"ids": tokens[:, :-1], "labels": tokens[:, 1:]}, state=True) for tokens in batches]
    if steps[-1]:
        np.savez(f"{folder}.end.npz", **steps[-1], losses=[step["loss"] for step in steps])
