import pytest

import shmrt
from tests.cli.command import eventually
from tests.support.processes import PATIENCE
from tests.workers.programs import WORKERS, started


def producer(container, frames):
    return started(WORKERS / "producer.py", "--container", container, "--frames", frames)


def consumer(container, seconds=0):
    return started(WORKERS / "consumer.py", "--container", container, "--seconds", seconds)


def output_of(program):
    printed, _ = program.communicate(timeout=PATIENCE)
    assert program.returncode == 0
    return printed.splitlines()


def every_frame(frames):
    return [f"frame {number}: brightness {number}" for number in range(frames)]


def test_the_consumer_may_start_first(container):
    with consumer(container) as early, producer(container, 30) as source:
        assert output_of(early) == every_frame(30)
        assert output_of(source) == ["all 30 frames are done"]
    assert not shmrt.resources(container)


@pytest.mark.parametrize("frames", [3, 30], ids=["the producer has finished", "the producer waits for room"])
def test_no_frame_is_lost_with_a_killed_consumer(container, frames):
    with producer(container, frames) as source:
        with consumer(container, seconds=3600) as victim, shmrt.attach("frames", container, PATIENCE) as staging:
            eventually(lambda: victim.pid in [holder["pid"] for holder in staging.stats()["holders"]])
            victim.kill()
            eventually(lambda: staging.stats()["dead_consumers"] and not staging.stats()["waiters"])
        with consumer(container) as successor:
            assert output_of(successor) == every_frame(frames)
        assert output_of(source) == [f"all {frames} frames are done"]
    assert not shmrt.resources(container)
