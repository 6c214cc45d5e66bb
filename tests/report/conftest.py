import pytest
from synthetic_runs import SUITE

from gcdbench.storage.store import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty store, whose audits are complete with the attacks of SUITE."""
    monkeypatch.setattr("gcdbench.report.audit.coverage.get_audit_suite", lambda norm: SUITE)
    return Store(tmp_path)
