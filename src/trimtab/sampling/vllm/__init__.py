"""Sample with vLLM. It is an optional dependency, so it is imported only when an engine starts."""
