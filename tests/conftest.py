import os
import signal
from pathlib import Path

import pytest
import torch

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # The conformance suite runs on GPU machines that have only torch, Triton and pytest.
    pass
else:
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=40,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of golden numbers and real scans beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "golden").is_dir():
        if os.environ.get("STRATFORMER_REQUIRE_SHARED"):
            pytest.fail(f"{folder} is missing, and STRATFORMER_REQUIRE_SHARED is set")
        pytest.skip("needs the golden numbers and real scans in ../shared")
    return folder
