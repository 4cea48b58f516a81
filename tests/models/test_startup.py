import os

import pytest

from vent.models.startup import suppress_startup_logs

CUINIT_PREFIX = "E0000 00:00:17.7 51 cuda_platform.cc:57] failed call to cuInit:"


@pytest.mark.parametrize(
    ("line", "is_printed"),
    [
        ("I0000 00:00:17.7 51 port.cc:153] oneDNN custom operations are on.\n", False),
        (f"{CUINIT_PREFIX} UNKNOWN ERROR (303)\n", False),
        (f"{CUINIT_PREFIX} DRIVER_MISMATCH\n", True),
        ("W0000 00:00:17.7 51 gpu_device.cc:2342] Cannot dlopen some GPU libraries.\n", True),
    ],
)
def test_only_harmless_startup_logs_are_suppressed(line, is_printed, capfd):
    with suppress_startup_logs():
        os.write(2, line.encode())
    assert capfd.readouterr().err == (line if is_printed else "")
