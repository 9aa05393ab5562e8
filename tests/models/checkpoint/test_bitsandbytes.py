"""Our 4-bit values are bitsandbytes', whether we round them or read its folders."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedjax import Axes, models, quantize_nf4
from tests.models.checkpoint.adapters import TOKENS, WIDE, base_model, load, log_probs
from tests.models.checkpoint.test_four_bit import ROUNDED, four_bit_names
from tests.models.helpers import same_weights
from tests.models.meshes import make_mesh, needs_eight_devices, part_shape

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
bnb = pytest.importorskip("bitsandbytes.functional")
files = pytest.importorskip("safetensors.torch")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
Q = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(autouse=True)
def _eager():
    """bitsandbytes would call a C++ compiler for a tensor of odd width."""
    with torch.compiler.set_stance("force_eager"):
        yield


def pack(folder, family="qwen3_moe", skipped=(), dtype=torch.float32, settings=WIDE, **options):
    """Packs every matrix and stack but the embedding. Returns what bitsandbytes unpacks."""
    models.save_pretrained(base_model(family, **settings), folder)
    tensors = files.load_file(folder / "model.safetensors")
    tensors["mtp.fc.weight"] = tensors["lm_head.weight"][:5].clone()
    unpacked = dict(tensors)
    for name, tensor in unpacked.items():
        if tensor.ndim > 1 and not any(each in name for each in ("embed", "conv1d", *skipped)):
            tensors[name], state = bnb.quantize_4bit(
                tensor.to(dtype), **{"quant_type": "nf4"} | options
            )
            tensors |= {f"{name}.{key}": x for key, x in state.as_dict(packed=True).items()}
            unpacked[name] = bnb.dequantize_4bit(tensors[name], state).reshape(tensor.shape)
    files.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = NF4 | {"quant_method": "bitsandbytes"}
    (folder / "config.json").write_text(json.dumps(config))
    return unpacked


def assert_saves_as(model, want, folder, dtype=torch.float32):
    models.save_pretrained(model, folder, dtype=jnp.float32)
    assert "quantization_config" not in (folder / "config.json").read_text()
    got = files.load_file(folder / "model.safetensors")
    assert got.keys() == want.keys()
    for name in want:
        # bitsandbytes rounds its float32 products to the dtype that it was given.
        assert torch.equal(got[name].to(dtype), want[name].to(dtype)), name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_we_round_as_bitsandbytes_does(dtype):
    # It is XLA's optimisations that could round otherwise.
    jax.config.update("jax_disable_most_optimizations", False)
    rng = np.random.default_rng(0)
    values = rng.standard_normal((1024, 1024)) * 10.0 ** rng.uniform(-4, 2, (1024, 1))
    levels = bnb.get_4bit_type("nf4", "cpu").numpy()
    values[0, :64] = 0
    values[1:64, :64] = np.pad([1, *(levels[1:] + levels[:-1]) / 2], (0, 48)) * np.c_[1:64]
    weights = torch.tensor(values).to(getattr(torch, dtype))
    _, state = packed = bnb.quantize_4bit(weights, quant_type="nf4")
    state.dtype = torch.float32
    got = quantize_nf4(jnp.asarray(weights.float().numpy().T, dtype)).dequantize()
    np.testing.assert_array_equal(got.T, bnb.dequantize_4bit(*packed).numpy())


def test_rounding_as_we_load_gives_bitsandbytes_folder(tmp_path):
    pack(tmp_path / "packed", skipped=["lm_head", "mlp.gate.", "o_proj", "0.mlp.down_proj"])
    models.save_pretrained(base_model("qwen3_moe", **WIDE), tmp_path / "whole")
    assert same_weights(load(tmp_path / "whole", quantize="nf4"), load(tmp_path / "packed"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compress_statistics": True},
        {"quant_storage": torch.bfloat16, "compress_statistics": True},
        {"quant_storage": torch.float16, "blocksize": 128},
        {"quant_storage": torch.float32, "blocksize": 32},
        {"family": "mixtral", "settings": WIDE | {"intermediate_size": 64}},
        {"family": "qwen3_5_moe_text", "settings": WIDE | {"head_dim": 16}},
    ],
    ids=["plain", "double", "bfloat16", "blocks of 128", "blocks of 32", "mixtral", "stacks"],
)
def test_a_folder_has_the_values_that_bitsandbytes_unpacks(options, tmp_path):
    want = pack(tmp_path / "packed", **options)
    names = four_bit_names(model := load(tmp_path / "packed"))
    if "family" in options:
        assert {"layers.0.mlp.experts.gate_up_proj", "layers.0.mlp.experts.down_proj"} < names
    else:
        assert names == (set() if options.get("blocksize") == 32 else ROUNDED)
    assert_saves_as(model, want, tmp_path / "saved")


def test_skipped_modules_stay_whole_unless_we_are_asked_to_round_them(tmp_path):
    want = pack(tmp_path / "packed", skipped=["0.self_attn.k_proj", "experts.2.up_proj"])
    whole = {"layers.0.self_attn.k_proj.kernel", "layers.1.mlp.experts.gate_up_proj"}
    model = load(tmp_path / "packed")
    assert four_bit_names(model) == ROUNDED - whole
    assert_saves_as(model, want, tmp_path / "saved")
    assert four_bit_names(load(tmp_path / "packed", quantize="nf4")) == ROUNDED
    assert load(tmp_path / "packed", dtype=jnp.bfloat16).lm_head.kernel.dtype == jnp.bfloat16
    with pytest.raises(FileExistsError, match="does not replace quantised weights"):
        models.save_pretrained(model, tmp_path / "packed")


@pytest.mark.slow
@pytest.mark.parametrize("is_double", [False, True])
def test_a_folder_that_transformers_quantised(is_double, tmp_path):
    models.save_pretrained(base_model("qwen3_moe", **WIDE), tmp_path / "whole")
    settings = transformers.BitsAndBytesConfig(**NF4, bnb_4bit_use_double_quant=is_double)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "whole",
        quantization_config=settings,
        experts_implementation="eager",
        device_map="cpu",  # It would take a GPU if it found one.
    )
    reference.save_pretrained(tmp_path / "packed")
    with torch.no_grad():
        logits = reference.dequantize(torch.float32)(torch.tensor(TOKENS)).logits
    model = load(tmp_path / "packed")
    assert four_bit_names(model) == {name for name in ROUNDED if "experts" not in name}
    np.testing.assert_allclose(log_probs(model), logits.log_softmax(-1), rtol=0, atol=1e-3)


@needs_eight_devices
def test_a_mesh_reads_the_same_values(tmp_path):
    settings = WIDE | {"intermediate_size": 38, "vocab_size": 134}
    options = {"compress_statistics": True, "quant_storage": torch.float32}
    want = pack(tmp_path / "packed", settings=settings, dtype=torch.bfloat16, **options)
    axes = Axes(features="fsdp", heads="tensor", vocab="tensor", experts="data")
    with jax.set_mesh(make_mesh("Explicit", data=2, fsdp=2, tensor=2)):
        model = load(tmp_path / "packed", axes=axes)
    stack = model.layers[1].mlp.experts.gate_up_proj[...]
    assert (part_shape(stack.codes), part_shape(stack.scales)) == ((2, 16, 128), (2, 1, 128))
    assert same_weights(model, load(tmp_path / "packed"))
    assert_saves_as(model, want, tmp_path / "saved", torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop(f"{Q}.absmax"), r"q_proj.weight` lacks \.absmax"),
        (lambda x: x.update({Q: x[Q][1:]}), r"has shape \(32, 128\), and .* is \(2047, 1\)"),
        (lambda x: x[f"{Q}.quant_map"].mul_(2), "other levels"),
        (lambda x: x.pop(f"{Q}.quant_state.bitsandbytes__nf4"), "q_proj.weight is U8"),
    ],
)
def test_a_damaged_tensor_is_named(change, message, tmp_path):
    pack(tmp_path)
    tensors = {x: y.clone() for x, y in files.load_file(tmp_path / "model.safetensors").items()}
    change(tensors)
    files.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_fp4_is_refused_whatever_the_config_says(tmp_path):
    pack(tmp_path, quant_type="fp4")
    with pytest.raises(ValueError, match=r"must be NF4\. .* is fp4"):
        load(tmp_path)
