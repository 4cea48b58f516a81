import numpy as np
import pytest

from vent.models.config import TrainingConfig
from vent.models.schedules import compute_learning_rate
from vent.ventilator.presets import PUBLISHED


def test_the_published_schedule_has_three_cosine_cycles():
    epochs = np.array([0, 30, 59.999, 60.001, 120, 179.999, 180.001, 300, 420])
    expected_cycle = [6e-4, (6e-4 + 1e-6) / 2, 1e-6]
    learning_rates = compute_learning_rate(PUBLISHED, epochs / 420)
    np.testing.assert_allclose(learning_rates, expected_cycle * 3, rtol=1e-4)


@pytest.mark.parametrize(("schedule", "quarter_rate"), [("cosine", 0.853553), ("linear", 0.75)])
def test_a_schedule_warms_up_and_then_decays(schedule, quarter_rate):
    training = TrainingConfig(learning_rate=1.0, warmup=0.2, schedule=schedule)
    learning_rates = compute_learning_rate(training, np.array([0, 0.1, 0.2, 0.4, 0.6, 1]))
    np.testing.assert_allclose(learning_rates, [0, 0.5, 1, quarter_rate, 0.5, 0], atol=2e-6)
