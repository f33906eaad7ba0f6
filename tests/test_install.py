import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, TINY_OPTIONS, build_flags, run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("package_type", ["wheel", "git"])
def test_installed_package_trains_and_generates_without_the_checkout(text_file, package_type):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__"))
    if package_type == "wheel":
        run_python("-m", "pip", "wheel", "--no-deps", "./source")
        package = next(Path().glob("*.whl"))
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *command.split()], cwd="source", check=True)
        package = f"git+{Path('source').absolute().as_uri()}"
    run_python("-m", "pip", "install", "--no-deps", "--target", "installed", package)
    shutil.rmtree("source")

    # Without the editable install's finder, no module can be imported from the checkout.
    script = (
        "import sys\nsys.meta_path = [finder for finder in sys.meta_path if 'editable' not in finder.__module__]\n"
        "import modeling_tinygpt, tinygpt.cli\n"
        "assert all('installed' in module.__file__ for module in (modeling_tinygpt, tinygpt))\n"
        "tinygpt.cli.main()"
    )
    env = {"PYTHONPATH": os.path.abspath("installed")}
    run_python("-c", script, "train", text_file, *build_flags(**TINY_OPTIONS), env=env)
    assert run_python("-c", script, "generate", "runs/book", "The", env=env)[0].startswith("The")
    assert Path("runs/book/modeling_tinygpt.py").exists() and list(Path("installed/bin").glob("tinygpt*"))
