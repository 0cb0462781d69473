import os
import shutil
import subprocess
import sys

import pytest
import tiny

pytestmark = pytest.mark.slow

CHECK = """
import pathlib, runpy, multi_token
from multi_token.checkpoints.manifest import read_manifest, verify_files
from multi_token.checkpoints.hub import read_zoo
from multi_token.settings.recipes import find_config, read_recipe
home = pathlib.Path(multi_token.__file__).parent
assert home.parent.name == "site", home
assert read_recipe("quickstart") and find_config("configs/zero2.json").is_relative_to(home)
folder = pathlib.Path(read_zoo()["smol-omni"].location)
assert folder.is_relative_to(home)
verify_files(folder, read_manifest(folder / "multi_token.json"))
runpy.run_path(str(home.parent / "bin/multi-token"), run_name="__main__")
"""


def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(trained, data, tmp_path):
    root, site = tiny.ROOT, tmp_path / "site"
    clutter = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__", "tests")
    source = shutil.copytree(root, tmp_path / "source", ignore=clutter)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, *tmp_path.glob("*.whl")],
        check=True,
    )
    for folder, inside in (("multi_token", ""), ("configs", "configs"), ("model_zoo", "model_zoo")):
        files = [path.relative_to(source / folder) for path in (source / folder).rglob("*") if path.is_file()]
        assert not [file for file in files if not (site / "multi_token" / inside / file).is_file()]
    outside = {"cwd": data, "env": {**os.environ, "PYTHONPATH": str(site)}, "text": True}
    command = [sys.executable, "-c", CHECK, "chat", "--model_lora_path", trained, "<image> What is this?", "red.png"]
    answer = subprocess.check_output(command, **outside)
    assert answer.splitlines()[-1] == "red"
