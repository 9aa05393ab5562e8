import pytest

from fusedjax import models
from tests.models.helpers import tiny_model

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")
pytest.importorskip("tensorboardX")

# Like Qwen3's, it drops the reasoning from every answer but the last.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small model whose tokens are bytes."""
    folder, bytes_as_text = (
        tmp_path_factory.mktemp("checkpoint"),
        tokenizers.pre_tokenizers.ByteLevel,
    )
    vocab = {each: at for at, each in enumerate(sorted(bytes_as_text.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    tokenizer.pre_tokenizer = bytes_as_text(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    models.save_pretrained(tiny_model(vocab_size=258, hidden_size=64, intermediate_size=32), folder)
    return str(folder)
