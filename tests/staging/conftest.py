import pytest

import shmrt


@pytest.fixture
def make(nothing_left_behind):
    """Creates staging maps, and closes them after the test."""
    maps = []

    def create(*args, **options):
        maps.append(shmrt.OrderedStagingMap(*args, **options))
        return maps[-1]

    yield create
    for staging in maps:
        staging.close()


@pytest.fixture
def staging(make):
    return make()
