"""`check` reads the adapter, and does not run it."""

import pytest
from support.bundles import write_spec

SPEC = 'extends = "smollm2-tt"\n[adapter]\ncode = "adapter"'


@pytest.mark.parametrize("broken", ["host_llama.py", "layers/__init__.py", "layers/attention.py"])
def test_a_syntax_error_in_what_the_adapter_imports_is_named_with_its_line(problems, tmp_path, broken):
    files = {"host_llama.py": "import layers\n", "layers/__init__.py": "from . import attention\n"}
    (tmp_path / "adapter/layers").mkdir(parents=True)
    for name, text in (files | {broken: "import os\ndef broken(:\n"}).items():
        (tmp_path / "adapter" / name).write_text(text)
    [problem] = problems(SPEC)
    assert "adapter.code has a syntax error" in problem
    assert f"adapter/{broken}, line 2" in problem


def test_newer_syntax_and_files_that_nothing_imports_pass(load, tmp_path):
    write_spec(tmp_path / "adapter", 'name = f"{ {"a": 1}["a"] }"\n', "host_llama.py")
    write_spec(tmp_path / "adapter", "print 'a template'\n", "unused.py")
    assert load(SPEC).adapter
