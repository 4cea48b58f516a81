"""Compilation of the matcher: its functions stay plain Python, and one entry point is cached.

numba optimizes each function together with all of its callees, so each call level above the search
adds about a second of compile time. The top of the matcher's call graph is therefore shallow.
"""

from collections.abc import Callable

from numba.extending import register_jitable

from vent.ventilator import controller


def jitable[Function: Callable](function: Function) -> Function:
    """Register `function` as callable from compiled code, and return it unchanged."""
    register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function)
    return function


jitable(controller.compute_integral_weight)
jitable(controller.update_integral)
jitable(controller.revert_integral)
