"""Corrects a prediction with the values recovered from the controller.

A network's error is modeled as a random walk plus an AR(1) transient, both with a variance that
grows with the flow. A Kalman smoother conditions it on the matches, the known commands, the bounds
implied by valve saturation, and any relative levels. A prediction that satisfies all of these is
left unchanged.
"""

from vent.ventilator.correction.correction import Correction

__all__ = ["Correction"]
