"""The table of a large model's steps on one card."""

from benchmarks.results.markdown import Results, machine, markdown


def table(results: Results) -> str:
    """Returns each of our steps, and then PEFT's."""
    rows = [
        [name, f"{each['ms']:,.0f} ms", f"{each['gib']:.1f} GiB", f"{each['compile_s']:.0f} s"]
        for name, each in results["timed"].items()
    ]
    if peer := results.get("peft"):
        rows.append(
            ["LoRA in PEFT, with Liger", f"{peer['ms']:,.0f} ms", f"{peer['gib']:.1f} GiB", ""]
        )
    header = "A step of Llama 8B", "Time", "All the memory", "Compiling"
    return f"{machine(results)}\n\n{markdown(header, rows)}"


def headline(results: Results) -> tuple[str, str, str]:
    """Returns the README's row."""
    lora, qlora, peer = results["timed"]["LoRA"], results["timed"]["QLoRA"], results["peft"]
    text = (
        f"{peer['ms'] / lora['ms']:.1f} times as fast as PEFT with Liger. From 4 bits it takes "
        f"{qlora['ms'] / lora['ms'] - 1:.0%} longer, in {qlora['gib']:.1f} GiB."
    )
    return "A LoRA step of Llama 8B on 16,384 tokens", text, results["device"]
