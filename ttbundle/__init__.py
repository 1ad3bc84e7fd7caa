"""Turn a model spec into a hermetic folder that serves vLLM's OpenAI API."""

__version__ = "0.1.0"
