"""`serve --ray` where it has no cluster to join."""

import socket

import pytest

from examples.ports import free_port


async def test_an_address_with_no_cluster_is_one_line(stack):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert f"no Ray cluster answers at {address}. Start one" in await stack.refusal(f"--ray={address}")


async def test_an_address_where_something_else_listens_is_one_line(stack, tmp_path):
    other = await stack.broker("--workers=0")
    private = {"RAY_TMPDIR": str(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

    said = await stack.refusal(f"--ray={other.address}", env=private)

    assert f"cannot join the Ray cluster at {other.address}" in said and "ray status" in said


async def test_without_ray_installed_the_extra_is_named(stack, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ray'] = None\n")

    assert '"ray" extra' in await stack.refusal(f"--ray=127.0.0.1:{free_port()}", env={"PYTHONPATH": str(tmp_path)})


@pytest.mark.parametrize(
    ("flag", "cause"), [("--ray-resources=GPU=1", "never holds a GPU"), ("--ray=ray://127.0.0.1:1", "HOST:PORT")]
)
async def test_a_bad_setting_is_refused_before_ray_is_dialled(stack, flag, cause):
    assert cause in await stack.refusal(f"--ray=127.0.0.1:{free_port()}", flag)
