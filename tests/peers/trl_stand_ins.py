"""Enough of a model and a trainer for TRL's own methods to run on a batch.

TRL takes seconds to import, so that waits for the first test that needs it.
"""

import collections
from types import SimpleNamespace

import torch


class Model(torch.nn.Module):
    """A causal language model whose backbone returns the given hidden states."""

    # TRL looks these up under one name before transformers 5.23, and under the other since.
    is_gradient_checkpointing = is_activation_checkpointing = False
    gradient_checkpointing_enable = activation_checkpointing_enable = None
    gradient_checkpointing_disable = activation_checkpointing_disable = None

    def __init__(self, hidden, table, bias=None, temperature=1.0):
        from transformers import PreTrainedConfig
        from trl.trainer.utils import add_fused_lm_head

        super().__init__()
        self.hidden, self.config = hidden, PreTrainedConfig()
        self.lm_head = torch.nn.Module()
        self.lm_head.weight, self.lm_head.bias = table, bias
        outputs = ("log_probs", "entropy", "mean_logits", "is_top1")
        add_fused_lm_head(self, temperature=temperature, outputs=outputs)

    def base_model(self, *args, **kwargs):
        return SimpleNamespace(last_hidden_state=self.hidden)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, *args, **kwargs):
        logits = torch.nn.functional.linear(self.hidden, self.lm_head.weight, self.lm_head.bias)
        return SimpleNamespace(logits=logits)


def make_config(config_class, **options):
    return config_class(use_cpu=True, bf16=False, report_to="none", **options)


def make_trainer(trainer_class, config, model, **attributes):
    """Skips `__init__`, which wants data and a tokenizer, and copies most options by name."""
    from accelerate import Accelerator

    trainer = object.__new__(trainer_class)
    vars(trainer).update(
        vars(config),
        args=config,
        model=model,
        accelerator=Accelerator(cpu=True),
        aux_loss_enabled=False,
        _metrics={"train": collections.defaultdict(list)},
        _total_train_tokens=0,
        _tp_size=1,
    )
    vars(trainer).update(attributes)
    return trainer


def logged(trainer):
    """Returns the last value of each metric."""
    return {name: values[-1] for name, values in trainer._metrics["train"].items()}
