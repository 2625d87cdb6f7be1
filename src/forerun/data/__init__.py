"""Datasets: read, filter, deduplicate, split, tokenize, pack and sample training sequences."""

from forerun.data.folder import PreparedDataset, is_prepared
from forerun.data.pipeline import prepare
from forerun.data.readers.file_types import SourceMissingError
from forerun.data.readers.files import read_texts
from forerun.data.recipe import is_prepared_from
from forerun.data.sampler import SequenceSampler
from forerun.data.token_stream import IGNORED_TARGET
from forerun.data.tokenizer import Tokenizer

__all__ = [
    "IGNORED_TARGET",
    "PreparedDataset",
    "SequenceSampler",
    "SourceMissingError",
    "Tokenizer",
    "is_prepared",
    "is_prepared_from",
    "prepare",
    "read_texts",
]
