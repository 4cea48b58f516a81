"""Pins the outputs of the built-in networks to `NETWORK_VERSION`, which stored runs record.

If an edit changes these outputs, increment `NETWORK_VERSION` and add its checksums here.
"""

import numpy as np
import pytest
from support import make_breaths

from vent import api
from vent.models import losses
from vent.models.backend import ops
from vent.models.keras_estimator.recipe import NETWORK_VERSION, KerasRecipe
from vent.ventilator.matches import ControllerMatches
from vent.ventilator.task import VENTILATOR

NETWORK_CHECKSUMS = {
    1: {
        "regressor": 0.45939,
        "heads": 7.37028,
        "losses": 1.41563,
        "recurrent block": 0.50246,
        "convolution block": 0.31474,
        "published block": 0.10614,
        "lstm block": 0.64979,
        "lstm_ff block": 0.55742,
        "lstm_attention block": 0.64523,
        "reach": -1.22352,
        "second stage": -3.29759,
    },
}
# A run detects a change in these with its feature probe. A saved predictor has only the version.
FEATURE_CHECKSUMS = {
    "expressions": -8.62925,
    "physics features": 11.19407,
    "lung features": 4.33533,
    "published features": -28.86786,
    "targets": -19.54356,
    "scaling": 4.3309,
}


def compute_checksum(arrays):
    """Return a float that depends on every value and on its index."""
    values = np.concatenate([np.arcsinh(np.ravel(array), dtype=float) for array in arrays])
    return float(values @ np.cos(np.arange(len(values))))


def build_side_input(present):
    """Return the second stage's input for a batch in which every third step is exact."""
    step_indices = np.arange(present.sum())
    step_values = np.where(step_indices % 3 == 1, step_indices, np.nan)
    sequence_values = np.arange(1.0, 5)
    fields = dict.fromkeys(("pressure", "command", "likely_pressure"), step_values)
    fields |= dict.fromkeys(("kp", "ki", "setpoint"), sequence_values)
    starts = np.append(0, present.sum(1).cumsum())
    matches = ControllerMatches(starts=starts, is_precise=sequence_values > 0, **fields)
    positions = np.where(present, present.cumsum().reshape(present.shape) - 1, -1)
    return matches.build_network_input(np.arange(4), positions)


@pytest.mark.parametrize("component", NETWORK_CHECKSUMS[max(NETWORK_CHECKSUMS)])
def test_a_built_in_network_has_the_checksum_of_this_version(component, build_tiny_network, batch):
    def predict_batch(*side_inputs, block="recurrent", **settings):
        _, network = build_tiny_network(block=block, **settings)
        for weight in network.model.weights:
            indices = np.arange(np.prod(weight.shape)).reshape(weight.shape)
            weight.assign(0.2 * np.sin(indices**2))
        predictions = network.read_predictions(network.model((*batch.inputs, *side_inputs)))
        return ops.convert_to_numpy(predictions)[batch.present]

    if component == "regressor":
        outputs = [predict_batch(input_norm=True)]
    elif component == "reach":
        outputs = [predict_batch(reach=3)]
    elif component == "heads":
        outputs = [predict_batch(head=head) for head in ("regression", "levels")]
    elif component == "second stage":
        outputs = [predict_batch(build_side_input(batch.present), match_inputs=True)]
    elif component == "losses":
        labels = batch.targets, np.abs(batch.targets)
        outputs = [
            losses.compute_masked_loss(loss_fn, labels, batch.features[..., :3])
            for loss_fn in (losses.absolute, losses.huber)
        ]
    else:
        outputs = [predict_batch(block=component.removesuffix(" block"))]
    expected = NETWORK_CHECKSUMS[NETWORK_VERSION][component]
    assert compute_checksum(outputs) == pytest.approx(expected, abs=1e-3)


def test_every_built_in_block_has_a_checksum():
    block_names = VENTILATOR.get_part_catalog(KerasRecipe())["block"]
    assert {f"{name} block" for name in block_names} <= set(NETWORK_CHECKSUMS[NETWORK_VERSION])


def test_the_built_in_features_have_their_released_checksums(tmp_path):
    tables = {}
    arrays_by_name = {}
    for part, scaling in (("physics", "standard"), ("lung", "standard"), ("published", "robust")):
        settings = {"features": [part], "scaling": scaling}
        table = api.features(make_breaths(), settings=settings, work=tmp_path)[0]
        tables[part] = table
        arrays_by_name[f"{part} features"] = table.columns[: len(table.names)]
    arrays_by_name |= {"expressions": tables["physics"].columns, "targets": [], "scaling": []}
    for table in (tables["physics"], tables["published"]):
        arrays_by_name["targets"].extend(table.columns[len(table.names) :])
        arrays_by_name["scaling"].extend(table.scaling)
    checksums = {name: compute_checksum(arrays) for name, arrays in arrays_by_name.items()}
    assert checksums == pytest.approx(FEATURE_CHECKSUMS, abs=1e-3)
