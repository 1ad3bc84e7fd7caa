import pytest
from support.hub import LocalHub
from support.mirror import Mirror


@pytest.fixture(scope="package")
def hub():
    with LocalHub() as server:
        yield server


@pytest.fixture(scope="package")
def shared_mirror(installer_tools, tmp_path_factory):
    with Mirror(tmp_path_factory.mktemp("mirror")) as mirror:
        yield mirror
