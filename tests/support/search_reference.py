"""A decoder defined outside the package, and the search and its token distributions in plain NumPy."""

import functools

import keras
import numpy as np
from keras import ops
from scipy import stats

import keras_align as ka

PAD, BOS, EOS = 0, 1, 2
VOCABULARY_SIZE = 9
MAX_LENGTH = 6


class RunningSumDecoder(ka.layers.Decoder):
    """Its state is the sum of the embeddings so far, so a state assigned to the wrong beam changes the output."""

    def build(self, tokens_shape, memory_shape):
        self.attention = ka.layers.BahdanauAttention(5)
        self.attention.build((None, self.embedding.width), memory_shape)

    def call(self, tokens, memory, memory_mask=None, return_attention_scores=False, training=None):
        sums = ops.cumsum(self.embedding(tokens), axis=1)
        context, alignment = self.attention(sums, memory, memory_mask=memory_mask, return_attention_scores=True)
        return (ops.sin(sums + context), alignment) if return_attention_scores else ops.sin(sums + context)

    def start(self, memory, mask, max_length=None):
        return self.attention.project_memory(memory, mask), ops.zeros((ops.shape(memory)[0], self.embedding.width))

    def step(self, token, index, context, state):
        sums = state + self.embedding(token)
        attended, alignment = self.attention.step(sums, context)
        return ops.sin(sums + attended), sums, alignment


def build_model(vocabulary_size=VOCABULARY_SIZE, special_ids=None):
    keras.utils.set_random_seed(3)
    embedding = ka.layers.TokenEmbedding(vocabulary_size, 4, pad_id=special_ids.pad if special_ids else PAD)
    source = keras.Input((None,), dtype="int32", name="source")
    return ka.Seq2Seq(keras.Model(source, embedding(source)), RunningSumDecoder(embedding), special_ids=special_ids)


get_shared_model = functools.cache(build_model)


@functools.cache
def get_shortlist_model():
    model = build_model(vocabulary_size=300)
    head = ka.layers.ShortlistHead(model.decoder.embedding, range(EOS, 120), source_size=300, per_token=8)
    translations = np.random.default_rng(0).integers(120, 300, (300, 8))
    translations[PAD] = -1
    head.fill(translations)
    return model.with_changes(head=head)


def predict_next_token(source, prefix, model=None):
    """Returns the log-probabilities of the next token and its alignment, computed in NumPy."""
    decoder = (model or get_shared_model()).decoder
    table = ops.convert_to_numpy(decoder.embedding.table).astype(float)
    memory = 2 * table[source]
    running_sum = 2 * table[[BOS, *prefix]].sum(0)
    attention = decoder.attention
    query_kernel, key_kernel, v = map(ops.convert_to_numpy, (attention.query.kernel, attention.key.kernel, attention.v))
    hidden = np.tanh(running_sum @ query_kernel + memory @ key_kernel)
    weights = np.exp(hidden @ v[:, 0])
    logits = np.sin(running_sum + weights @ memory / weights.sum()) @ table.T
    return logits - np.log(np.exp(logits).sum()), weights / weights.sum()


def is_allowed(ids, token, min_length=0, no_repeat_ngram_size=0):
    """Returns whether `token` may follow the output `ids`."""
    extended = (*ids, token)
    size = no_repeat_ngram_size
    ngrams = [extended[start : start + size] for start in range(len(extended) - size + 1)] if size else []
    is_too_short = token == EOS and len(extended) < min_length
    return token not in (PAD, BOS) and not is_too_short and len(set(ngrams)) == len(ngrams)


def run_reference_search(source, beam_size, n_best, alpha, beta, **constraints):
    def compute_score(hypothesis, is_new_eos=False):
        ids, log_prob, coverage = hypothesis
        score = log_prob / ((5 + len(ids) - is_new_eos) / 6) ** alpha
        return score + (beta * np.log(np.minimum(coverage, 1)).sum() if EOS in ids and not is_new_eos else 0)

    beams = [((), 0.0, 0.0)]
    for _ in range(MAX_LENGTH):
        candidates = [(compute_score(beam), beam) for beam in beams if EOS in beam[0]]
        for ids, log_prob, coverage in (beam for beam in beams if EOS not in beam[0]):
            log_probs, alignment = predict_next_token(source, ids)
            for token in (token for token in range(VOCABULARY_SIZE) if is_allowed(ids, token, **constraints)):
                extended = ((*ids, token), log_prob + log_probs[token], coverage + alignment)
                candidates.append((extended[1] if beam_size == 1 else compute_score(extended, token == EOS), extended))
        beams = [beam for _, beam in sorted(candidates, key=lambda candidate: -candidate[0])[:beam_size]]
        if not beta and all(EOS in beam[0] for beam in beams[:n_best]):
            break
    beams.sort(key=lambda beam: (EOS not in beam[0], -compute_score(beam)))
    return [(beam[0], compute_score(beam)) for beam in beams]


def compute_sampling_distribution(log_probs, allowed, temperature=None, top_k=None, top_p=None):
    """Returns the probability of each token, given the model's `log_probs` and the boolean vector `allowed`."""
    weights = np.exp(
        (log_probs - log_probs[allowed].max()) / (temperature or 1), where=allowed, out=np.zeros(len(allowed))
    )
    order = np.argsort(-weights)
    weights[order[top_k or len(order) :]] = 0
    cumulative = np.cumsum(weights[order]) / weights.sum()
    weights[order[np.searchsorted(cumulative, top_p or 2) + 1 :]] = 0
    return weights / weights.sum()


def assert_frequencies_match(samples, probabilities):
    """Requires that no impossible outcome occurs, and a chi-square test in which rare outcomes are pooled."""
    counts = np.bincount(samples, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(samples)
    order = np.argsort(expected)[np.count_nonzero(expected == 0) :]
    _, bins = np.unique(np.maximum(np.cumsum(expected[order]) // 20, 1), return_inverse=True)
    p_value = stats.chisquare(np.bincount(bins, counts[order]), np.bincount(bins, expected[order])).pvalue
    assert p_value > 1e-4
    return p_value
