import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "AWS_EC2_METADATA_DISABLED": "true"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("reads other people's files from ../shared, which is absent")
    return folder
