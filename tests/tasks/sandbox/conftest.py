import pytest

from tests.docker_support import IMAGE, LIMITS, running_daemon


@pytest.fixture(scope="module")
def daemon():
    with running_daemon() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def shared_container(daemon):
    return daemon.start(IMAGE, LIMITS)


@pytest.fixture
def container(daemon):
    container = daemon.start(IMAGE, LIMITS)
    yield container
    container.remove()
