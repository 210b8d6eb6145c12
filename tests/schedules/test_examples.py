import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "ending"),
    [("fused_epilogue", "free of races"), ("custom_schedule", "free of races"), ("mixture_of_experts", "unquantised")],
)
def test_the_example_checks_its_own_result(name, ending, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert ending in capsys.readouterr().out.splitlines()[-1]
