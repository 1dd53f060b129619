"""What a Dockerfile is read as, and what in it is refused."""

from pathlib import PurePosixPath as P

import pytest

from broker.episodes import BrokerError
from broker.fork.recipe import read_recipe
from broker.fork.steps import Copy, FileCommand, Install, make_folder

FROM = "FROM python:3.12-slim"
CMD = 'CMD ["python", "server.py"]'
PUBLISHED = """\
# The server, on port 18765.
FROM python:3.12-slim
LABEL description="Weather data, © the city's (open) portal" \\
      licenses="Apache-2.0"
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 \\
    TASKS=/app/data/eval:/app/data/train
RUN pip install "mcp==1.30.0" "numpy>=2,<3" \\
    # a comment, and then a blank line

    && pip install --no-deps "core @ https://example.com/core.tar.gz#subdirectory=core"
WORKDIR /app
COPY src/weather weather
RUN useradd --create-home --uid 1000 weather
USER weather
EXPOSE 18765
HEALTHCHECK --interval=5s CMD curl -f localhost:18765 || exit 1
CMD ["python", "-m", "weather.server"]
"""


def read(*lines):
    return read_recipe("\n".join(lines).encode(), "Dockerfile")


def steps(*lines):
    return [step for _, step in read(FROM, *lines, CMD).steps]


def test_a_dockerfile_in_the_published_shape_is_read_whole():
    recipe = read(PUBLISHED)

    variables = {"PYTHONUNBUFFERED": "1", "PIP_NO_CACHE_DIR": "1", "TASKS": "/app/data/eval:/app/data/train"}
    assert (recipe.python, recipe.workdir, recipe.variables) == ("3.12", P("/app"), variables)
    assert recipe.arguments == ("-m", "weather.server")
    assert [line.number for line, _ in recipe.steps] == [7, 7, 11, 12]
    first, second, *others = (step for _, step in recipe.steps)
    assert first.arguments == ("mcp==1.30.0", "numpy>=2,<3")
    assert second.arguments == ("--no-deps", "core @ https://example.com/core.tar.gz#subdirectory=core")
    assert others == [make_folder(P("/app")), Copy(("src/weather",), P("/app/weather"), into_folder=False)]


@pytest.mark.parametrize(
    "saved",
    [
        PUBLISHED.replace("\n", "\r\n").encode(),
        PUBLISHED.encode("utf-8-sig"),
        PUBLISHED.encode("cp1252"),
        PUBLISHED.rstrip().encode(),
        PUBLISHED.replace("\n", " \t\n").encode(),
        PUBLISHED.replace("FROM ", "from\t").replace("RUN", "  run").replace("\nCMD", "\nCmd").encode(),
    ],
    ids=["CRLF", "BOM", "cp1252", "no last newline", "trailing blanks", "lower case"],
)
def test_the_way_that_a_file_was_saved_changes_nothing(saved):
    assert read_recipe(saved, "Dockerfile") == read(PUBLISHED)


@pytest.mark.parametrize(
    ("lines", "version"),
    [
        (["FROM python"], ""),
        (["FROM python:3-slim"], ""),
        (["FROM python@sha256:c208"], ""),
        (["FROM python:3.11.9-slim-bookworm AS server"], "3.11"),
        (["FROM --platform=linux/amd64 registry.example:5000/library/python:3.10-alpine@sha256:c208"], "3.10"),
        (["ARG VERSION=3.14", "FROM python:${VERSION}-slim"], "3.14"),
    ],
)
def test_the_base_gives_the_version_of_python(lines, version):
    assert read(*lines, CMD).python == version


def test_variables_expand_as_in_docker_and_only_those_of_env_reach_the_server():
    recipe = read(
        "ARG OUTER=outer HIDDEN=hidden",
        FROM,
        "ARG OUTER",
        "ARG HOME_OF=/srv BOTH=arg",
        "ENV BOTH=env SPACED=\"a b\" LITERAL='$OUTER' PRICE=\\$5",
        "ENV OLD_FORM ${OUTER}-$BOTH $HIDDEN.",
        "ENV PATH=/opt/bin:$PATH FALLBACK=${UNSET:-none}/${BOTH:-none}${BOTH:+/set}${UNSET:+/set}",
        "WORKDIR $HOME_OF/deep",
        "WORKDIR ../app",
        CMD,
    )

    assert recipe.workdir == P("/srv/app")
    assert recipe.variables.pop("PATH").startswith("/opt/bin:/usr/local/bin:")
    assert recipe.variables == {
        "BOTH": "env",
        "SPACED": "a b",
        "LITERAL": "$OUTER",
        "PRICE": "$5",
        "OLD_FORM": "outer-env .",
        "FALLBACK": "none/env/set",
    }


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("pip3 install --no-cache-dir -qU mcp", ["--upgrade", "mcp"]),
        ("python3.12 -m pip install mcp --root-user-action=ignore httpx", ["mcp", "httpx"]),
        ("uv pip install --system mcp", ["mcp"]),
        ('["/usr/local/bin/pip", "install", "mcp>=1"]', ["mcp>=1"]),
        ("--mount=type=cache,target=/root/.cache pip install mcp # it's needed", ["mcp"]),
        ("pip install 'mcp; python_version>\"3\"'", ['mcp; python_version>"3"']),
        ("pip install -r a.txt -c/b.txt", ["--requirement", P("/app/a.txt"), "--constraint", P("/b.txt")]),
        ("pip install . dist/*.whl", [P("/app"), P("/app/dist/*.whl")]),
        ("set -eux; cd ../../lib&&pip install -e .", ["--editable", P("/lib")]),
    ],
)
def test_the_usual_spellings_of_pip_install_become_arguments_of_uv(command, arguments):
    _, install = steps("WORKDIR /app", f"RUN {command}")

    assert isinstance(install, Install)
    assert list(install.arguments) == arguments


def test_pips_variables_count_as_its_options():
    [install] = steps("ENV PIP_EXTRA_INDEX_URL=https://example.com/simple PIP_PRE=1 PIP_NO_DEPS=0", "RUN pip install a")

    indexes = "--extra-index-url=https://example.com/simple", "--index-strategy=unsafe-best-match"
    assert install.arguments == ("--pre", *indexes, "a")


def test_no_path_leads_out_of_the_image_or_the_context():
    assert steps("COPY ../../etc/a ../../b", "RUN rm -rf ../c //d") == [
        Copy(("etc/a",), P("/b"), into_folder=False),
        FileCommand(("rm", "-rf", P("/c"), P("/d"))),
    ]


@pytest.mark.parametrize(
    "lines",
    [
        ["CMD python -u server.py --name 'a b'"],
        ["ENV NAME='a b'", 'CMD exec python3 -u server.py --name "$NAME"'],
        ['CMD ["sh", "-c", "python -u server.py --name \'a b\'"]'],
        ['CMD ["--name", "a b"]', 'ENTRYPOINT ["/usr/local/bin/python", "-u", "server.py"]'],
        ["ENTRYPOINT python -u server.py --name 'a b'", 'CMD ["ignored, as by Docker"]'],
        ['CMD ["bash"]', "CMD python -u server.py --name 'a b' \\"],
    ],
)
def test_the_command_may_be_written_in_any_of_dockers_forms(lines):
    assert read(FROM, *lines).arguments == ("-u", "server.py", "--name", "a b")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RUN pip install mcp && apt-get update", "cannot run `apt-get update`"),
        ("RUN python prepare.py", "cannot run `python prepare.py`"),
        ("RUN pip install mcp>=1.25", "no shell to act on >"),
        ("RUN pip install a || true", "no shell to act on |"),
        ('RUN pip install "$(cat list)"', "no shell to act on $("),
        ("RUN <<EOF\npip install mcp\nEOF", "no shell to act on <"),
        ("RUN pip install --target /lib mcp", "--target"),
        ("RUN pip install -r", "expected one argument"),
        ("RUN PIP_PRE=1 pip install mcp", "cannot run `PIP_PRE=1 pip`"),
        ("RUN mkdir -m 700 /data", "`mkdir -m`"),
        ("RUN --mount=type=secret,id=key pip install mcp", "--mount=type=secret"),
        ("COPY --from=builder /a /a", "--from=builder"),
        ("COPY --exclude=answers . .", "--exclude=answers"),
        ("COPY <<EOF /a\ntext\nEOF", "copies only files"),
        ("COPY server.py", "a source and a target"),
        ("ADD https://example.com/a /a", "copies only files"),
        ("ADD data.tar.gz /data", "copies only files"),
        ("ENV A=${PATH%:*}", "${A:-b}"),
        ("ENV A=1 B", "NAME=VALUE"),
        ("WORKDIR", "no arguments"),
        ("FROM python:3.12", "several stages"),
        ('SHELL ["bash", "-c"]', "does not follow SHELL"),
        ('CMD ["uvicorn", "server:app"]', '"python", "-m"'),
        ("CMD python seed.py && python server.py", "only a single"),
        ("CMD python server.py --host $MCP_HOST", "$MCP_HOST, which no ENV sets"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_line_and_the_alternative(line, cause):
    with pytest.raises(BrokerError) as raised:
        read(FROM, CMD, "", line)

    [message] = str(raised.value).splitlines()
    assert message.startswith("Dockerfile:4: ")
    assert cause in message
    assert "--sandbox local" in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"FROM ubuntu:24.04\n{CMD}", 'the image "ubuntu:24.04"'),
        (f"FROM example.com/micropython\n{CMD}", "Use FROM python"),
        (f"WORKDIR /app\n{FROM}", "comes before FROM"),
        (FROM, "without a command"),
        ("", "without a command"),
    ],
)
def test_a_file_without_a_python_base_or_a_command_is_refused(text, cause):
    with pytest.raises(BrokerError, match=f"^Dockerfile:1: .*{cause}"):
        read(text)
