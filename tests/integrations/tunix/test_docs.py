"""The page's examples run as written."""

import pathlib
import re

PAGE = pathlib.Path(__file__).parents[3] / "docs/tunix.md"


def test_examples_run():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), names)
    assert names["trainer"].train_steps == 2
    assert names["config"].policy_loss_fn == "fused_grpo"
    assert 0 < names["loss"] < 20
