"""The plugin's calls, read from its source, against a model's methods."""

import functools
import zipfile

import pytest

from ttbundle.runtime.targets.tenstorrent.calls import mismatches, plugin_calls

PLUGIN = """
def load(model_class, config):
    model = model_class.initialize_vllm_model(config, None, 1, max_seq_len=1)
    try:
        tokens = model_class.get_max_tokens_all_users(num_devices=1)
    except AttributeError:
        tokens = 1

class Runner:
    def allocate(self):
        if hasattr(self.model, "allocate_kv_cache_per_layer"):
            return self.model.allocate_kv_cache_per_layer([])
        return self.model.allocate_kv_cache(1, 2, 3)

    def warm_up(self):
        settings = dict(kv_cache=[])
        if self.sampling:
            settings["sampling"] = True
        self.model.warmup_model_prefill(enable_trace=False, **settings)
        if self.pooling:
            self.model.encode()

    def prefill(self, more):
        kwargs = {"tokens": 1}
        kwargs.update(more)
        return self.model.prefill_forward(**kwargs)
"""


class Fits:
    @classmethod
    def initialize_vllm_model(cls, config, mesh, batch, **settings):
        return cls()

    def allocate_kv_cache(self, shape, dtype, layers): ...
    def warmup_model_prefill(self, kv_cache, enable_trace, **settings): ...
    def warmup_model_decode(self, **settings): ...
    def prefill_forward(self, tokens, pixel_values, **settings): ...
    def decode_forward(self, tokens, **settings): ...


class Misfits(Fits):
    @staticmethod
    def get_max_tokens_all_users(model_name=""): ...
    def allocate_kv_cache(self, shape): ...
    def warmup_model_prefill(self, kv_cache, enable_trace, non_greedy, **settings): ...


class Bare:
    @classmethod
    def initialize_vllm_model(cls, *args, **settings):
        model = cls()
        return model  # noqa: RET504


class PerLayer(Misfits):
    def allocate_kv_cache_per_layer(self, layers): ...


class Factory(Bare):
    @classmethod
    def initialize_vllm_model(cls, *args, **settings):
        return Fits()


class Wraps(Bare):
    @classmethod
    def initialize_vllm_model(cls, *args, **settings):
        model = cls()
        if settings:
            model = Fits()
        return model


class Delegates(Bare):
    def __getattr__(self, name):
        return getattr(Fits(), name)


class Rebinds(Fits):
    def __init__(self):
        self.prefill_forward = Fits().prefill_forward

    def prefill_forward(self): ...


class Decorated(Fits):
    @functools.wraps(Misfits.warmup_model_prefill)
    def warmup_model_prefill(self, **settings): ...


@pytest.fixture
def calls(tmp_path):
    (tmp_path / "plugin").mkdir()
    (tmp_path / "plugin/runner.py").write_text(PLUGIN)
    return plugin_calls(tmp_path / "plugin")


def test_every_mismatch_is_reported_with_the_plugins_line(calls):
    assert mismatches(Misfits, calls) == [
        "Misfits.get_max_tokens_all_users does not take `num_devices`, which the plugin passes"
        " (plugin/runner.py, line 5)",
        "Misfits.allocate_kv_cache does not take the 3 positional arguments that the plugin passes"
        " (plugin/runner.py, line 13)",
        "Misfits.warmup_model_prefill wants `non_greedy`, which the plugin does not pass"
        " (plugin/runner.py, line 19)",
    ]


def test_only_the_methods_that_the_plugin_cannot_do_without_are_missed(calls):
    missing = [each.partition(" is missing")[0] for each in mismatches(Bare, calls)]
    assert missing == ["Bare.allocate_kv_cache", "Bare.warmup_model_prefill", "Bare.prefill_forward"]
    assert not [each for each in mismatches(PerLayer, calls) if "allocate" in each]


@pytest.mark.parametrize("model", [Fits, Factory, Wraps, Delegates, Rebinds, Decorated])
def test_code_that_may_work_is_not_refused(calls, model):
    assert mismatches(model, calls) == []


def test_the_real_plugins_calls_are_found(plugin_wheel, tmp_path):
    with zipfile.ZipFile(plugin_wheel) as wheel:
        wheel.extractall(tmp_path)
    calls = plugin_calls(tmp_path / "vllm_tt_plugin")
    assert mismatches(Fits, calls) == []
    assert {each.split()[0].removeprefix("Bare.") for each in mismatches(Bare, calls)} == {
        name for name in vars(Fits) if not name.startswith(("_", "initialize"))
    }
