"""[lora]: adapters are pinned, fetched, verified and shipped as weights are."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from support.bundles import succeeds
from support.hub import safetensors
from support.scene import COMMIT, MADE_UP_TOKEN

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.weights import locate, lora
from ttbundle.spec.load import load_spec
from ttbundle.spec.problems import InvalidSpec

TENSORS = "adapter_model.safetensors"
BASE = f'repo = "org/model"\nrevision = "{COMMIT}"'


def adapter(fill=1, **config):
    return {
        "adapter_config.json": json.dumps({"peft_type": "LORA", "r": 4} | config).encode(),
        TENSORS: safetensors(["q_proj.lora_A.weight"], fill, 64),
        "optimizer.pt": b"state",
        "train.py": MADE_UP_TOKEN.encode(),
    }


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def served(scene, bundle):
    """Return the tensors that vLLM is given for each adapter, and the rank that it sets aside."""
    argv = json.loads(succeeds(scene.run_sh(bundle, "--print-json")).stdout)["argv"]
    modules = map(json.loads, argv[argv.index("--lora-modules") + 1 : argv.index("--max-loras")])
    tensors = {each["name"]: Path(each["path"], TENSORS).read_bytes() for each in modules}
    return tensors, argv[argv.index("--max-lora-rank") + 1]


def test_adapters_are_pinned_and_travel_with_no_network(scene):
    scene.hub.add("org/sql", adapter(2, rank_pattern={"q_proj": 20}))
    write(scene / "runs/mine", adapter(3))
    scene.cpu_bundle("a", BASE, '[lora]\nsql = "org/sql"\nmine = "runs/mine"')
    scene.hub.add("org/sql", adapter(4))
    succeeds(scene.prepare("a"))
    assert "is up to date" in scene.must("build", "a").stdout
    scene.must("pack", "a", "--weights", "-o", "a.tar.zst")
    assert not scene.holding("a", MADE_UP_TOKEN.encode())

    for name in ("a", "runs", "hf"):
        shutil.rmtree(scene / name, ignore_errors=name == "hf")
    scene.env["HF_HUB_OFFLINE"] = "1"
    scene.must("unpack", "a.tar.zst", "-o", "b, c")
    succeeds(scene.prepare("b, c"))
    assert served(scene, "b, c") == ({"sql": adapter(2)[TENSORS], "mine": adapter(3)[TENSORS]}, "32")
    scene.must("verify", "b, c")


def test_a_damaged_adapter_is_refused_and_repaired(scene):
    write(scene / "mine", adapter())
    scene.cpu_bundle("a", BASE, '[lora]\nmine = "./mine"')
    succeeds(scene.prepare("a"))
    (tensors,) = (scene / "a").glob(f"lora-dir-*/{TENSORS}")
    tensors.write_bytes(adapter(2)[TENSORS])
    assert "may be damaged" in scene.prepare("a").stderr
    assert scene.ttbundle("verify", "a").returncode == 1
    scene.must("verify", "a", "--repair")
    assert tensors.read_bytes() == adapter()[TENSORS]


def test_a_retrained_adapter_is_served_anew_and_the_old_one_stays_saved_and_private(scene):
    def weights_id():
        bundle = open_bundle(scene / "a", {})
        return locate(bundle, bundle.plan.profile("default"), {}).weights_id

    write(scene / "mine", adapter(1))
    (scene / "mine").chmod(0o700)
    scene.cpu_bundle("a", BASE, '[lora]\nmine = "./mine"')
    before = weights_id()
    write(scene / "mine", adapter(2))
    assert "has changed since" in scene.ttbundle("serve", "./a").stderr
    scene.must("build", "a.toml")
    succeeds(scene.prepare("a"))
    assert served(scene, "a")[0] == {"mine": adapter(2)[TENSORS]} and weights_id() != before
    copies = scene.holding("a/.saved", adapter(1)[TENSORS]) + scene.holding("a", adapter(2)[TENSORS])
    assert [path.stat().st_mode & 0o777 for path in copies] == [0o600] * 3
    assert "a push publishes no weights" in scene.ttbundle("push", "a", "org/a").stderr


def shard(shapes, dtype="BF16"):
    rows = {name: {"dtype": dtype, "shape": shape, "data_offsets": [0, 0]} for name, shape in shapes.items()}
    return len(text := json.dumps(rows).encode()).to_bytes(8, "little") + text


def trained(module="model.layers.1.self_attn.q_proj", outputs=32, inputs=16, **config):
    name = f"base_model.model.{module}.lora_"
    return adapter(**config) | {
        TENSORS: shard({f"{name}A.weight": [4, inputs], f"{name}B.weight": [outputs, 4]})
    }


LLAMA = {"model_type": "llama", "vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 2}
LAYERS = {f"model.layers.{number}.self_attn.q_proj.weight": [32, 16] for number in range(2)}
PLAIN = shard(LAYERS)
QUANTIZED = shard({name.replace(".weight", ".qweight"): [2, 32] for name in LAYERS}, "I32")
PADDED = LLAMA | {"intermediate_size": 128, "quantization_config": {}}


@pytest.mark.parametrize(
    ("model", "files", "base", "cause"),
    [
        (PLAIN, trained(), LLAMA, None),
        (PLAIN, trained(), {}, None),
        (PLAIN, trained(), LLAMA | {"vocab_size": 90}, None),
        (PLAIN, trained(), LLAMA | {"model_type": "mistral"}, None),
        (PLAIN, trained("language_model.model.layers.1.self_attn.q_proj"), {"text_config": LLAMA}, None),
        (PLAIN, trained("vision_tower.encoder.layers.5.self_attn.q_proj", 8, 8), {}, None),
        (shard({"h.0.attn.c_attn.weight": [16, 32]}), trained("transformer.h.0.attn.c_attn"), {}, None),
        (QUANTIZED, trained(), LLAMA, None),
        (QUANTIZED, trained(inputs=8), {}, "takes 8 inputs"),
        (PLAIN, trained(outputs=16), {}, r"shape \[16, 16\], and this model's has \[32, 16\]"),
        (PLAIN, trained("model.layers.2.self_attn.q_proj"), {}, "changes layers.2"),
        (PLAIN, trained(), LLAMA | {"num_hidden_layers": 1}, "num_hidden_layers 1, and this model has 2"),
        (PLAIN, trained(), LLAMA | {"model_type": "mistral", "vocab_size": 90}, "model_type mistral"),
    ],
    ids=lambda _: "",
)
def test_an_adapter_is_refused_only_if_it_is_known_not_to_fit(tmp_path, model, files, base, cause):
    write(tmp_path / "model", {"model.safetensors": model})
    write(tmp_path / "lora", files)
    with pytest.raises(Failure, match=cause) if cause else nullcontext():
        lora.require_fit("x", tmp_path / "lora", tmp_path / "model", LLAMA, lora.outline(base))


def test_an_adapter_fits_a_quantized_copy_with_padding_and_an_unquantized_image_encoder(tmp_path):
    encoder = shard({"vpm.encoder.layers.1.self_attn.q_proj.weight": [8, 8]})
    write(tmp_path / "model", {"a.safetensors": QUANTIZED, "b.safetensors": encoder})
    write(tmp_path / "lora", trained())
    outlines = map(lora.outline, (PADDED, LLAMA | {"intermediate_size": 100}))
    lora.require_fit("x", tmp_path / "lora", tmp_path / "model", *outlines)


def tokenizer(added=(), **config):
    rows = [{"id": number, "content": token} for number, token in {0: "<s>", **dict(added)}.items()]
    whole = {"added_tokens": rows, "model": {"vocab": {"<s>": 0, "é": 1}}}
    return {
        "tokenizer.json": json.dumps(whole).encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }


JINJA = {"chat_template.jinja": b"{{ a }}\n"}
NAMED = [{"name": "tool_use", "template": "{{ b }}"}, {"name": "default", "template": "{{ a }}"}]
SLOW = {"tokenizer_config.json": b'{"added_tokens_decoder": {"2": {"content": "<sql>"}}}'}


@pytest.mark.parametrize(
    ("model", "own", "cause"),
    [
        (tokenizer(chat_template="{{ a }}"), tokenizer() | JINJA, None),
        (tokenizer(chat_template=NAMED), JINJA, None),
        ({"chat_template.json": b'{"chat_template": "{{ a }}"}'}, JINJA, None),
        (JINJA, tokenizer(chat_template="{{ a }}"), None),
        (JINJA, tokenizer(chat_template="{{ b }}"), "another chat template"),
        (tokenizer(), tokenizer({2: "[PAD]"}, pad_token="[PAD]"), None),
        (tokenizer(), tokenizer({1: "é"}), None),
        (tokenizer(additional_special_tokens=["<sql>"]), tokenizer({2: "<sql>"}), None),
        (tokenizer(), tokenizer({2: "é"}), "'é' as 2"),
        (tokenizer({2: "<reserved>"}), tokenizer({2: "<sql>"}), "'<sql>' as 2"),
        (tokenizer(), SLOW, "'<sql>' as 2"),
    ],
    ids=lambda _: "",
)
def test_an_adapter_is_refused_only_if_its_prompts_would_differ_from_training(tmp_path, model, own, cause):
    write(tmp_path / "model", model)
    write(
        tmp_path / "lora",
        {name: own[name] for name in lora.adapter_files(adapter() | own, "") if name in own},
    )
    with pytest.raises(Failure, match=cause) if cause else nullcontext():
        lora.require_same_template("x", tmp_path / "lora", tmp_path / "model")
        lora.require_same_tokens("x", tmp_path / "lora", tmp_path / "model")


def test_a_start_refuses_an_adapter_with_tokens_of_its_own(scene):
    write(scene.model("m"), tokenizer())
    write(scene / "mine", adapter() | tokenizer({2: "<sql>"}))
    scene.cpu_bundle("a", 'path = "m"', '[lora]\nmine = "./mine"')
    assert "mine was trained with another tokenizer" in scene.prepare("a").stderr


def test_a_start_refuses_an_adapter_of_another_model_of_the_same_shapes_and_asks_the_hub_once(scene):
    write(scene / "m", {"config.json": json.dumps(LLAMA).encode(), "model.safetensors": PLAIN})
    for repo, config in (("org/base", LLAMA), ("org/other", LLAMA | {"model_type": "x", "vocab_size": 9})):
        scene.hub.add(repo, {"config.json": json.dumps(config).encode()})
    for base in ("org/base", "org/deleted", "org/other"):
        write(scene / "mine", trained(base_model_name_or_path=base))
        scene.cpu_bundle("a", 'path = "m"', '[lora]\nmine = "./mine"')
        first = scene.prepare("a")
        scene.hub.requests.clear()
        assert first.returncode == scene.prepare("a").returncode == (base == "org/other"), first.stderr
        assert not scene.hub.requests
    assert "mine was made for another model: org/other has model_type x" in first.stderr


def test_an_adapter_that_was_trained_with_another_chat_template_is_refused_until_the_spec_chooses(scene):
    choice = '[serve]\nargs = ["--chat-template", "mine/chat_template.jinja"]'
    for template, more, code in ((b"{{ real }}\n", "", 0), (b"{{ own }}", choice, 0), (b"{{ own }}", "", 1)):
        write(scene / "mine", adapter() | {"chat_template.jinja": template})
        scene.cpu_bundle("a", BASE, f'[lora]\nmine = "./mine"\n{more}')
        prepared = scene.prepare("a")
        assert prepared.returncode == code, prepared.stderr
    assert "mine was trained with another chat template" in prepared.stderr


@pytest.mark.parametrize(
    ("spec", "files", "problem"),
    [
        (
            'extends = "smollm2-tt"\nlora.x = "org/x"',
            {},
            "on the target tenstorrent; merge .*merge_and_unload",
        ),
        ('extends = "smollm2"\nlora.smollm2 = "org/x"', {}, "id of the model itself"),
        ('extends = "smollm2"\nlora.x = "gone"', {}, "lora.x .*No such file"),
        ('extends = "smollm2"\nlora.x = "m"', {"adapter_config.json": b"{}"}, f"has no {TENSORS}"),
        ('extends = "smollm2"\nlora.x = "m"', adapter() | {TENSORS: b"cut"}, "not a whole safetensors"),
        ('extends = "smollm2"\nlora.x = "m"', adapter(use_dora=True), "not a plain LoRA(?s:.*)merge"),
        ('extends = "smollm2"\nlora.x = "m"', adapter(r="8"), "not a plain LoRA"),
        ('extends = "smollm2"\nlora.x = "m"', adapter() | tokenizer(token=MADE_UP_TOKEN), "contains a token"),
        ('extends = "smollm2"\nlora."../x" = "m"', adapter(), "letters and digits"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_refused_by_check(tmp_path, spec, files, problem):
    write(tmp_path / "m", files)
    (tmp_path / "a.toml").write_text(spec)
    with pytest.raises(InvalidSpec, match=problem):
        load_spec(str(tmp_path / "a.toml"))
