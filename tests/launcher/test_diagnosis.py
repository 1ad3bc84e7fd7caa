"""A failure names its real cause and place, or says that it does not know.

The files in logs/ are the ends of real logs from the mock mesh, less the frames in vLLM and in C++.
"""

from pathlib import Path

import pytest

from ttbundle.runtime.engine.diagnosis import diagnose
from ttbundle.runtime.targets.tenstorrent.failures import KNOWN_FAILURES

ADAPTER = "/bundle/vllm_models/smollm2-tt/host_llama.py"


def log(name):
    return (Path(__file__).with_name("logs") / f"{name}.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("assert", 1, f"vLLM failed: AssertionError ({ADAPTER}, line 64)"),
        ("syntax", 1, f"vLLM failed: SyntaxError: invalid syntax ({ADAPTER}, line 78)"),
        ("late", None, f"but got 2 and 3 elements respectively ({ADAPTER}, line 77)"),
        ("segv", 1, f"vLLM crashed: Segmentation fault ({ADAPTER}, line 71; raised in "),
    ],
)
def test_a_fault_in_the_adapter_is_named_with_its_line_and_nothing_is_guessed(name, code, message):
    failure = diagnose(log(name), code, KNOWN_FAILURES)
    assert message in failure.message
    assert failure.hint == ""


def test_a_method_that_does_not_fit_the_plugin_is_named_and_vllm_is_not_blamed():
    failure = diagnose(log("warmup"), 1, KNOWN_FAILURES)
    assert failure.message.startswith(
        "the model's code and the plugin do not fit: TypeError: warmup_model_prefill"
    )
    assert "non_greedy_decoding_on_device" in failure.message
    assert "vllm" not in failure.hint.lower()


def test_chips_with_no_link_are_not_sent_to_a_reset():
    failure = diagnose(log("unlinked"), 1, KNOWN_FAILURES)
    assert failure.message.startswith("the chips are not linked")
    assert "only 1 devices are available" in failure.message
    assert "tt-smi" not in failure.hint


def test_a_killed_engine_is_reported_with_its_signal_and_not_with_a_bad_request():
    refused = "(APIServer pid=1) ERROR 01-02 13:47:22 [serving.py:9] ValueError: the prompt is too long"
    assert "signal 9" in diagnose([refused, *log("latekill")], None, KNOWN_FAILURES).message


def test_a_death_with_no_trace_is_not_explained():
    silent = [line for line in log("latekill") if "by signal" not in line]
    assert (
        diagnose(silent, None, KNOWN_FAILURES).message == "vLLM's engine died, and its log does not say why"
    )


def test_an_earlier_warning_does_not_take_the_place_of_the_exception():
    failure = diagnose(["open_hugepage_file failed", *log("assert")], 1, KNOWN_FAILURES)
    assert failure.message.startswith("vLLM failed: AssertionError")
    assert failure.hint.startswith("The log also shows that ttnn could not get its hugepages")


def test_an_error_of_vllms_clean_up_does_not_take_the_place_of_the_exception():
    text = """\
Traceback (most recent call last):
  File "/site-packages/vllm_tt_plugin/model_runner.py", line 9, in execute_model
IndexError: list index out of range

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "/site-packages/vllm/distributed/parallel_state.py", line 2127, in cleanup_dist_env_and_memory
  File "/site-packages/torch/accelerator/memory.py", line 30, in empty_cache
RuntimeError: Cannot access accelerator device when none is available."""
    lines = [f"(EngineCore pid=2) {line}" for line in text.splitlines()]
    assert diagnose(lines, None, KNOWN_FAILURES).message.startswith("vLLM failed: IndexError")
