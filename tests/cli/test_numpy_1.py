"""The commands, where pyarrow refuses the NumPy that is installed."""

import pytest

from tests.test_extras import UNDER_NUMPY_1, needs_a_pyarrow_that_refuses, run_python


@needs_a_pyarrow_that_refuses
@pytest.mark.parametrize(
    ("module", "arguments"),
    [("convert", [".", "--to", "arrow"]), ("main", ["inspect", "."]), ("main", ["nnunet", "4"])],
)
def test_a_refusal_of_numpy_1_is_one_line_with_the_command(module, arguments):
    code = f"{UNDER_NUMPY_1}from shardloader.cli.{module} import main; main()"
    result = run_python(code, *arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("error: ") and 'run: pip install "numpy<2" "pyarrow<26"' in line
