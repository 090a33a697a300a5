"""Stages numbered frames for consumer.py. Start the two in any order, with any number of consumers.

python workers/producer.py --frames 200
"""

import argparse
import time

import numpy as np

import shmrt


def put_patiently(staging, number, frame):
    """A full map whose consumers have all died raises rather than hangs. Here, another consumer is worth a wait."""
    while True:
        try:
            return staging.put(number, frame)
        except shmrt.PeerDiedError:
            time.sleep(0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--container", default="")
    options = parser.parse_args()

    # temporary=True: the map goes with the last process that holds it, so a rerun starts clean.
    with shmrt.OrderedStagingMap(
        capacity=8, shared_name="frames", container=options.container, temporary=True
    ) as staging:
        for number in range(options.frames):
            put_patiently(staging, number, np.full((480, 640, 3), number % 256, np.uint8))
        staging.finish()
        staging.join()  # hold the map until it is drained, or it would vanish with a consumer that is killed now
    print(f"all {options.frames} frames are done")


if __name__ == "__main__":
    main()
