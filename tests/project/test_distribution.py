import json
import re
import shutil
import sys
from pathlib import Path

import openai
import pytest
from support.bundles import REPO, clean_env, run, succeeds, ttbundle

UV = Path(sys.executable).with_name("uv")


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """The `ttbundle` command, from a wheel and from a git URL, whose source is then deleted."""
    folder = tmp_path_factory.mktemp("distribution")
    source = folder / "source"
    for name in ("ttbundle", "bundles", "vllm_models"):
        shutil.copytree(REPO / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPO / name, source)
    for words in (["init"], ["add", "."], ["-c", "user.name=x", "-c", "user.email=x@x", "commit", "-m", "x"]):
        succeeds(run("git", *words, cwd=source))
    succeeds(run(UV, "build", source, "-o", folder))
    origins = {"wheel": next(folder.glob("*.whl")), "git": f"git+{source.as_uri()}"}
    for name, origin in origins.items():
        succeeds(run(UV, "venv", "--python", sys.executable, folder / name))
        succeeds(run(UV, "pip", "install", "--python", folder / name, origin))
    shutil.rmtree(source)
    return {name: folder / name / "bin/ttbundle" for name in origins}


@pytest.mark.stack
@pytest.mark.parametrize("spec", ["smollm2", "smollm2-tt"])
def test_every_way_of_installing_ttbundle_builds_the_same_bundle(installs, tmp_path, spec):
    succeeds(ttbundle("build", spec, "-o", tmp_path / "checkout"))
    for name, command in installs.items():
        succeeds(run(command, "build", spec, "-o", name, cwd=tmp_path))
        assert files_of(tmp_path / name) == files_of(tmp_path / "checkout")


@pytest.mark.stack
def test_ttbundle_from_its_wheel_serves_smollm2(installs, cpu_bundle, tmp_path):
    command = [installs["wheel"], "serve", "smollm2", "--output", cpu_bundle]
    try:
        started = succeeds(run(*command, "--detach", "--json", "--port", "0", cwd=tmp_path))
        url = f"http://127.0.0.1:{json.loads(started.stdout)['port']}/v1"
        answer = openai.OpenAI(base_url=url, api_key="none").chat.completions.create(
            model="smollm2",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=16,
        )
    finally:
        run(installs["wheel"], "stop", cpu_bundle)
    assert "Paris" in answer.choices[0].message.content


def test_install_sh_refuses_another_platform(tmp_path):
    (tmp_path / "uname").write_text("#!/bin/sh\necho Darwin arm64\n")
    (tmp_path / "uname").chmod(0o755)
    result = run(REPO / "install.sh", env=clean_env(PATH=f"{tmp_path}:/usr/bin:/bin"))
    assert (result.returncode, "Linux x86_64 only" in result.stderr) == (1, True)


@pytest.mark.parametrize(("words", "offered"), [("bui", "plain,build"), ("build qw", "plain,qwen36-base")])
def test_the_shell_completes_commands_and_catalog_names(words, offered):
    asking = {"COMP_WORDS": f"ttbundle {words}", "COMP_CWORD": len(words.split())}
    assert offered in ttbundle(env=clean_env(_TTBUNDLE_COMPLETE="bash_complete", **asking)).stdout.split()


def test_every_link_between_the_docs_leads_somewhere():
    for page in (REPO / "README.md", *REPO.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
