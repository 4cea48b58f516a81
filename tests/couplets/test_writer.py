"""Tests of `CoupletWriter`, using the model trained on the synthetic corpus."""

from hypothesis import given, settings
from hypothesis import strategies as st


def assert_rules_satisfied(first_line, second_line):
    first_comma_mask = [character == "，" for character in first_line]
    second_comma_mask = [character == "，" for character in second_line]
    assert first_comma_mask == second_comma_mask
    first_repeat_pattern = [first_line.index(character) for character in first_line]
    second_repeat_pattern = [second_line.index(character) for character in second_line]
    assert first_repeat_pattern == second_repeat_pattern
    shared_characters = set(first_line.replace("風", "风")) & set(second_line.replace("風", "风"))
    assert shared_characters <= {"，"}


@settings(max_examples=12)
@given(
    line=st.text("天山风春地水風鑫，", min_size=1, max_size=6),
    head_characters=st.permutations("春秋鑫福山"),
    temperature=st.sampled_from([0, 2]),
)
def test_rules_hold_in_all_generation_modes(writer, line, head_characters, temperature):
    options = {"top": 3, "temperature": temperature, "seed": 0}
    for answer in writer.write(line, **options):
        assert_rules_satisfied(line, answer.line)
    for answer in writer.write(line, first=True, **options):
        assert_rules_satisfied(answer.line, line)
    heads = "".join(head_characters[:2])
    for couplet in writer.write_heads(heads, length=len(line) + 1, **options):
        assert couplet.first[0] + couplet.second[0] == heads
        assert_rules_satisfied(couplet.first, couplet.second)


def test_punctuation_is_copied_without_conversion(writer):
    assert str(writer.write("天山,風"))[2] == ","


def test_sampling_is_determined_by_the_seed(writer):
    samples = [str(writer.write("天山风", temperature=50, seed=seed)) for seed in (1, 1, 2)]
    assert samples[0] == samples[1]
    assert samples[0] != samples[2]
