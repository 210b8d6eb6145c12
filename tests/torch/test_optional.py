import importlib
import sys

import pytest


def test_without_torch_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "tirlower.torch", raising=False)
    with pytest.raises(ModuleNotFoundError, match="pip install torch"):
        importlib.import_module("tirlower.torch")
