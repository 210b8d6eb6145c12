import json
import shlex
import sys

import pytest
from typer.testing import CliRunner

from tirlower.cli.app import app


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line in an empty folder. An exception that would reach the user as a traceback is raised."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def invoke(line, status=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False, env={"NO_COLOR": "1"})
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def data(run):
    return lambda line, status=0: json.loads(run(f"{line} --json", status).stdout)
