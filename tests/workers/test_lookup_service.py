import http.client
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlencode

import pytest

from tests.cli.command import eventually, run
from tests.support.processes import PATIENCE
from tests.workers.programs import WORKERS, started

TOKENS = [f"tökén{number}" for number in range(50_000)]
ASKED = [TOKENS[0], TOKENS[123], TOKENS[-1], "unheard of"]
FORWARD, BACKWARD = [0, 123, 49_999, -1], [49_999, 49_876, 0, -1]


def ask(port):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET", "/?" + urlencode({"token": ASKED}, doseq=True))
        response = connection.getresponse()
        assert response.status == 200
        return json.load(response)


@pytest.mark.parametrize("options", [[], ["--preload"]])
def test_workers_answer_while_the_vocabulary_is_replaced(tmp_path, container, options):
    def load(tokens):
        (tmp_path / "tokens.txt").write_text("\n".join(tokens), "utf-8")
        run("load", "vocabulary", tmp_path / "tokens.txt", "--container", container)

    load(TOKENS)
    environment = {
        **os.environ,
        "VOCABULARY_CONTAINER": container,
        "HOME": str(tmp_path),
        "XDG_RUNTIME_DIR": str(tmp_path),
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, answers = listener.getsockname()[1], []
        command = [
            "-m",
            "gunicorn",
            "--chdir",
            WORKERS,
            "--workers",
            3,
            "--bind",
            f"fd://{listener.fileno()}",
            *options,
        ]

        def workers_seen():
            answers.append(ask(port))
            return {answer["worker"] for answer in answers}

        with started(*command, "lookup_service:app", env=environment, pass_fds=[listener.fileno()]) as server:
            eventually(lambda: len(workers_seen()) == 3)
            for tokens, expected in ((TOKENS[::-1], BACKWARD), (TOKENS, FORWARD)):
                with ThreadPoolExecutor(1) as background:
                    refresh = background.submit(load, tokens)
                    while not refresh.done():
                        answers.append(ask(port))
                    refresh.result()
                assert [ask(port)["ids"] for _ in range(20)] == [expected] * 20
            assert all(answer["ids"] in (FORWARD, BACKWARD) for answer in answers)
            server.send_signal(signal.SIGTERM)
            assert server.wait(PATIENCE) == 0
    assert run("get", "vocabulary", TOKENS[123], "--container", container) == "123\n"
