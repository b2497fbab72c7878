"""When `run` warns of a grant's time limit."""

from types import SimpleNamespace

import pytest

from gpuslice_launcher.foreground.lease import _EndWarner


def test_only_a_suspension_since_the_commands_start_puts_the_warning_off():
    grant = SimpleNamespace(state="active", notices=(), time_limit_seconds=3600, suspended_seconds=1000)
    warner = _EndWarner(grant)
    assert warner.check(grant) == pytest.approx(3300, abs=60)
    grant.suspended_seconds += 500
    assert warner.check(grant) == pytest.approx(3800, abs=60)
