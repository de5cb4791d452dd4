import json

from benchmarks import conversion
from tests.conversion.trees import without_spawning  # noqa: F401


def test_the_benchmark_times_every_contender(capsys):
    sizes = ["--volumes", "2", "--shape", "8", "8", "8", "--files", "3"]
    conversion.main([*sizes, "--repeats", "1", "--json"])
    results = json.loads(capsys.readouterr().out)
    assert (len(results["conversion"]), results["planning"][0]["files"]) == (3, 3)
