import pytest

from ttbundle.spec.load import load_spec
from ttbundle.spec.problems import InvalidSpec
from ttbundle.spec.resolve import to_plan


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Write a spec into the working directory, and load it."""
    monkeypatch.chdir(tmp_path)

    def load(text, name="my.toml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_spec(name).spec

    return load


@pytest.fixture
def plan(load):
    return lambda text: to_plan(load(text), {})


@pytest.fixture
def problems(load):
    def problems(text, name="my.toml"):
        with pytest.raises(InvalidSpec) as caught:
            load(text, name)
        return [str(problem) for problem in caught.value.problems]

    return problems
