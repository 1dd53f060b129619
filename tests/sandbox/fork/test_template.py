"""A fork behaves as a new interpreter would, and a server for which that cannot hold starts afresh."""

import importlib.util
import json
import subprocess
from pathlib import Path

import pytest
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

from broker.episodes import BrokerError
from broker.sandbox.fork.template import open_template
from tests.sandbox.fork.images import SERVE, ask, make_image, start_many

NOTES_ITS_PROCESS = "import os\nimported_in = os.getpid()\n"
DESCRIBE = """
import os, sys
main = sys.modules["__main__"]
described = [sys.argv, sys.path, os.getcwd(), str(sys.flags), sys.warnoptions, sys.stdout.write_through]
described += [__name__, __package__, globals().get("__file__"), vars(main) is globals()]
if "DESCRIBE" in os.environ:
    print(__import__("json").dumps(described))
    sys.exit()
"""


async def ask_two(image, tmp_path, expression):
    """Returns why episodes start afresh, and two episodes' answers."""
    async with open_template(image, {}, tmp_path) as template:
        return template.afresh, [await ask(server, expression) for server in await start_many(template, 2)]


async def test_text_has_one_hash_under_every_template(tmp_path):
    image = make_image(tmp_path)
    hashes = set()
    for worker in ("one", "another"):
        (tmp_path / worker).mkdir()
        _, answers = await ask_two(image, tmp_path / worker, "hash('secret')")
        hashes.update(answers)
    assert len(hashes) == 1


async def test_agentenvs_mail_server_is_forked_and_answers_a_tool_call(tmp_path):
    package = Path(importlib.util.find_spec("agent_env").origin).parent
    mail = (package / "examples/mail-mcp/envs/mail/server.py").read_text()
    async with open_template(make_image(tmp_path, files={"app/server.py": mail}), {}, tmp_path) as template:
        assert template.afresh == ""
        server = await template.start()
        async with streamable_http_client(f"{server.url}/mcp") as (read, write, _), ClientSession(read, write) as mcp:
            await mcp.initialize()
            result = await mcp.call_tool("search_emails", {"query": "pizza"})
    assert [email["id"] for email in json.loads(result.content[0].text)] == ["m-2"]


@pytest.mark.parametrize("option", ["--loop=uvloop", "--reload"])
async def test_uvicorn_is_forked_though_c_code_or_a_child_listens(tmp_path, option):
    app = "from starlette.responses import JSONResponse\nimport secrets\napp = JSONResponse(secrets.token_hex())"
    arguments = ["-m", "uvicorn", "web:app", "--port=18765", option, "--lifespan=off"]
    image = make_image(tmp_path, files={"app/web.py": app}, arguments=arguments)
    afresh, [first, second] = await ask_two(image, tmp_path, "")
    assert afresh == ""
    assert first != second


@pytest.mark.parametrize(
    "arguments",
    [
        ["server.py", "-x", "1"],
        ["-u", "-W", "ignore", "tools/__main__.py"],
        ["-Oum", "tools", "-m", "x"],
        ["-I", "server.py"],
        ["tools"],
        ["-c", DESCRIBE + SERVE, "last"],
    ],
    ids=lambda arguments: arguments[0],
)
async def test_a_fork_is_run_as_python_runs_the_same_command(tmp_path, arguments):
    files = {"app/tools/__init__.py": "", "app/tools/__main__.py": DESCRIBE + SERVE}
    image = make_image(
        tmp_path, DESCRIBE, files=files, libraries={}, arguments=arguments, variables={"PYTHONPATH": "a"}
    )
    variables = {"DESCRIBE": "", "LANG": "C.UTF-8", "PYTHONHASHSEED": "0", **image.variables}
    plain = subprocess.check_output([image.python, *arguments], cwd=image.files / "app", env=variables, text=True)
    afresh, [forked, _] = await ask_two(image, tmp_path, "described")
    assert afresh == ""
    assert forked == json.loads(plain.replace(str(image.files), ""))


async def test_libraries_are_imported_in_the_template_and_the_images_own_modules_in_each_episode(tmp_path):
    libraries = {
        "library.py": NOTES_ITS_PROCESS,
        "lazy.py": NOTES_ITS_PROCESS,
        "installed.py": NOTES_ITS_PROCESS,
        "installed-1.dist-info/direct_url.json": '{"url": "file:///app", "dir_info": {}}',
        "installed-1.dist-info/RECORD": "installed.py,sha256=x,1\n",
    }
    on_a_request = "import sys\nsys.addaudithook(lambda event, _: event == 'compile' and __import__('lazy'))\n"
    before = "import library, installed, copied, http.server\n" + on_a_request
    image = make_image(tmp_path, before, files={"app/copied.py": NOTES_ITS_PROCESS}, libraries=libraries)
    expression = "[each.imported_in == os.getpid() for each in (library, __import__('lazy'), installed, copied)]"
    assert await ask_two(image, tmp_path, expression) == ("", [[False, False, True, True]] * 2)


async def test_an_installed_package_that_the_command_names_runs_in_each_episode(tmp_path):
    libraries = {"served/__init__.py": NOTES_ITS_PROCESS, "served/main.py": "import served" + SERVE}
    image = make_image(tmp_path, libraries=libraries, arguments=["-m", "served.main"])
    assert await ask_two(image, tmp_path, "served.imported_in == os.getpid()") == ("", [True, True])


async def test_the_images_own_modules_are_compiled_before_any_episode(tmp_path):
    image = make_image(tmp_path, "import copied", files={"app/copied.py": ""}, arguments=["-B", "server.py"])
    assert await ask_two(image, tmp_path, "os.path.exists(copied.__cached__)") == ("", [True, True])


async def test_a_server_that_imports_pandas_is_forked_though_its_allocator_has_a_thread(tmp_path):
    image = make_image(tmp_path, "import pandas")
    assert await ask_two(image, tmp_path, "pandas.Series(['a', 'b']).str.upper().tolist()") == ("", [["A", "B"]] * 2)


async def test_every_random_generator_differs_between_forks(tmp_path):
    image = make_image(tmp_path, "import numpy.random, random, ssl, tempfile, uuid")
    draws = "random.random(), numpy.random.rand(), ssl.RAND_bytes(8), uuid.uuid4(), tempfile.mkdtemp()"
    afresh, [first, second] = await ask_two(image, tmp_path, f"list(map(str, [{draws}]))")
    assert afresh == ""
    assert set(first).isdisjoint(second)


async def test_a_librarys_own_generator_differs_between_forks_unless_it_was_given_a_seed(tmp_path):
    library = "import random\nfree = random.Random()\nfixed = random.Random(7)\nlater = random.Random()\nlater.seed(7)"
    image = make_image(tmp_path, "from dice import *", libraries={"dice.py": library})
    afresh, [first, second] = await ask_two(image, tmp_path, "[each.random() for each in (free, fixed, later)]")
    assert afresh == ""
    assert first[0] != second[0]
    assert first[1:] == second[1:]


@pytest.mark.parametrize(
    ("before", "library", "reason"),
    [
        ("", "import threading\nthreading.Thread(target=threading.Event().wait).start()", "a thread running"),
        ("", "import subprocess\nsubprocess.Popen(['sleep', '600'])", "a process running"),
        ("", "log = open('/tmp/log', 'w')", "/tmp/log open"),
        ("", "import os\nos.mkdir('/tmp/cache')", "/tmp/cache changed"),
        ("", "import mmap\nshared = mmap.mmap(-1, 8)", "shared memory"),
        ("", "import settings", "its own module settings"),
        ("import os\nos.environ['MODE'] = 'x'\n", "", "the variable MODE"),
        ("import sys\nsys.configured = True\n", "import sys\nsys.configured", "library is not imported alike"),
        ("import sys\nsys.configured = True\n", "import sys\nhasattr(sys, 'configured') or exit()", "ends the interp"),
    ],
    ids=["thread", "process", "descriptor", "file", "memory", "own module", "variable", "error", "exit"],
)
async def test_a_server_that_cannot_be_forked_safely_starts_afresh_and_says_why(tmp_path, before, library, reason):
    libraries = {"library.py": NOTES_ITS_PROCESS + library}
    image = make_image(tmp_path, before + "import library", files={"app/settings.py": ""}, libraries=libraries)
    afresh, answers = await ask_two(image, tmp_path, "library.imported_in == os.getpid()")
    assert reason in afresh
    assert answers == [True, True]


async def test_a_library_with_a_numpy_generator_of_its_own_starts_afresh(tmp_path):
    numpy = "import sys, types\nclass BitGenerator: pass\nthe_global_one = BitGenerator()"
    libraries = {"numpy/__init__.py": "", "numpy/random.py": numpy}
    libraries["dice.py"] = "import numpy.random\ngenerator = numpy.random.BitGenerator()"
    afresh, _ = await ask_two(make_image(tmp_path, "import dice", libraries=libraries), tmp_path, "0")
    assert "NumPy generator" in afresh


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["server.py"], "as it started, the server ended with status 1: .*No module named 'absent'. Fix the server"),
        (["other.py"], "No such file or directory: 'other.py'"),
        (
            ["-c", "import socket; socket.create_server(('', 18765)); exit('no data')"],
            "as it started, the server ended.*: no data",
        ),
        (["-u"], "`python -u` cannot be run: it names no script or module"),
        (["--version"], "option --version not recognized"),
    ],
)
async def test_a_server_that_cannot_start_is_refused_in_one_line_with_the_cause(tmp_path, arguments, cause):
    with pytest.raises(BrokerError, match=cause) as refused:
        async with open_template(make_image(tmp_path, "import absent", arguments=arguments), {}, tmp_path):
            pass
    assert "\n" not in str(refused.value)


async def test_a_server_that_listens_on_another_port_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("broker.sandbox.fork.trial._START_TIMEOUT", 0.5)
    image = make_image(tmp_path, files={"app/server.py": SERVE.replace("18765", "8000")})
    with pytest.raises(BrokerError, match="did not listen on port 18765"):
        async with open_template(image, {}, tmp_path):
            pass
