"""What a Dockerfile is read as, and what in it is refused."""

import platform
from pathlib import PurePosixPath as P

import pytest

from broker.episodes import BrokerError
from broker.sandbox.fork.recipe import read_recipe
from broker.sandbox.fork.steps import Copy, FileCommand, Install, make_folder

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
    assert (recipe.python, recipe.workdir, recipe.variables) == (
        "3.12",
        P("/app"),
        variables | {"HOME": "/home/weather"},
    )
    assert recipe.arguments == ("-m", "weather.server")
    assert [line.number for line, _ in recipe.steps] == [7, 7, 11, 12, 13]
    first, second, *others = (step for _, step in recipe.steps)
    assert first.arguments == ("mcp==1.30.0", "numpy>=2,<3")
    assert second.arguments == ("--no-deps", "core @ https://example.com/core.tar.gz#subdirectory=core")
    copy = Copy(("src/weather",), P("/app/weather"), into_folder=False)
    assert others == [make_folder(P("/app")), copy, make_folder(P("/home/weather"))]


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
        (["FROM docker.io/python:3.9"], "3.9"),
        (["FROM public.ecr.aws/docker/library/python:3.11-slim"], "3.11"),
        (["ARG PYTHON_VERSION", "FROM python:${PYTHON_VERSION:-3.12}"], "3.12"),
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
        "HOME": "/root",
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


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r'"^\d+$"', r"^\d+$"),
        ("a$/b$", "a$/b$"),
        ("'${X:-y}'", "${X:-y}"),
        ("'${X%y}'", "${X%y}"),
        (r"\${X:-y}", "${X:-y}"),
        (r'"\$5 \\ \" \n"', r'$5 \ " \n'),
        ("${X:-a b}", "a b"),
        ("$HOME/~", "/~"),
    ],
)
def test_a_value_keeps_what_docker_keeps(written, value):
    assert read(FROM, f"ENV A={written}", CMD).variables["A"] == value


@pytest.mark.parametrize(
    ("lines", "paths"),
    [
        (["RUN rm -rf $PWD/tests"], ["/app/tests"]),
        (["RUN cd /srv && rm -rf ${PWD}/tests"], ["/srv/tests"]),
        (["RUN rm -rf ~/x $HOME/y '~'"], ["/root/x", "/root/y", "/app/~"]),
        (["RUN useradd app", "USER app", "RUN rm -rf ~"], ["/home/app"]),
        (["ENV HOME=/data", "RUN rm -rf ~/x"], ["/data/x"]),
        (
            ['ARG GONE="tests answers"', 'RUN rm -rf $GONE "$GONE" $UNSET'],
            ["/app/tests", "/app/answers", "/app/tests answers"],
        ),
        (['RUN ["rm", "-rf", "$HOME"]'], ["/app/$HOME"]),
    ],
)
def test_a_run_lines_paths_are_those_that_its_shell_would_give(lines, paths):
    assert steps("WORKDIR /app", *lines)[-1] == FileCommand(("rm", "-rf", *map(P, paths)))


def test_the_platforms_arguments_are_this_hosts_once_they_are_declared():
    line = "COPY lib/${TARGETARCH}/ ."

    assert [each.sources for each in steps(line, "ARG TARGETARCH", line)] == [
        ("lib",),
        ({"x86_64": "lib/amd64", "aarch64": "lib/arm64"}[platform.machine()],),
    ]


def test_the_command_has_the_variables_of_the_start_which_beat_those_of_env():
    lines = FROM, "ENV DATABASE_URL=old", "WORKDIR /app", "CMD python x.py $DATABASE_URL $MCP_HOST $PWD ~/a '$B'"

    recipe = read_recipe("\n".join(lines).encode(), "Dockerfile", {"DATABASE_URL": "new", "MCP_HOST": "0.0.0.0"})

    assert recipe.arguments == ("x.py", "new", "0.0.0.0", "/app", "/root/a", "$B")


@pytest.mark.parametrize(
    ("adding", "user", "home", "is_made"),
    [
        ("useradd --create-home --uid 1000 app", "app", "/home/app", True),
        ("useradd app -mu 1001 -s /bin/sh", "1001:1001", "/home/app", True),
        ("groupadd -r app && useradd -r -g app app && usermod -aG video app", "app:app", "/home/app", False),
        ("useradd -m -d /srv/app app", "app", "/srv/app", True),
        ("adduser --disabled-password --gecos '' app && adduser app video", "app", "/home/app", True),
        ("adduser --system --group app", "app", "/nonexistent", False),
        ("adduser -D -H -h /data app", "app", "/data", False),
        ("true", "nobody", "/nonexistent", False),
        ("true", "10001", "/", False),
    ],
)
def test_a_server_has_the_home_of_its_user(adding, user, home, is_made):
    recipe = read(FROM, f"RUN {adding}", f"USER {user}", CMD)

    assert recipe.variables["HOME"] == home
    assert [step for _, step in recipe.steps] == [make_folder(P(home))] * is_made


def test_a_user_whose_number_may_have_been_given_out_is_refused():
    with pytest.raises(BrokerError, match=r'^Dockerfile:3: the home of the user "1000"'):
        read(FROM, "RUN useradd app", "USER 1000", CMD)


@pytest.mark.parametrize(
    "line", ["COPY --chmod=600 key /key", "RUN chmod -R 0750 /key", "RUN chmod go-rwx /key", "RUN chmod u=rw,o= /key"]
)
def test_a_mode_that_hides_files_is_refused_where_there_is_a_user_to_hide_them_from(line):
    assert steps(line, "USER nobody", "USER root")
    with pytest.raises(BrokerError, match=r"^Dockerfile:2: the mode .* may hide files"):
        steps(line, "USER nobody")


def test_a_mode_that_hides_nothing_is_followed_for_any_user():
    assert len(steps("COPY --chmod=755 a /a", "RUN chmod +x /a && chmod -R a=rX,go-w /a", "USER nobody")) == 3


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_an_instruction_that_is_not_utf8_is_refused(encoding, line):
    with pytest.raises(BrokerError, match=f"^Dockerfile:{line}: .*Save the file as UTF-8"):
        read_recipe(f"{FROM}\nENV CITY=Zürich\n{CMD}".encode(encoding), "Dockerfile")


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
        ("ENV A", "NAME=VALUE"),
        ("ENV A=it's", "never closed"),
        ("ENV A=pa$$word", "for a dollar sign"),
        ("COPY lib/$PYTHON_VERSION/ .", "base image's $PYTHON_VERSION"),
        ("RUN rm -rf ~app/x", "~app is not expanded"),
        ('RUN rm -rf "$UNSET"', "empty path"),
        ('RUN rm -f "/app/*.json"', "no pattern"),
        ('RUN ["rm", "-f", "/app/*.json"]', "no pattern"),
        ("RUN set -f; rm -f *", "cannot run `set -f`"),
        ("RUN cd - && rm -f a", "cannot run `cd -`"),
        ('RUN ["bash", "-c", "rm -rf /app/{tests,answers}"]', "no bash to act on"),
        ("RUN rm -f /usr/bin/curl", "cannot be removed"),
        ("RUN rm -rf /usr/local/lib/python3.12/site-packages/quiz/answers", "Python and pip do not read"),
        ("RUN useradd -b /srv app", "cannot be added"),
        ("RUN usermod -d /srv app", "cannot run `usermod -d`"),
        ("USER app", "Add the user first"),
        ("CMD python server.py data/*.json", "no shell to match"),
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
    assert "--sandbox container" in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"FROM ubuntu:24.04\n{CMD}", 'the image "ubuntu:24.04"'),
        (f"FROM example.com/micropython\n{CMD}", "Use FROM python"),
        (f"FROM playwright/python\n{CMD}", "Use FROM python"),
        (f"FROM mcr.microsoft.com/playwright/python:v1.49\n{CMD}", "Use FROM python"),
        (f"# escape=`\n{FROM}\n{CMD}", "the directive `escape`"),
        (f"WORKDIR /app\n{FROM}", "comes before FROM"),
        (FROM, "without a command"),
        ("", "without a command"),
    ],
)
def test_a_file_without_a_python_base_or_a_command_is_refused(text, cause):
    with pytest.raises(BrokerError, match=f"^Dockerfile:1: .*{cause}"):
        read(text)
