"""The tables of sampling, and of a whole GRPO iteration."""

from benchmarks.results.markdown import Results, machine, markdown


def tables(results: Results) -> str:
    """Returns the steps beside their bytes, the queues, and the iteration beside transformers."""
    steps = [
        [
            name,
            f"{each['step_ms']:.2f} ms",
            f"{(floor := each['bytes'] / results['bandwidth']):.2f} ms",
            f"{each['step_ms'] / floor:.2f}",
            f"{each['first_call_s']:.0f} s",
        ]
        for name, each in results["steps"].items()
    ]
    queues = [
        [
            name,
            f"{each['equal']:,.0f}",
            f"{each['spread']:,.0f}",
            f"{each['spread'] / each['equal']:.0%}",
        ]
        for name, each in results["queues"].items()
    ]
    times = [
        [name, *(f"{ms / 1000:.2f} s" for ms in (*_parts(each), sum(_parts(each))))]
        for name, each in results["whole"].items()
    ]
    ours = results["whole"]["fusedjax"]
    return "\n\n".join([
        machine(results),
        f"A plain copy moved {results['bandwidth'] / 1e9:.2f} TB/s.",
        markdown(("A decoding step", "Time", "Its bytes alone", "Ratio", "First call"), steps),
        markdown(("Tokens a second", "Equal lengths", "Spread lengths", "Share"), queues),
        markdown(("A GRPO iteration", "Sampling", "Gradients", "Both"), times),
        f"The sampler's log-probabilities were {ours['mean_gap']:.3f} from the trainer's on "
        f"average, and at most {ours['most_gap']:.2f}.",
    ])  # fmt: skip


def headline(results: Results) -> tuple[str, str, str]:
    """Returns the README's row."""
    ours, peer = (sum(_parts(results["whole"][name])) for name in ("fusedjax", "transformers"))
    text = (
        f"{ours / 1000:.1f} s, which is {peer / ours:.1f} times as fast as transformers' "
        "`generate` with Liger. vLLM has not been measured."
    )
    return "A GRPO iteration of a 1.7B model, sampling included", text, results["device"]


def _parts(figures: Results) -> tuple[float, float]:
    return figures["sampling_ms"], figures["gradients_ms"]
