import pytest
import tvm


def pytest_collection_modifyitems(items):
    if tvm.cuda().exist:
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
