"""Changes to a model for fine-tuning, beyond its adapters."""
