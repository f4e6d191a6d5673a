"""From a folder, the Hub, a GGUF file or a model in memory to checked weights and a tokenizer."""
