"""Recovers exact pressures from `u_in` by inverting the controller, one breath at a time.

The exploration noise is either zero or a triangular pulse, whose two *ramps* are linear in time.
A *noiseless pair* is two consecutive steps without noise or saturation.

1. `precision`: the significant digits of the inputs determine the tolerance of each equation.
2. `identification`: the integral cancels over a noiseless pair, which identifies the gains and the
   setpoint. `noise_ramps` first removes any ramp that is observed while the command is saturated.
3. `propagation`: a noiseless pair determines its levels and commands. From an *anchor*, a step with
   a known command, the control law runs forward and backward. Each of the `constraints` that
   `candidates` lists is then a linear equation in a few levels, for `search` and `lattice`.
4. `identifiability`: a noiseless pair determines only kp + ki, so no level is accepted until the
   individual gains are verified.
5. `first_step`: the setpoint is still ramping up, by a constant increment per clock tick.
6. `breath`: if several parameter sets fit equally well, a level is accepted only if all agree.

If one ramp spans the whole breath, only `relative_levels` are identifiable: the pressure changes.

`u_in` depends on the pressure only through the control error. So no method can detect a setpoint
that differs from a known one by an integer number of levels: all its matches have that offset.
"""

from vent.ventilator.matching.batch import match_breaths

__all__ = ["match_breaths"]
