import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.terminal import on_terminal, screen

from ttbundle.cli.common import cli as CLI
from ttbundle.cli.help import GROUPS, SUBCOMMANDS
from ttbundle.runtime.base.console import wrap
from ttbundle.runtime.base.progress import BYTES, Meter

ROOT = CLI.context_class(CLI, info_name="ttbundle")
COMMANDS = {name: CLI.commands[name] for name in CLI.list_commands(ROOT)}
COMMANDS |= {
    f"{name} {below}": command
    for name, group in COMMANDS.items()
    for below, command in getattr(group, "commands", {}).items()
}
TTBUNDLE = (sys.executable, "-m", "ttbundle")


def python(code, **env):
    imports = "import time; from ttbundle.runtime.base import console, errors, progress\n"
    return on_terminal(sys.executable, "-c", imports + code, env=os.environ | {"TERM": "xterm"} | env)


def test_every_command_is_in_one_group():
    listed = [name for group in (*GROUPS.values(), SUBCOMMANDS) for name in group]
    assert sorted(listed) == sorted(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_fits_80_columns_and_has_an_example_that_parses(name):
    context = COMMANDS[name].context_class(COMMANDS[name], ROOT, name, terminal_width=78)
    text = COMMANDS[name].get_help(context)
    assert [line for line in text.splitlines() if len(line) > 80] == []
    command, words = CLI, shlex.split(text.rpartition("Example:")[2].partition(">")[0])[1:]
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    parser = command.make_parser(command.context_class(command, **command.context_settings))
    assert parser.parse_args(words)[1] == []


def test_the_help_has_whole_summaries_by_kind_of_work():
    shown = screen(on_terminal(*TTBUNDLE, "--help"))
    assert [line[:-1] for line in shown if line[:-1] in GROUPS] == ["Run", "Author", "Ship", "Maintain"]
    words = " ".join(" ".join(shown).split())
    for name, command in CLI.commands.items():
        assert f" {name} {' '.join(command.help.split()).partition('. ')[0]}" in words


def test_the_help_of_serve_has_the_options_of_run_sh(scene):
    scene.cpu_bundle("a")
    _, _, options = scene.run_sh("a", "--help").stdout.partition("Serving:")
    assert "--detach" in options
    assert options in scene.must("serve", "--help").stdout
    assert "--enforce-eager" in scene.must("serve", "a", "--help=all").stdout


@pytest.mark.parametrize("folder", ["a", "my 'odd' $folder"])
def test_a_hint_is_a_command_that_works_from_where_the_user_stands(scene, folder):
    scene.cpu_bundle("a").rename(scene / folder)
    for refused in (scene.run_sh(folder, "--force"), scene.ttbundle("serve", folder, "--force")):
        hint = refused.stderr.splitlines()[-1].removeprefix("See ").removesuffix(".")
        path = f"{Path(sys.executable).parent}:{os.defpath}"
        assert "--detach" in scene.run("bash", "-c", hint, PATH=path).stdout
    hint = scene.ttbundle("status", folder).stderr.partition("Start one with ")[2].partition(". If")[0]
    assert shlex.split(hint) == [f"./{folder}/run.sh"]


def test_a_hint_brings_the_state_that_the_server_has(scene):
    scene.cpu_bundle("a")
    state = {"TTBUNDLE_STATE_DIR": str(scene / "my state")}
    begun = scene.run_sh("a", "--detach", "--no-wait", "--port", "0", **state)
    try:
        assert "PORT" in scene.run("bash", "-c", begun.stdout.partition("how far it is: ")[2]).stdout
    finally:
        scene.run_sh("a", "--stop", "--force", **state)


@given(st.text("ab `:/.-\n'", max_size=60), st.integers(0, 30))
def test_wrapping_changes_only_the_space_between_words(text, width):
    assert wrap(text, width).split() == text.split()


def test_a_command_is_never_broken_across_lines():
    assert wrap(
        "Free some with `ttbundle caches ./a --prune`, or stop it: ./a/run.sh --stop --port 1", 20
    ) == ("Free some with\n`ttbundle caches ./a --prune`,\nor stop it:\n./a/run.sh --stop --port 1")


def test_a_download_shows_its_rate_and_the_time_left(monkeypatch):
    meter, clock = Meter(), iter([0, 10, 50, 60])
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    lines = [str(meter.read("Downloading", done * 10**6, 4 * 10**9, BYTES)) for done in (0, 400, 800, 900)]
    assert lines[:2] == [
        "Downloading: 0 B of 4.0 GB",
        "Downloading: 400 MB of 4.0 GB, 40 MB/s, 1 min 31 s left",
    ]
    assert ", 10 MB/s, " in lines[3]


@pytest.mark.parametrize(
    ("ending", "left"),
    [
        ("print('done')", ["done"]),
        ("raise errors.Failure('it broke', 'Fix it.')", ["error: it broke", "Fix it."]),
    ],
)
def test_no_line_of_progress_outlasts_its_work(ending, left):
    loop = "for _ in progress.track('Copying', range(3), 3, 'files'): time.sleep(0.11)"
    written = python(f"def work():\n {loop}\n {ending}\nerrors.exit_code_of(work)")
    assert "2 of 3 files" in written
    assert screen(written) == left


@pytest.mark.parametrize(
    ("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_a_terminal_gets_colour_unless_it_is_turned_off(env, coloured):
    written = python("console.say('error: no')", **{"NO_COLOR": ""} | env)
    assert ("\x1b[31m" in written, screen(written)) == (coloured, ["error: no"])


def test_a_table_fits_the_terminal_and_shows_control_characters_escaped():
    rows = [("NAME", "ABOUT"), ("a\x1b[2J", "short"), ("b", "word " * 20)]
    assert screen(python(f"console.print_table({rows})")) == [
        "NAME",
        "'a\\x1b[2J'",
        "  short",
        "b",
        "  " + " ".join(["word"] * 15),
        "  " + " ".join(["word"] * 5),
    ]


def test_a_mistake_on_the_command_line_names_its_cause_and_a_next_step(scene):
    (scene / "a.toml").touch()
    missing, spec = scene.ttbundle("status"), scene.ttbundle("exec", "a.toml")
    assert (missing.returncode, spec.returncode) == (2, 2)
    assert missing.stderr == "error: Missing argument 'BUNDLE'.\nSee `ttbundle status --help`.\n"
    assert spec.stderr.endswith("not a bundle\nName the folder that `ttbundle build a.toml` makes.\n")


@pytest.mark.parametrize("args", [["ps"], ["ps", "--json"], ["schema"]])
def test_a_reader_that_has_gone_ends_any_command_as_sigpipe_would(args):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*TTBUNDLE, *args], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
