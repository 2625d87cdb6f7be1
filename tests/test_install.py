import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_built_wheel_trains_outside_the_checkout(job, tmp_path):
    def python(*arguments, **options):
        return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options)

    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, Path(__file__).parents[1])
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *tmp_path.glob("*.whl"))
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    script = "import forerun.workflow as w; w.init('moe'); print(w.__file__)"
    assert python("-c", script, env=installed).stdout.startswith(str(tmp_path / "site"))
    small = ["--set", "model.like=smollm2-135m", "--set", "model.kv_heads=2"]
    summary = json.loads(python("site/bin/forerun", "train", job, "--json", *small, env=installed).stdout)
    assert summary["steps"] == 12
    assert "Throughput" in (tmp_path / "runs/tiny/report.html").read_text()
