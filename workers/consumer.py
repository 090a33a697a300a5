"""Works through the frames that producer.py stages. Kill it at any moment and start another: no frame is lost.

python workers/consumer.py --seconds 0.05
"""

import argparse
import time
from contextlib import suppress

import shmrt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.05, help="how long the work on a frame takes")
    parser.add_argument("--container", default="")
    options = parser.parse_args()

    # timeout=None waits for the producer to create the map.
    with shmrt.attach("frames", options.container, timeout=None) as staging, suppress(shmrt.StagingFinishedError):
        while True:
            # The frame leaves the map at the end of the block. If this process dies inside, the frame goes back,
            # so the work should be safe to repeat.
            with staging.claim() as (number, frame):
                time.sleep(options.seconds)
                print(f"frame {number}: brightness {frame.mean():.0f}", flush=True)


if __name__ == "__main__":
    main()
