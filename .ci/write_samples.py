"""Writes a tiny checkpoint and a Windows-1252 text into the current folder, for the demo."""

from pathlib import Path

import tokenizers
from flax import nnx

from fusedjax import models
from fusedjax.demo._harness.plan import model_config

config = model_config("llama", vocab_size=256, hidden_size=16, layers=1, heads=2)
models.save_pretrained(models.from_config(config, rngs=nnx.Rngs(0)), "checkpoint")
letters = tokenizers.models.BPE({chr(code): code for code in range(256)}, [])
tokenizers.Tokenizer(letters).save("checkpoint/tokenizer.json")
Path("windows.txt").write_text("The naïve señor paid £5 at the café.\n" * 50, encoding="cp1252")
