"""Run under torchrun: takes some steps of global batches of 12, from the saved state if there is one."""

import itertools
import json
import sys
from pathlib import Path

import torch.distributed as dist

import shmrt

if __name__ == "__main__":
    folder, container, steps = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    dist.init_process_group("gloo")
    numbers = shmrt.LMDBDataset(folder / "numbers").as_array("int64", ())
    counts = shmrt.DenseHashTable("int64", "int64", shared_name="counts", container=container, temporary=True)
    loader = shmrt.Loader(numbers, 12 // dist.get_world_size(), shuffle=True, seed=0, num_workers=1, rank="auto")
    if (folder / "state.json").exists():
        loader.load_state_dict(json.loads((folder / "state.json").read_text()))
    batches = []
    for batch in itertools.islice(loader, steps):
        counts.add(batch, 1)
        batches.append(batch.tolist())
        dist.barrier()  # would hang if the ranks had different numbers of batches
    counted = counts.export()[0].tolist()
    with open("/proc/self/maps") as maps:
        segments = sorted({line.split()[4] for line in maps if "/dev/shm/" in line and "pym-" not in line})
    reports = [None] * dist.get_world_size()
    dist.all_gather_object(reports, {"batches": batches, "counted": counted, "segments": segments})
    if dist.get_rank() == 0:
        (folder / "report.json").write_text(json.dumps(reports))
        (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    dist.destroy_process_group()
