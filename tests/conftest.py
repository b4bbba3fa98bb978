import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from bbp.cli import main

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models in several test processes

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_sessionstart(session):
    """A run that is stopped for time still reports its failures. Ctrl-C alone would end only the current command."""

    def stop(*_):
        session.shouldstop = "the time ran out"
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, tmp_path_factory, monkeypatch):
    """Every test runs in an empty folder, with a cache that is not the user's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BBP_DB", raising=False)
    monkeypatch.setenv("BBP_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def shared():
    """Corpora, which are not part of the repository."""
    if not (SHARED / "corpora").is_dir():
        pytest.skip("../shared, with the corpora, is absent")
    return SHARED


@pytest.fixture
def reference():
    """The folder of expected values."""
    return Path(__file__).parent / "reference"


@pytest.fixture
def bbp():
    """Run a command in this process. It must succeed, unless `fails` says that it must not."""

    def run(*arguments, fails=False, **options):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
        assert (result.exit_code != 0) == fails, result.output
        return result

    return run


@pytest.fixture
def start_streaming(monkeypatch):
    """Once this is called, every model is streamed, however small."""
    from bbp.engine.hardware import memory

    fit = memory.fit_budget
    streamed = lambda *arguments, **options: replace(fit(*arguments, **options), stream=True)  # noqa: E731
    return lambda: monkeypatch.setattr(memory, "fit_budget", streamed)
