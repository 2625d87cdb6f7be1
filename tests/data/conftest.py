import pytest
from data.texts import documents

from forerun.data import Tokenizer, prepare
from forerun.job.data_spec import DataSpec


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    Tokenizer.train(documents(40), 500).save(folder)
    return str(folder)


@pytest.fixture(scope="session")
def prepared_of(tmp_path_factory, tokenizer_folder):
    """Prepare sources in a new folder. The tokenizer is ready-made, since training one takes the longest."""

    def run(*sources, **settings):
        spec = DataSpec(sources=list(map(str, sources)), **{"tokenizer": tokenizer_folder, **settings})
        return prepare(spec, tmp_path_factory.mktemp("prepared"))

    return run
