"""Trains a small classifier on an LMDB, and resumes where it stopped, even in mid-epoch or on other ranks.

    python workers/train_lmdb.py [PATH] [--epochs 3] [--checkpoint FILE]
    torchrun --nproc-per-node 2 workers/train_lmdb.py ...

PATH holds Caffe Datum records, such as MNIST or CIFAR-10. Without it, the script makes up a dataset of striped images.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shmrt

GLOBAL_BATCH = 64
SAVE_EVERY = 100


def made_up_samples(folder):
    """2,000 noisy images, each with a bright row that its label chooses."""
    generator = np.random.default_rng(0)
    images, labels = generator.integers(0, 128, (2000, 1, 20, 20), np.uint8), generator.integers(0, 10, 2000)
    images[np.arange(2000), 0, 2 * labels] = 255
    path = Path(folder, "stripes.lmdb")
    shmrt.write_lmdb(path, (bytes([label]) + image.tobytes() for image, label in zip(images, labels, strict=True)))
    return shmrt.LMDBSamples(path, decode=decode_stripes)


def decode_stripes(value):
    return np.frombuffer(value, np.uint8, offset=1).reshape(1, 20, 20), value[0]


def augment(sample):
    """Runs in the workers. Its random draws depend only on the loader's seed and on the batch."""
    pixels, label = sample
    image = torch.from_numpy(pixels / np.float32(255))
    return image + 0.05 * torch.randn_like(image), label


def train(samples, epochs, classes, checkpoint):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    loader = shmrt.Loader(
        samples, GLOBAL_BATCH // ranks, shuffle=True, seed=0, transform=augment, rank=rank, world_size=ranks
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(samples[0][0].size, 128), nn.ReLU(), nn.Linear(128, classes))
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"loader": loader, "model": model, "optimizer": optimizer}
    if checkpoint and checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    network = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    def save():
        if checkpoint and rank == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)

    with loader:
        for epoch in range(loader.epoch, epochs):
            right = seen = 0
            for step, (images, labels) in enumerate(loader, 1):
                scores = network(images)
                optimizer.zero_grad()
                nn.functional.cross_entropy(scores, labels).backward()
                optimizer.step()
                right, seen = right + int((scores.argmax(1) == labels).sum()), seen + len(labels)
                if step % SAVE_EVERY == 0:
                    save()
            save()
            if rank == 0 and seen:
                print(
                    f"epoch {epoch}: training accuracy {right / seen:.1%}, bottleneck: {loader.stats()['bottleneck']}"
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path)
    options = parser.parse_args()
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        samples = shmrt.LMDBSamples(options.path) if options.path else made_up_samples(folder)
        with samples:
            train(samples, options.epochs, options.classes, options.checkpoint)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
