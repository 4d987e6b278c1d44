"""ManiPT's section 4.1: class descriptions from an LLM, in CoPrompt's format."""
