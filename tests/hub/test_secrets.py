"""One rule says what a secret is, wherever a bundle's files go."""

from support.scene import MADE_UP_TOKEN


def test_push_refuses_a_token_in_a_file_that_was_edited_in_the_bundle(scene):
    scene.tt_bundle(weights='repo = "org/model"')
    scene.edit("tt/vllm_models/tt/mine.py", "import os", f'TOKEN = "{MADE_UP_TOKEN}"\nimport os')
    result = scene.ttbundle("push", "tt", "me/tt")
    assert result.returncode == 2
    assert "mine.py" in result.stderr
    assert scene.hub.uploads == []
