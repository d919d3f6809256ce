"""The folders import each other in one direction, as docs/contributing.md says."""

import re
from pathlib import Path

import cflat_jax

ROWS = "optim diagnostics backends onnx models data training methods "
ROWS += "config storage report experiment cli"


def test_each_folder_imports_only_from_those_before_it():
    folders, upward = ROWS.split(), []
    for number, folder in enumerate(folders):
        files = list(Path(cflat_jax.__file__).with_name(folder).rglob("*.py"))
        assert files
        for file in files:
            imported = re.findall(r"(?:from|import) cflat_jax\.(\w+)", file.read_text("utf-8"))
            upward += [(file.name, name) for name in imported if name in folders[number + 1 :]]
    assert upward == []


def test_the_tests_have_the_folders_of_the_source():
    def folders(root):
        return {file.parent.relative_to(root).as_posix() for file in root.rglob("__init__.py")}

    source, tests = folders(Path(cflat_jax.__file__).parent), folders(Path(__file__).parent)
    assert tests - source == {"benchmarks", "release"}
    assert source - tests == {"backends/cpu", "config/presets"}
