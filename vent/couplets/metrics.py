"""Evaluation metrics: perplexity, BLEU, and the rates of rule and tone compliance."""

from dataclasses import dataclass

import numpy as np

from vent.couplets.batches import PairDataset
from vent.couplets.constraints import LineConstraints, satisfies_rules
from vent.couplets.corpus import Corpus
from vent.couplets.store import format_perplexity
from vent.couplets.tones import are_final_tones_opposed, find_tonal_positions, get_tone
from vent.couplets.writer import CoupletWriter, DecodingOptions
from vent.runtime.display import Displayable, DisplayElement, TextTable

BOOTSTRAP_SAMPLE_COUNT = 1000  # resamples for the BLEU confidence interval


@dataclass(frozen=True)
class Metrics(Displayable):
    """The evaluation result for one model. The field names are keys of the JSON output."""

    name: str  # model name
    beam: int  # beam width
    tones: str  # tone system
    pairs: int  # number of evaluated pairs
    perplexity: float
    bleu_1: float
    bleu_2: float
    bleu_4: float
    bleu_4_low: float  # lower bound of the 95% bootstrap confidence interval
    bleu_4_high: float
    obey_rules: float  # fraction of answers that satisfy the four strict rules
    last_tone_opposed: float  # fraction of final positions with opposed tones
    even_tones_opposed: float  # fraction of even positions with opposed tones

    def get_display_elements(self) -> list[DisplayElement]:
        rows = [
            ["Perplexity", format_perplexity(self.perplexity)],
            ["BLEU-1/2/4", f"{self.bleu_1:.2f} / {self.bleu_2:.2f} / {self.bleu_4:.2f}"],
            ["BLEU-4, 95% interval", f"{self.bleu_4_low:.2f} to {self.bleu_4_high:.2f}"],
            ["Obey the four rules", f"{self.obey_rules:.1%}"],
            [f"Last tones opposed ({self.tones})", f"{self.last_tone_opposed:.1%}"],
            ["Even tones opposed", f"{self.even_tones_opposed:.1%}"],
        ]
        return [TextTable(["Model", f"{self.name}, beam {self.beam}"], rows)]


def evaluate_model(writer: CoupletWriter, corpus: Corpus, options: DecodingOptions) -> Metrics:
    """Generate a second line for each first line in `corpus`, and compute the metrics."""
    saved_model = writer.model
    line_constraints = [LineConstraints.from_line(line) for line in corpus.first_lines]
    predictions = [str(answers) for answers in writer.generate_answers(line_constraints, options)]
    predicted_pairs = list(zip(corpus.first_lines, predictions, strict=True))
    final_tone_rate, even_tone_rate = _compute_tone_rates(predicted_pairs, options.tones)
    ngram_counts = count_ngrams(predictions, corpus.second_lines)
    bleu_4_low, bleu_4_high = compute_bleu_interval(ngram_counts, 4)
    dataset = PairDataset(corpus, saved_model.vocabulary, saved_model.record.recipe)
    return Metrics(
        name=saved_model.name,
        beam=writer.resolve_beam_width(options),
        tones=options.tones,
        pairs=len(corpus),
        perplexity=dataset.compute_perplexity(writer.decoder.compute_logits),
        bleu_1=compute_bleu(ngram_counts, 1),
        bleu_2=compute_bleu(ngram_counts, 2),
        bleu_4=compute_bleu(ngram_counts, 4),
        bleu_4_low=bleu_4_low,
        bleu_4_high=bleu_4_high,
        obey_rules=_compute_rate([satisfies_rules(*pair) for pair in predicted_pairs]),
        last_tone_opposed=final_tone_rate,
        even_tones_opposed=even_tone_rate,
    )


def count_ngrams(predictions: list[str], references: list[str]) -> np.ndarray:
    """Return the matching and total character n-gram counts for n = 1 to 4, as `(pairs, 2, 4)`."""
    # Imported lazily: the import is slow, and only evaluation needs it.
    from sacrebleu.metrics import BLEU

    metric = BLEU(tokenize="char", effective_order=True)
    ngram_counts = []
    for prediction, reference in zip(predictions, references, strict=True):
        sentence_score = metric.sentence_score(prediction, [reference])
        ngram_counts.append((sentence_score.counts, sentence_score.totals))
    return np.array(ngram_counts)


def compute_bleu(ngram_counts: np.ndarray, max_order: int) -> float:
    """Return unsmoothed corpus BLEU, from 0 to 100, for `ngram_counts` of shape `(pairs, 2, 4)`.

    There is no brevity penalty, because each prediction has the length of its reference.
    """
    match_counts, total_counts = ngram_counts.sum(axis=0)[:, :max_order]
    precisions = match_counts / np.maximum(total_counts, 1)
    return float(100 * np.prod(precisions) ** (1 / max_order))


def compute_bleu_interval(ngram_counts: np.ndarray, max_order: int) -> tuple[float, float]:
    """Return the 95% percentile bootstrap interval of BLEU, resampling pairs with a fixed seed."""
    rng = np.random.default_rng(0)
    scores = [
        compute_bleu(rng.choice(ngram_counts, len(ngram_counts)), max_order)
        for _ in range(BOOTSTRAP_SAMPLE_COUNT)
    ]
    lower_bound, upper_bound = np.percentile(scores, [2.5, 97.5])
    return float(lower_bound), float(upper_bound)


def _compute_tone_rates(pairs: list[tuple[str, str]], tone_system: str) -> tuple[float, float]:
    """Return the fractions of final positions and of even positions that have opposed tones."""
    final_flags = []
    even_flags = []
    for first_line, second_line in pairs:
        first_tones = [get_tone(character, tone_system) for character in first_line]
        second_tones = [get_tone(character, tone_system) for character in second_line]
        final_position, even_positions = find_tonal_positions(first_line)
        if final_position is not None:
            final_flags.append(
                are_final_tones_opposed(first_tones[final_position], second_tones[final_position])
            )
        for position in even_positions:
            even_flags.append(first_tones[position].is_opposite(second_tones[position]))
    return _compute_rate(final_flags), _compute_rate(even_flags)


def _compute_rate(flags: list[bool]) -> float:
    """Return the fraction of True values, or 0 if `flags` is empty."""
    return sum(flags) / len(flags) if flags else 0.0
