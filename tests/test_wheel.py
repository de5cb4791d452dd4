"""The main job, from a wheel installed outside the checkout."""

import os
import subprocess
import sys

from tests.scenarios.running import ROOT, linux_only


@linux_only
def test_the_installed_wheel_converts_loads_and_benchmarks(tmp_path):
    site = tmp_path / "site"

    def run(*command):
        env = {**os.environ, "PYTHONPATH": str(site)}
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
    (wheel,) = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    assert (site / "shardloader" / "py.typed").exists()
    assert (site / "shardloader.pth").exists()
    served = "import torch; print(type(iter(torch.utils.data.DataLoader([0], num_workers=1))))"
    assert "RingIterator" in run(site / "bin" / "shardloader", "run", sys.executable, "-c", served)
    run(sys.executable, ROOT / "examples" / "make_demo_data.py", "mri")
    run(site / "bin" / "convert-dataset", "mri", "--to", "arrow")
    load = (
        "import shardloader as s\n"
        "loader = s.ShardLoader('mri.shards', batch_size=2, shuffle=True, num_workers=2)\n"
        "print(s.__file__, sum(int(batch['label'].sum()) for batch in loader))"
    )
    assert run(sys.executable, "-c", load).split() == [str(site / "shardloader/__init__.py"), "16"]
    assert "Recommended" in run(
        site / "bin" / "shardloader", "bench", "mri.shards", "--seconds", "0.1"
    )
