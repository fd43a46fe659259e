"""The two promises: a program that follows a release's docs keeps working, and what a release stored opens whole.

Each test makes something with the release, and hands it to the current code. Both are driven only through what the
docs name, so these tests hold however the source is laid out. Defaults, numbers and cache keys are free to change.
"""

import pytest

pytest.register_assert_rewrite("tests.compatibility.comparing")
