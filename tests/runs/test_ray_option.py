"""What `--ray` refuses before it needs a cluster. tests/real/test_ray.py has the rest."""

import socket
import sys

import pytest

ONE_STEP = "steps: {one: {value: 1}}"


def test_a_python_that_ray_lacks_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    result = run(ONE_STEP, None, "--ray", "local")
    assert result.exit_code == 2
    assert "--ray needs Python 3.14" in result.stderr


@pytest.mark.ray
def test_a_missing_extra_names_its_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = run(ONE_STEP, None, "--ray", "local")
    assert result.exit_code == 2
    assert "pip install" in result.stderr and '"ray>=' in result.stderr


@pytest.mark.ray
@pytest.mark.parametrize("address", ["", "head", "ray://127.0.0.1:10001", "127.0.0.1:99999"])
def test_what_is_no_address_is_refused(run, address):
    result = run(ONE_STEP, None, "--ray", address)
    assert result.exit_code == 2
    assert "not a cluster's address" in result.stderr


@pytest.mark.ray
def test_a_head_that_is_not_there_is_refused_at_once(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run(ONE_STEP, None, "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
    assert result.exit_code == 2
    assert "refused" in result.stderr
