import libraries
import pytest


@pytest.fixture
def one_variant(monkeypatch):
    libraries.with_one_variant(monkeypatch)
