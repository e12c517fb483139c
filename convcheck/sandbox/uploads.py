"""Keeps a checked program from publishing its short runs to an experiment tracker or the Hugging Face Hub."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from convcheck.sandbox.importing import after_import

OFFLINE = {
    "WANDB_MODE": "disabled",
    # MLflow has no such mode. These folders lie in the run's private view.
    "MLFLOW_TRACKING_URI": "mlruns",
    "MLFLOW_REGISTRY_URI": "mlruns",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
"""The variables that switch trackers off. They override the user's shell, and only a suite's `env:` overrides them."""
SERVER_RUN_VARIABLES = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "COMET_EXPERIMENT_KEY")
"""These variables name a run on a tracker's server. They are unset, since the offline modes could not find that run."""

_COMMITS = ("create_commit", "upload_folder")
_OTHER_PUSHES = ("upload_large_folder", "preupload_lfs_files", "create_branch", "create_tag")
_READS_BY_POST = ("/paths-info", "/validate-yaml")


def block_hub_pushes() -> None:
    """Patch huggingface_hub when it is imported, since no variable stops its uploads and still allows downloads."""
    after_import("huggingface_hub.hf_api", _skip_pushes)
    after_import("huggingface_hub.utils._http", _refuse_changes)


def _skip_pushes(hub: ModuleType) -> None:
    """Make the calls that training code uses succeed without sending anything."""

    def skipped(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(api: Any, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind_partial(api, *args, **kwargs).arguments
            url, result = f"{api.endpoint}/{given.get('repo_id')}", None
            print(f"convcheck skipped huggingface_hub.{original.__name__} for {url}.", file=sys.stderr)
            if original.__name__ == "create_repo":
                result = hub.RepoUrl(url, endpoint=api.endpoint)
            elif original.__name__ in _COMMITS:
                # CommitInfo parses the URL, and in some releases accepts only one on huggingface.co.
                result = hub.CommitInfo(
                    commit_url=f"{hub.constants.ENDPOINT}/convcheck/skipped/commit/{'0' * 40}",
                    commit_message="",
                    commit_description="",
                    oid="0" * 40,
                )
            if not kwargs.get("run_as_future"):
                return result
            future: Future[Any] = Future()
            future.set_result(result)
            return future

        return call

    for name in ("create_repo", *_COMMITS, *_OTHER_PUSHES):
        if original := getattr(hub.HfApi, name, None):
            setattr(hub.HfApi, name, skipped(original))
            setattr(hub, name, getattr(hub.api, name))


def _refuse_changes(http: ModuleType) -> None:
    """Make any other request that would change something on the Hub raise an error."""

    def checked(original: Callable[..., Any], position: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            method, path = args[position].method, urlsplit(str(args[position].url)).path
            if method not in ("GET", "HEAD") and "/api/" in path and not any(x in path for x in _READS_BY_POST):
                raise PermissionError(f"convcheck blocked a change to the Hugging Face Hub: {method} {path}")
            return original(*args, **kwargs)

        return call

    if hook := getattr(http, "hf_request_event_hook", None):
        vars(http)["hf_request_event_hook"] = checked(hook, 0)
    elif adapter := getattr(http, "UniqueRequestIdAdapter", None):  # before release 1.0
        adapter.send = checked(adapter.send, 1)
