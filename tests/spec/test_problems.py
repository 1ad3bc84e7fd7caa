"""A mistake gets one line, with its file, its key and the way out."""

import pytest

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.spec.load import MAX_BYTES, load_spec

CPU = 'extends = "smollm2"\n'
TT = 'extends = "qwen36"\n'
SMOKE = CPU + '[[smoke]]\nname = "t"\n'
SECRET = "hf_" + "s3cret" * 6

MISTAKES = [
    (CPU + "serve.max_num_seq = 4", "serve.max_num_seq is not a setting; did you mean max_num_seqs?"),
    (CPU + "serve.max-model-len = 4", "did you mean max_model_len?"),
    (CPU + "mesh = 'N150'", "mesh is not a setting; it belongs under [target]"),
    (CPU + "[weights]\nextends = 'x'", "it belongs above the first table"),
    (CPU + "serve.swap_space = 4", '["--swap-space", ...]'),
    (CPU + "serve.host = '0.0.0.0'", "./run.sh --host"),
    (CPU + "serve.port = 70000", "serve.port must be less than or equal to 65535"),
    (CPU + "serve.max_num_seqs = true", "must be a whole number"),
    (CPU + "serve.args = ['--max-num-seqs 4']", "write them as two items"),
    (CPU + "serve.args = ['--max_model_len=4']", "keep serve.max_model_len"),
    (CPU + "serve.args = ['--model', 'a/b']", "cannot contain --model: set weights.repo"),
    (CPU + "serve.args = ['--api-key=k']", "VLLM_API_KEY"),
    (CPU + "env.VLLM_PLUGINS = ''", "env.VLLM_PLUGINS cannot be set in a spec"),
    (CPU + "env.LD_PRELOAD = 'x'", "env.LD_PRELOAD cannot be set in a spec"),
    (TT + "env.MESH_DEVICE = 'N150'", "set target.mesh"),
    (CPU + "env.'A B' = '1'", "must be named like a variable"),
    (CPU + 'env.A = "\\u0000"', "NUL"),
    (TT + "target.config.a = 2026-01-01", "cannot be a date"),
    (TT + "target.config.a = nan", "nan"),
    (
        CPU + "packages.requirements = ['vLLM_TT_Plugin']",
        "on no index; give its wheel under [packages.wheels]",
    ),
    (CPU + "packages.requirements = ['tt-metal-models==1']", "on no index"),
    (CPU + "packages.requirements = ['tt.model']", "on no index"),
    (CPU + "packages.requirements = ['vllm==1']", "packages.vllm"),
    (CPU + "packages.requirements = ['x @ https://example.org/x.whl']", "is a URL or a path"),
    (CPU + "packages.requirements = ['x-1-py3-none-any.whl']", "is a URL or a path"),
    (CPU + "packages.requirements = ['--pre']", "must be a requirement"),
    (CPU + "packages.vllm = '>=0.26'", "must be one version"),
    (CPU + "packages.wheels.x = 'https://example.org/x.whl'", "download the wheel first"),
    (CPU + "packages.wheels.x = 'gone.whl'", "does not exist"),
    *(
        (CPU + f"name = '{name}'", "name must be up to 64")
        for name in ("..", "a/b", "-a", "a b", "", "a" * 65)
    ),
    ("weights.repo = 'a/b'", "name is required"),
    ("name = 'm'", "weights is required"),
    ("name = 'm'\nweights.repo = './folder'", "a folder goes in weights.path"),
    ("name = 'm'\nweights.repo = 'https://huggingface.co/datasets/a/b'", "whole model repo"),
    ("name = 'm'\nweights = {repo = 'a/b', path = '.'}", "either repo or path"),
    ("name = 'm'\nweights = {repo = 'a/b@one', revision = 'two'}", "keep one"),
    ("name = 'm'\nweights = {path = '.', revision = 'v'}", "applies to weights.repo only"),
    ("name = 'm'\nweights.path = 'gone'", "is not a folder"),
    (CPU + "target.mesh = 'N150'", 'applies only with target.kind = "tenstorrent"'),
    (TT + "target.mesh = 'P150x3'", "is not a mesh"),
    (TT + "target.mesh = 'N300'", "N300 is a wormhole_b0 mesh"),
    (TT + "serve.max_num_seqs = 8", "serve.max_num_seqs must be at most 4"),
    (TT + "drafter = true", "drafter must be a table, or false"),
    (TT + "drafter.blok = 4", "drafter.blok is not a setting; did you mean block?"),
    (TT + "profiles.big.serve.max_model_len = 999999", "profiles.big.serve.max_model_len is wrong"),
    (TT + "profiles.p.weights.repo = 'a/b'", "profiles.p.weights cannot differ between profiles"),
    (TT + "profiles.p.packages.vllm = '1'", "cannot differ between profiles"),
    (TT + "profiles.p.target.arch = 'blackhole'", "cannot differ between profiles"),
    (TT + "profiles.p.unset = ['weights.license']", "which all profiles share"),
    (TT + "profiles.default.drafter = false", "choose another"),
    (TT + "unset = ['env.QWEN_SDPA_BF']", "not inherited; did you mean QWEN_SDPA_BF8?"),
    (TT + "unset = ['drafter']", "write drafter = false"),
    (TT + "unset = 'env'", "must be a list of keys"),
    (CPU + "[smoke]\nname = 't'", "[[smoke]]"),
    (SMOKE, "smoke[0] needs a prompt or a command"),
    (SMOKE + "prompt = 'p'", "checks nothing"),
    (SMOKE + "prompt = 'p'\nexpect = '('", "smoke[0].expect is not a regular expression"),
    (SMOKE + "prompt = 'p'\ncommand = ['true']", "takes no prompt"),
    (SMOKE + "command = 'true'", "must be a list"),
    (SMOKE + "command = ['pytest -q']", "one word to an item"),
    (SMOKE + "command = ['true']\ntimeout = 0", "timeout must be greater than 0"),
    (SMOKE + "command = ['true']\ntier = 'nightly'", "must be 'pr' or 'full'"),
    (SMOKE + "prompt = 'p'\njson_schema.type = 'obj'", "is not a JSON Schema"),
    (SMOKE + "prompt = 'p'\njson_schema.'$ref' = 'other.json'", "refers to another file"),
    (SMOKE + "prompt = 'p'\ntool.name = 'f'", "needs serve.tool_call_parser"),
    (CPU + "format = 3", "upgrade"),
    ("extends = 'qwen3'", "did you mean qwen36?"),
    ("extends = ['a']", "must be one catalog name or path"),
    ("extends = 'my.toml'", "in a circle"),
    (CPU + "'[key]' = 1", "[key] is not a setting"),
    ("name = \u201cm\u201d", "retype the left double quotation mark"),
    ("name =\u00a0'm'", "retype the no-break space"),
    ("name = 'm'\nweights.repo = 'a/b'\ntarget = {kind = 'tt', mesh = 'N150'}", "target.kind must be"),
    ("name = ", "is not valid TOML"),
    (CPU.encode("utf-16"), "save it as UTF-8"),
    ("#" * (MAX_BYTES + 1), "larger than 256 KiB"),
    ("a = " + "[" * 5000 + "]" * 5000, "deep"),
    ("a" + ".a" * 100 + " = 1", "deep"),
    (CPU + "".join(f"[profiles.p{n}]\n" for n in range(101)), "more than 100"),
]


@pytest.mark.parametrize(("text", "said"), MISTAKES, ids=[said for _, said in MISTAKES])
def test_one_mistake_gets_one_line(problems, text, said):
    [line] = problems(text)
    assert line.startswith("my.toml: ")
    assert said in line


@pytest.mark.parametrize(
    "line",
    [
        "env.HF_TOKEN = 's3cret'",
        "env.VLLM_API_KEY = 's3cret'",
        "env.AWS_SECRET_ACCESS_KEY = 's3cret'",
        f"env.ANYTHING = '{SECRET}'",
        "profiles.p.env.WANDB_API_KEY = 's3cret'",
        "env.PROXY = 'http://me:s3cret@proxy'",
        "weights.config_from = 'https://huggingface.co/a/b?token=s3cret'",
        "packages.wheels.x = 'https://me:s3cret@huggingface.co/a/b'",
        "packages.requirements = ['x @ git+https://s3cret@example.org/x']",
        "serve.args = ['--hf-token', 's3cret']",
    ],
)
def test_a_secret_is_refused_and_not_repeated(problems, line):
    [said] = problems(CPU + line)
    assert "s3cret" not in said


def test_typos_types_rules_and_paths_are_reported_together(problems):
    lines = problems(
        TT + "name = '/'\nadapter.code = 'gone'\nenv.PYTHONPATH = '.'\n"
        "[serve]\nblock_size = '64'\nprot = 1\nmax_num_seqs = 8\nargs = ['--model=x']"
    )
    assert sorted(line.split()[1] for line in lines) == [
        "adapter.code",
        "env.PYTHONPATH",
        "name",
        "serve.args",
        "serve.block_size",
        "serve.max_num_seqs",
        "serve.prot",
    ]


def test_two_smoke_tests_cannot_share_a_name(problems):
    assert "another test" in problems(CPU + "[[smoke]]\nname = 't'\ncommand = ['true']\n" * 2)[0]


def test_a_problem_names_the_file_that_holds_it(problems, tmp_path):
    (tmp_path / "base.toml").write_text(CPU + "serve.port = 'x'")
    lines = problems("extends = 'base.toml'\nserve.seed = 'x'")
    assert [line.split()[:2] for line in lines] == [["base.toml:", "serve.port"], ["my.toml:", "serve.seed"]]


def test_a_spec_cannot_send_escapes_to_the_terminal(problems):
    assert "\x1b" not in problems(CPU + '"\\u001b[2J" = 1')[0]


@pytest.mark.parametrize("ref", ["smolm2", "", "x" * 5000, "~nobody-at-all/x", "/dev/null", "."])
def test_what_is_not_a_spec_points_to_the_catalog(ref):
    with pytest.raises(BadUsage, match="ttbundle list"):
        load_spec(ref)
