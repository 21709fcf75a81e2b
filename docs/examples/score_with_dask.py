"""Score a partitioned data set on a Dask cluster. It needs `pip install "dask[distributed]"`.

    python docs/examples/score_with_dask.py model.onnxc data/ scores/ [--scheduler ADDRESS]

Each `.npz` file in `data/` is a partition, with an array for each of the model's inputs. Its
outputs go to a file of the same name in `scores/`. All workers must see these three paths, and
need no more of onnxc than its runtime. Without a scheduler, this starts workers on this machine.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, Worker, WorkerPlugin, get_worker

import onnxc


class LoadedModel(WorkerPlugin):
    """Loads the artifact once in each worker, also in one that joins or restarts later."""

    name = "model"

    def __init__(self, path: Path) -> None:
        self.path = path

    def setup(self, worker: Worker) -> None:
        # A call releases the GIL, so Dask's own threads fill the cores with one partition each.
        self.model = onnxc.load(self.path, threads=1)


def score_partition(source: Path, folder: Path) -> Path:
    model = get_worker().plugins[LoadedModel.name].model
    with np.load(source) as feed:
        outputs = model.run(None, dict(feed))
    np.savez(folder / source.name, **{x.name: y for x, y in zip(model.outputs, outputs)})
    return folder / source.name


def score(client: Client, artifact: Path, data: Path, scores: Path) -> list[Path]:
    scores.mkdir(parents=True, exist_ok=True)
    client.register_plugin(LoadedModel(artifact.resolve()))
    partitions = sorted(data.resolve().glob("*.npz"))
    tasks = client.map(score_partition, partitions, folder=scores.resolve(), pure=False)
    return client.gather(tasks)


def local_cluster(workers: int | None = None) -> LocalCluster:
    return LocalCluster(n_workers=workers, host="127.0.0.1", dashboard_address="127.0.0.1:0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in "artifact", "data", "scores":
        parser.add_argument(name, type=Path)
    parser.add_argument("--scheduler", help="the address of a running cluster")
    arguments = parser.parse_args()
    with (
        nullcontext(arguments.scheduler) if arguments.scheduler else local_cluster() as cluster,
        Client(cluster) as client,
    ):
        written = score(client, arguments.artifact, arguments.data, arguments.scores)
    print(f"Scored {len(written)} partitions into {arguments.scores}")


if __name__ == "__main__":
    main()
