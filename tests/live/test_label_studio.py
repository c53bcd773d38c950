"""Labels a pool through a real Label Studio, which this starts on loopback.

Install ``label-studio`` in an environment of its own, and run
``LABEL_STUDIO=<its program> pytest tests/live/test_label_studio.py``.
"""

import os
import secrets
import socket
import subprocess
import threading
import time
from pathlib import Path

import httpx
import pytest
from label_studio_sdk import LabelStudio

from lightning_imbalance.labelling import label_studio_server
from lightning_imbalance.labelling.project import Project
from tests.labelling import people


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, token, folder = f"http://127.0.0.1:{port}", secrets.token_hex(20), tmp_path_factory.mktemp("server")
    offline = dict.fromkeys(("LATEST_VERSION_CHECK", "COLLECT_ANALYTICS"), "false") | {
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
    }
    line = f"start --no-browser --internal-host 127.0.0.1 --port {port} --data-dir {folder} --enable-legacy-api-token"
    line += f" --username annotator@example.com --password {secrets.token_hex(8)} --user-token {token}"
    with subprocess.Popen([os.environ["LABEL_STUDIO"], *line.split()], env=os.environ | offline) as process:
        try:
            while not is_up(url):
                assert process.poll() is None
                time.sleep(1)
            yield url, token
        finally:
            process.kill()


def is_up(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def label_everything(client, task, stop):
    done = set()
    while not stop.wait(0.5):
        for project in list(client.projects.list())[:1]:  # the newest
            for own in list(client.tasks.list(project=project.id)):
                if own.id not in done and not own.total_annotations:
                    done.add(own.id)
                    text = own.data["text"]
                    if task == "text":
                        value = {"choices": [people.TOPICS[text]]}
                        result = [{"from_name": "label", "to_name": "item", "type": "choices", "value": value}]
                    else:
                        result = people.span_results(text, people.SPANS[text])
                    client.annotations.create(own.id, result=result)


@pytest.mark.parametrize(("task", "classes"), [("text", "[billing,login,outage]"), ("tagging", "[PER,LOC,ORG]")])
def test_one_command_labels_a_pool_over_a_bad_connection(server, tasks, command, said, monkeypatch, task, classes):
    url, token = server
    truth = people.TOPICS if task == "text" else {text: list(map(list, own)) for text, own in people.SPANS.items()}
    Path("pool.txt").write_text("\n".join(truth))
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", token)
    monkeypatch.setattr(label_studio_server, "_POLL_SECONDS", 0.5)
    send, lost = httpx.HTTPTransport.handle_request, set()

    def lose_each_first_answer(transport, request):
        response = send(transport, request)
        if threading.current_thread() is threading.main_thread() and (request.method, request.url.path) not in lost:
            lost.add((request.method, request.url.path))
            raise httpx.ReadError("lost")
        return response

    client, stop = LabelStudio(base_url=url, api_key=token), threading.Event()
    before = len(list(client.projects.list()))
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lose_each_first_answer)
    (annotator := threading.Thread(target=label_everything, args=(client, task, stop))).start()
    try:
        own = f"--data.path pool.txt --data.classes {classes} --trainer.callbacks.label_studio {url}"
        sizes = "--trainer.callbacks.budget 40 --trainer.callbacks.initial 10 --trainer.callbacks.step 12"
        command(f"fit --config {task}-pool --config frugal {tasks[task]} {own} {sizes} --trainer.callbacks.min_steps 0")
    finally:
        stop.set()
        annotator.join()
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", send)
    project, made = Project("labels"), list(client.projects.list())
    sent = list(client.tasks.list(project=made[0].id, fields="all"))
    assert len(made) == before + 1 and sorted(own.data["item_id"] for own in sent) == sorted(project.asked())
    assert project.labels() == {key: truth[own["input"]] for key, own in project.asked().items()} and len(sent) == 40
    assert {own["by"] for own in project.ledger.of_kind("answer")} == {"Label Studio user annotator@example.com"}
    assert task == "tagging" or any(own.predictions_score for own in sent)
    written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(token.encode() in content for content in written) and token not in said()


def test_a_wrong_token(server, tasks, command, monkeypatch):
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "0" * 40)
    own = f"--data.classes [a,b] --trainer.callbacks.label_studio {server[0]}"
    with pytest.raises(SystemExit, match=r"status 401\. Check the token"):
        command(f"fit --config text-pool --config frugal {tasks['text']} {own}")
