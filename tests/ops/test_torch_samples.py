from pathlib import Path

from support import python


def test_pytorchs_own_samples():
    """In another process, because importing them freezes torch's flags for good."""
    assert " passed" in python("-m", "pytest", "-q", str(Path(__file__).with_name("torch_samples.py")))
