"""PEFT's LoRA adapters, as files."""
