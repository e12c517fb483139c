import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcheck.baseline import store
from convcheck.secrets import Secrets, masked, masked_arguments, masked_command

VALUE = "Zq8vW3xLk9Tt"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            (name, VALUE)
            for name in ("MYSQL_PWD", "GITHUB_PAT", "HF_TOKEN", "SENTRY_DSN", "DEPLOY_PSW", "SLACK_WEBHOOK")
        ),
        ("NOTIFY", f"https://hooks.slack.com/services/T01/B02/{VALUE}"),
        ("DB", f"Server=db;User Id=me;Password={VALUE};"),
        ("DB", f"host=db password={VALUE} dbname=runs"),
        ("STORE", f"DefaultEndpointsProtocol=https;AccountName=a;AccountKey={VALUE}=="),
        ("DATABASE_URL", f"postgres://me:{VALUE}@db/runs"),
        ("X", f"ghp_{VALUE * 3}"),
    ],
)
def test_a_variable_is_known_by_its_name_or_its_form(name, value):
    assert masked(name, value).startswith("sha256:")
    assert VALUE not in Secrets([{name: value}]).hidden(
        f"it is {value}" + (f", or {VALUE}" if "Password" in value else "")
    )


@pytest.mark.parametrize("name", ["PWD", "OLDPWD", "PATH", "DATA_PATH", "TOKENIZERS_PARALLELISM", "PATCH_SIZE"])
def test_other_variables_stay(name):
    assert masked(name, "/data/images") == "/data/images"


@pytest.mark.parametrize(
    "words",
    [
        ["--hf-token", VALUE],
        [f"--hub_token={VALUE}"],
        ["--api-key", VALUE],
        [f"--password={VALUE} with a space"],
        [f"logger.wandb.api_key={VALUE}"],
        ["--db", f"mysql://me:{VALUE}@db/runs"],
        ["--db", f"redis://:{VALUE}@db"],
        ["--data", f"https://store/a.tar?sv=1&sig={VALUE}&se=2"],
        ["bash", "-c", f"cd a && HF_TOKEN={VALUE} python train.py"],
        ["bash", "-c", f"python train.py --lr 1 --hf-token '{VALUE}' --amp"],
    ],
)
def test_a_command_keeps_a_hash_that_shows_a_change(words):
    hashed = masked_command(["python", *words])
    assert VALUE not in " ".join(hashed)
    assert masked_command(hashed) == hashed
    assert masked_command(["python", *(word.replace(VALUE, VALUE.lower()) for word in words)]) != hashed
    assert VALUE not in Secrets([], [words]).hidden(f"Namespace({words!r})")


def test_a_command_without_one_stays_as_it_is():
    words = "python t.py --max-tokens 4096 --tokenizer gpt2 --eos-token </s> --label-key labels --use-auth-token --amp"
    assert masked_command(words.split()) == words.split()
    assert masked_command(["sh", "-c", words]) == ["sh", "-c", words]


def test_a_factorys_arguments():
    arguments = {"data_args": {"token": VALUE, "split": "train", "size": 3}}
    assert masked_arguments(arguments)["data_args"] == {"token": masked("TOKEN", VALUE), "split": "train", "size": 3}
    assert Secrets([], [[json.dumps(arguments, separators=(",", ":"))]]).hidden(f"bad {VALUE}") == "bad [token]"


@given(st.lists(st.text(string.ascii_uppercase + "+/", min_size=8, max_size=40), min_size=1, max_size=4), st.data())
def test_no_line_of_a_secret_survives_a_prefix_an_escape_or_a_cut(lines, data):
    secret = "\n".join(lines)
    log = data.draw(st.sampled_from([secret, repr(secret), json.dumps(secret), secret.replace("\n", "\r\n[rank0]: ")]))
    hidden = Secrets([{"my_key": secret}]).hidden(f"before {log} after", data.draw(st.integers(0, len(log))))
    assert not set(hidden) & set(string.ascii_uppercase)
    assert hidden.endswith(" after")


def test_a_baseline_that_holds_one_in_clear_opens_is_not_stale_and_shows_nothing(cli, project, tmp_path):
    reference = {"command": f"python mlp.py --hf-token {VALUE}1"}
    project({"same": "python mlp.py"}, reference=reference, env={"MYSQL_PWD": f"{VALUE}2"})
    path = tmp_path / "baselines" / "mlp.json"
    content = json.loads(path.read_text())
    del content["checksum"]
    content["definition"] |= {"command": reference["command"].split(), "env": {"MYSQL_PWD": f"{VALUE}2"}}
    path.write_text(json.dumps(content | {"checksum": store.fingerprint(content)}))
    runs = [cli("run", "mlp.yaml"), cli("baseline", "show", "mlp.yaml")]
    assert runs[0].returncode == 0, runs[0].stdout
    assert [x for x in (tmp_path / "convcheck-out").rglob("*.*") if VALUE.encode() in x.read_bytes()] == []
    project({"same": "python mlp.py"}, reference=reference, env={"MYSQL_PWD": f"{VALUE}3"})
    runs.append(cli("run", "mlp.yaml"))
    assert "env.MYSQL_PWD changed" in runs[-1].stdout
    assert [run.stdout for run in runs if VALUE in run.stdout] == []


def test_a_log_brings_no_secret_and_no_command_into_any_report(cli, project, tmp_path):
    key = "\n".join(f"line{at}{VALUE * 5}" for at in range(3))
    env = {"DEPLOY_KEY": key, "LONG_TOKEN": VALUE * 40, "GITHUB_ACTIONS": "true"}
    (tmp_path / "leaks.py").write_text(
        "import os, sys\n"
        "if 'cut' in sys.argv:\n"
        "    sys.exit(os.environ['LONG_TOKEN'] + '.' * (65536 - 200))\n"
        "print(os.environ['DEPLOY_KEY'], os.environ['LONG_TOKEN'], sys.argv, sep='\\n')\n"
        "sys.exit('::error::made up\\n##[group]x ##vso[task.complete]\\n[[ATTACHMENT|/etc/passwd]]')\n"
    )
    project({"whole": f"python leaks.py --hf-token {VALUE}", "cut": "python leaks.py cut"})
    said = [cli("run", "mlp.yaml", env=env).stdout]
    said += [x.read_text() for x in (tmp_path / "convcheck-out").iterdir() if x.is_file()]
    assert len(said) == 5
    for report in said:
        assert "LONG_TOKEN" in report and "made up" in report
        assert [x for x in (VALUE[:6], "::error", "##[", "##vso[", "[[ATTACHMENT|") if x in report] == []
