"""What users wrote for an earlier release, and what they stored with it, must keep working.

Each test makes something with the release, and hands it to the current code. Both are driven only through what the
docs name, so these tests hold however the source is laid out.
"""

import pytest

pytest.register_assert_rewrite("tests.compatibility.comparing")
