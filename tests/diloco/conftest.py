import shutil

import pytest
from seaweed import Seaweed


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: `weed` is not on the path")
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    try:
        server.wait_until_up()
        yield server
    finally:
        server.process.kill()
        server.process.wait()


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server
