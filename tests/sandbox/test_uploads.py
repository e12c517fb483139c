"""A checked program publishes nothing: not by its closing code, a tracker or the Hugging Face Hub."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from convcheck.runner.run_errors import find_run_error
from convcheck.sandbox.uploads import OFFLINE

CLOSES = """
import atexit, os, sys, torch, urllib.request
from multiprocessing import shared_memory

def post(what):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1] + what, b"{}")

def train(rank=0):
    atexit.register(post, "/atexit")
    if "ranks" in sys.argv:
        meeting = f"file://{os.environ['TMPDIR']}/meet"
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    memory = shared_memory.SharedMemory(create=True, size=8)
    post(f"/started/{memory.name}")
    model = torch.nn.Linear(4, 1)
    model = torch.nn.parallel.DistributedDataParallel(model) if "ranks" in sys.argv else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        for batch in torch.utils.data.DataLoader(torch.randn(1000, 4), 4, num_workers=int("workers" in sys.argv)):
            model(batch).square().mean().backward()
            optimizer.step()
    finally:
        post("/finally")

if "ranks" in sys.argv:
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    post("/after-the-ranks")
else:
    train()
"""


@pytest.fixture
def server():
    """It records each request, and answers as the Hub does for a small file."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            seen.append((self.command, self.path))
            self.send_response(200)
            for name, value in {"Content-Length": 2, "ETag": '"1"', "X-Repo-Commit": "1" * 40}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else b"{}")

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.seen, http.url = seen, f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield http
        http.shutdown()


@pytest.mark.parametrize("word", ["workers", "ranks"])
def test_no_closing_code_runs_and_shared_memory_is_freed(lab, server, word):
    """tests/observe/test_start.py shows that the rest of a shell script does not run either."""
    (lab.programs / "closes.py").write_text(CLOSES)
    run = lab.watch(f"python closes.py {server.url} {word}")
    assert find_run_error(run) is None
    assert [path.split("/")[1] for _, path in server.seen] == ["started"] * len(run.ranks)
    assert not any(os.path.exists(path.replace("/started", "/dev/shm")) for _, path in server.seen)


def test_trackers_are_offline_whatever_the_shell_says_unless_the_suite_says_otherwise(lab, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("MLFLOW_RUN_ID", "1")
    run = lab.watch("env", env={"NEPTUNE_MODE": "async"})
    given = dict(line.partition("=")[::2] for line in (run.folder / "rank0.log").read_text().splitlines())
    assert {name: given[name] for name in OFFLINE} == OFFLINE | {"NEPTUNE_MODE": "async"}
    assert "MLFLOW_RUN_ID" not in given


@pytest.mark.parametrize("preload", [False, ["huggingface_hub.hf_api"]])
def test_the_hub_is_read_and_never_changed(lab, server, tmp_path, preload):
    (lab.programs / "hub.py").write_text(
        "import huggingface_hub as hub\n"
        "file = hub.hf_hub_download('someone/base', 'config.json')\n"
        "name = hub.create_repo('someone/model', exist_ok=True).repo_id\n"
        "hub.upload_file(path_or_fileobj=file, path_in_repo='a', repo_id=name, run_as_future=True).result()\n"
        "hub.HfApi().upload_folder(folder_path='.', repo_id=name).commit_url\n"
        "hub.delete_repo(name)\n"
    )
    env = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "no_proxy": "*"}
    run = lab.watch("python hub.py", env=env, preload=preload)
    assert "DELETE /api/repos/delete" in find_run_error(run)
    assert {method for method, _ in server.seen} == {"HEAD", "GET"}
    assert [path.read_text() for path in tmp_path.glob("hub/*/snapshots/*/config.json")] == ["{}"]


@pytest.mark.slow
def test_a_trainer_keeps_its_checkpoints_and_pushes_none(lab, server, monkeypatch, tmp_path):
    """It runs with this machine's file guard, and then without overlay mounts, as in Docker."""
    executor = lab.machine._executor
    keys = {"env": {"HF_ENDPOINT": server.url, "no_proxy": "*"}, "preload": ["transformers.trainer"]}
    for name, level in (("full", executor.level), ("docker", executor.level._replace(overlays=False))):
        monkeypatch.setattr(executor, "level", level)
        checkpoint = tmp_path / name / "checkpoint-1/model.safetensors"
        checkpoint.parent.mkdir(parents=True)
        checkpoint.write_text("precious")
        run = lab.watch(f"python publishes.py {tmp_path / name}", steps=6, **keys)
        assert find_run_error(run) is None
        assert any("checkpoint-1/" in path for path in run.ending.changes.discarded)
        assert sorted((tmp_path / name).rglob("*")) == [checkpoint.parent, checkpoint]
        assert checkpoint.read_text() == "precious"
    assert {method for method, _ in server.seen} <= {"GET", "HEAD"}
