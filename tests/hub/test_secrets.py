"""One rule says what a secret is, wherever a bundle's files go."""

import pytest
from support.scene import MADE_UP_TOKEN
from support.small import put

from ttbundle.runtime.base.secrets import is_secret_file


def test_push_refuses_a_token_in_a_file_that_was_edited_in_the_bundle(scene):
    scene.tt_bundle(weights='repo = "org/model"')
    scene.edit("tt/vllm_models/tt/mine.py", "import os", f'TOKEN = "{MADE_UP_TOKEN}"\nimport os')
    result = scene.ttbundle("push", "tt", "me/tt")
    assert result.returncode == 2
    assert "mine.py" in result.stderr
    assert scene.hub.uploads == []


@pytest.mark.parametrize(
    "token", ["ghp_" + "a" * 36, "AKIA" + "B" * 16, "sk-proj-" + "c" * 48, MADE_UP_TOKEN]
)
def test_a_well_known_token_is_found_even_below_a_notebooks_pictures(tmp_path, token):
    assert is_secret_file(put(tmp_path / "train.ipynb", f'{"picture " * 500_000}login("{token}")'))
    assert not is_secret_file(put(tmp_path / "manual.py", f"{token[:12]} AKIAIOSFODNN7EXAMPLE"))
