"""A loader whose workers are killed at random gives the same epochs as one without workers."""

import contextlib
import os
import signal
import time

import numpy as np

import shmrt


class Augmented:
    def __len__(self):
        return 2_000

    def __getitem__(self, index):
        return {"image": np.random.random(600) + index, "index": index}


def run_round(kills, rng, tally):
    options = {"batch_size": 8, "shuffle": True, "seed": int(rng.integers(2**31))}
    with (
        shmrt.Loader(Augmented(), num_workers=3, **options) as loader,
        shmrt.Loader(Augmented(), num_workers=0, **options) as reference,
    ):
        victims = set()
        while len(victims) < kills:
            expected, slowest, asked = list(reference), None, time.monotonic()
            for batch, wanted in zip(loader, expected, strict=True):
                if slowest is not None:
                    slowest = tally.recoveries[-1] = max(slowest, time.monotonic() - asked)
                assert all(np.array_equal(batch[name], wanted[name]) for name in wanted), "the epoch changed"
                tally.operations += 1
                living = sorted(set(loader.stats()["worker_pids"]) - victims) if rng.random() < 0.1 else []
                if living and len(victims) < kills:
                    time.sleep(rng.uniform(0, 0.001))
                    victims.add(victim := int(rng.choice(living)))
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(victim, signal.SIGKILL)
                    tally.record(slowest := 0.0)
                asked = time.monotonic()
