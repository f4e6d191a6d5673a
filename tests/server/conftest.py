import pytest
from servers import Served, save_model


@pytest.fixture(scope="session")
def shared_server():
    with Served() as server:
        yield server


@pytest.fixture
def served(shared_server):
    yield shared_server
    shared_server.reset()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))
