"""All the code that is specific to vLLM: its arguments, its readiness, the guard and the start-up hooks.

This file has the constants that the launcher shares with vLLM's process, mostly environment variables' names.
"""

BOOTED_VERSIONS = ("0.25.1", "0.32.0")
"""The versions of vLLM that the tests boot. Only these get the start-up hooks."""

GUARD = "TTBUNDLE_GUARD"
"""The guard's settings, as JSON."""
LISTENER = "TTBUNDLE_LISTENER"
"""The descriptor of the socket that the launcher claimed. Without it, vLLM binds the port itself."""
ENGINE_MODULES = "TTBUNDLE_ENGINE_MODULES"
"""The modules that the engine's process imports while it waits to start, separated by commas."""
PLAIN = "TTBUNDLE_PLAIN"
"""If set, vLLM starts with no start-up hook."""
ADAPTER_SOURCE = "TTBUNDLE_ADAPTER_SOURCE"
"""Set by `serve --reload` to the adapter's source folder, which the log then shows instead of the copy."""
NO_COMPILER = "TORCHDYNAMO_DISABLE"
"""While this is 1, torch.compile leaves a function as it is."""

SHUTDOWN_SECONDS = 50
"""How long vLLM gives its engine to finish the requests under way and close the chips."""

BOOT_SECONDS = 2 * 60 * 60
"""The timeout for a boot: twice the slowest cold boot that we allow for."""


VLLM_CACHE, TRITON_CACHE, INDUCTOR_CACHE = COMPILE_CACHES = ".cache/vllm", ".cache/triton", ".cache/inductor"
"""Where in the state vLLM, Triton and torch.compile keep what they have compiled."""
