"""Random batches whose sequences share prefixes."""

import itertools

import numpy as np


def random_batch(seed, rows=6, length=40, vocab=50, most_documents=1):
    """Returns tokens and segment ids. Rows are padded on both sides, and come in any order.

    Each sequence starts with a part of an earlier one: none of it, some, or all.
    """
    rng = np.random.default_rng(seed)
    tokens, segment_ids = rng.integers(vocab, size=(rows, length)), np.zeros((rows, length), int)
    earlier = [[]]
    for row in rng.permutation(rows):
        documents = rng.integers(1, most_documents + 1)
        edges = np.sort(rng.choice(length + 1, documents + 1, replace=False))
        edges[0], edges[-1] = edges[0] // 4, length - (length - edges[-1]) // 4
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            source = earlier[rng.integers(len(earlier))][: stop - start]
            shared = min(rng.integers(len(source) * 5 // 4 + 1), len(source))
            tokens[row, start : start + shared] = source[:shared]
            segment_ids[row, start:stop] = 1 + number % 2
            earlier.append(tokens[row, start:stop].tolist())
    return tokens.astype(np.int32), segment_ids.astype(np.int32)


def sequences_of(tokens, segment_ids):
    for ids, segments in zip(tokens.tolist(), segment_ids.tolist(), strict=True):
        for segment, run in itertools.groupby(zip(segments, ids, strict=True), lambda x: x[0]):
            if segment:
                yield tuple(token for _, token in run)


def distinct_tokens(tokens, segment_ids):
    sequences = sequences_of(tokens, segment_ids)
    return len({each[: size + 1] for each in sequences for size in range(len(each))})


def groups(prompts, group, prompt_length, completion_length):
    """Returns the rows of GRPO. No two prompts, and no two completions, start alike."""
    rng, rows = np.random.default_rng(0), prompts * group
    tokens = rng.integers(1000, size=(rows, prompt_length + completion_length), dtype=np.int32)
    tokens[:, [0, prompt_length]] = np.arange(rows)[:, None]
    tokens[:, :prompt_length] = tokens[::group, :prompt_length].repeat(group, 0)
    return tokens


def binary_tree(levels, size):
    """Returns rows that fork in two after every `size` tokens."""
    return np.array(list(itertools.product((1, 2), repeat=levels)), np.int32).repeat(size, 1)
