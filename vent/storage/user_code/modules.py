"""Classification of modules as vent's, a library's or the user's."""

import sys

from vent.runtime.user_errors import STORED_MODULE_PREFIX, is_library_path


def get_top_level_name(module_name: str) -> str:
    """Return the first component of a dotted module name."""
    return module_name.partition(".")[0]


def is_vent_module(module_name: str) -> bool:
    return get_top_level_name(module_name) == "vent"


def is_user_module(module_name: str | None) -> bool:
    """Return whether a module belongs neither to vent nor to an imported library."""
    if module_name not in sys.modules:
        return True
    if module_name == "__main__" or module_name.startswith(STORED_MODULE_PREFIX):
        return True
    filename = getattr(sys.modules[module_name], "__file__", None)
    if not filename:
        return False
    return not is_library_path(str(filename)) and not is_vent_module(module_name)
