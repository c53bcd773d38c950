"""Keeps a project on a Label Studio server in step with the ledger."""

import json
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.atomic import write_whole
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.extras import require
from lightning_imbalance.labelling import label_studio
from lightning_imbalance.labelling.inbox import take_in_files
from lightning_imbalance.labelling.project import Project

TOKEN_VARIABLE = "LABEL_STUDIO_API_KEY"
_POLL_SECONDS, _TRIES = 5.0, 7
_ONCE = {"max_retries": 0}  # a request whose answer was lost may have been carried out


class LabelStudioServer:
    """Sends the pending items to a server, and takes its answers into the ledger.

    Every exchange starts by asking what the server has, so one that breaks off can be repeated without harm.
    """

    def __init__(self, url: str, project: Project) -> None:
        if not os.environ.get(TOKEN_VARIABLE):
            raise ConfigurationError(f"Put your Label Studio token in the environment variable {TOKEN_VARIABLE}.")
        self._url, self._project, self._number = url.rstrip("/"), project, 0
        self._sdk = require("label_studio_sdk", "label-studio")

    def wait(self, most_pending: int) -> None:
        """Send what is new, and collect answers until no more than this many items are pending."""
        said = None
        while True:
            self._patiently(self._exchange)
            if (pending := len(self._project.with_status("pending"))) <= most_pending:
                return
            if pending != said:
                rank_zero_info(f"{(said := pending):,} item(s) wait at {self._url}/projects/{self._number}")
            time.sleep(_POLL_SECONDS)

    def _exchange(self) -> None:
        client = self._sdk.LabelStudio(base_url=self._url, api_key=os.environ[TOKEN_VARIABLE])
        number = self._number = self._number or self._find_project(client)
        export = client.projects.exports.download_sync(number, download_all_tasks=True, export_type="JSON")
        tasks = json.loads(b"".join(export))
        self._take_in(tasks, {user.id: user.email for user in client.users.list()})
        present = {task["data"].get("item_id") for task in tasks}
        if new := [item for item in self._project.with_status("pending") if item.id not in present]:
            request = label_studio.tasks_of(new, self._project.form)
            client.projects.import_tasks(number, request=request, request_options=_ONCE)

    def _find_project(self, client: Any) -> int:
        ledger = self._project.ledger
        if not any(ledger.of_kind("server")):  # before the project is made, so that a second try finds it
            ledger.add([{"event": "server", "title": f"{self._project.folder.name[:36]} {secrets.token_hex(4)}"}])
        title = next(ledger.of_kind("server"))["title"]
        # People may rename a project, so its first title is kept in the description.
        for project in client.projects.list():
            if title in (project.title, project.description):
                return project.id
        config = label_studio.config_of(self._project.form).decode()
        return client.projects.create(title=title, description=title, label_config=config, request_options=_ONCE).id

    def _take_in(self, tasks: list[dict[str, Any]], people: dict[int, str]) -> None:
        """Save the answers as an export, which is then read as any other is."""
        for task in tasks:
            task["data"].pop("image", None)
            for annotation in task["annotations"]:
                person = annotation["completed_by"]
                annotation["completed_by"] = people.get(person["id"] if isinstance(person, dict) else person, person)
        kept = [{name: task[name] for name in ("id", "data", "annotations", "updated_at")} for task in tasks]
        path = self._project.folder / "answers" / "label-studio-server.json"
        if path.exists() or any(task["annotations"] for task in tasks):
            write_whole(path, json.dumps(kept))
            for message in take_in_files(self._project, "utf-8"):
                rank_zero_info(message)

    def _patiently(self, exchange: Callable[[], None]) -> None:
        httpx, errors = (require(name, "label-studio") for name in ("httpx", "label_studio_sdk.core.api_error"))
        for turn in range(_TRIES):
            try:
                return exchange()
            except httpx.TransportError as error:
                cause = type(error).__name__
            except errors.ApiError as error:  # not its text, whose headers might hold a secret
                cause = f"status {error.status_code}"
                if error.status_code in (401, 403):
                    cause += f". Check the token in {TOKEN_VARIABLE}"
                if (error.status_code or 0) < 500:
                    break
            time.sleep(_POLL_SECONDS * 2**turn / 5)
        raise ConfigurationError(
            f"Label Studio at {self._url} failed with {cause}. No answer is lost: run the same command again to go on."
        ) from None
