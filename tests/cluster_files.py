"""Cluster descriptions for tests."""

import json
from itertools import permutations


def cluster_dict(machines, within=200, between=10, **device):
    """Paddle's cluster JSON for lists of global ids. A bandwidth of None leaves those links out."""
    home = {global_id: at for at, ids in enumerate(machines) for global_id in ids}
    described = [
        {
            "hostname": f"host{at}",
            "devices": [
                {"global_id": global_id, "local_id": local_id, "type": "GPU", **device}
                for local_id, global_id in enumerate(ids)
            ],
            "links": [],
        }
        for at, ids in enumerate(machines)
    ]
    pairs = permutations(home, 2) if between else (pair for ids in machines for pair in permutations(ids, 2))
    for source, target in pairs:
        if bandwidth := within if home[source] == home[target] else between:
            link = {"source_global_id": source, "target_global_id": target, "bandwidth": bandwidth}
            described[home[source]]["links"].append(link)
    return {"machines": described}


def write_cluster(folder, description):
    path = folder / "cluster.json"
    path.write_text(json.dumps(description))
    return path
