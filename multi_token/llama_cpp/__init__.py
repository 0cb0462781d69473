"""All that knows llama.cpp: GGUF files, its C interface, and an engine on top of it."""
