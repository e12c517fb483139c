import json
import shlex
import string
import subprocess
import sys

import pytest
from chosen_experiments import only_experiments
from hypothesis import given
from hypothesis import strategies as st

from convcheck.baseline import store
from convcheck.core.secrets import Secrets, masked, masked_arguments, masked_command
from convcheck.runner.stored_logs import KEPT_AT_EACH_END, masked_log
from convcheck.suite.model import without_secrets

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
    assert masked(name, value).count("[secret]") == 1
    assert VALUE not in masked(name, value)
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
def test_a_command_keeps_no_trace_of_a_secret(words):
    stored = masked_command(["python", *words])
    assert VALUE not in " ".join(stored)
    assert masked_command(stored) == stored
    assert masked_command(["python", *(word.replace(VALUE, VALUE.lower()) for word in words)]) == stored
    assert VALUE not in Secrets([], [words]).hidden(f"Namespace({words!r})")


def test_a_command_without_one_stays_as_it_is():
    words = "python t.py --max-tokens 4096 --tokenizer gpt2 --eos-token </s> --label-key labels --use-auth-token --amp"
    assert masked_command(words.split()) == words.split()
    assert masked_command(["sh", "-c", words]) == ["sh", "-c", words]


def stale(stored, current):
    return store.differences(without_secrets(stored), without_secrets(current))


ARGUMENTS = [
    """--cfg '{"token":"@@"}'""",
    """--cfg='{"wandb": {"api_key": "@@"}, "lr": 3}'""",
    """--cfg '{"credentials": {"id": "}", "value": "@@"}}'""",
    r"""--cfg '{"inner": "{\"password\": \"@@\"}"}'""",
    """--cfg '{"args": ["--hf-token", "@@"]}'""",
    """--cfg "{'hfToken': '@@'}" """,
    "--cfg '{lr: 3, password: @@}'",
    "--db mysql://bob:@@/b#c@db.invalid/x",
    "--db mysql://bob:1/a@b/@@@db.invalid/x",
    "--header 'Authorization: Bearer @@'",
    "-H 'authorization:Basic @@'",
    "-H 'X-Api-Key: @@'",
    "-H PRIVATE-TOKEN:@@",
    "--db-pass @@",
    "--opts SOLVER.LR 0.1 WANDB.API_KEY @@",
    "+db.password='a;@@'",
    "--user bob:@@",
    "--proxy-user=bob:@@",
    "-u bob:@@",
]


@pytest.mark.parametrize("value", [VALUE, "sunshine", "q7Z"])
@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_an_argument_reaches_neither_a_baseline_nor_a_log(arguments, value):
    words = ["python", "t.py", *shlex.split(arguments.replace("@@", value, 1))]
    stored = masked_command(words)
    assert value not in " ".join(stored)
    assert masked_command(stored) == stored
    assert value not in Secrets([], [words]).hidden(f"{words!r}\n{' '.join(words)}")
    assert value not in Secrets([], [words]).command_line(words)
    assert not stale({"command": words}, {"command": words})
    assert not stale({"command": words}, {"command": [word.replace(value, "other") for word in words]})
    assert stale({"command": words}, {"command": [word.replace("t.py", "u.py") for word in words]})


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_the_same_in_a_script_or_a_variable(arguments):
    script = f"python t.py {arguments.replace('@@', VALUE, 1)}"
    assert VALUE not in masked_command(["sh", "-c", script])[2] + masked("EXTRA", script)
    assert VALUE not in Secrets([{"EXTRA": script}]).hidden(script)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CREDENTIALS", json.dumps({"id": "abc", "anything": f'{VALUE}"é'})),
        ("CONFIG", json.dumps({"wandb": {"api_key": f'{VALUE}"é'}})),
        ("BASIC_AUTH", f'bob:{VALUE}"é'),
    ],
)
def test_a_field_is_hidden_when_it_is_printed_alone(name, value):
    assert Secrets([{name: value}]).hidden(f'got {VALUE}"é.') == f"got [{name}]."


def test_the_rest_of_a_config_stays():
    config = json.dumps({"model": "resnet50", "token": VALUE})
    assert Secrets([{"CONFIG": config}]).hidden(config) == config.replace(VALUE, "[CONFIG]")


@pytest.mark.parametrize(
    "name",
    [
        "PGPASSWORD",
        "SSHPASS",
        "HFTOKEN",
        "OPENAI_APIKEY",
        "API_KEY_PROD",
        "SECRET_KEY_BASE",
        "HF_TOKEN_2",
        "MY_KEY",
        "MY_PASS",
        "npm_config__auth",
        "AWS_ACCESS_KEY_ID",
        "DB_CONNECTION_STRING",
    ],
)
def test_these_names_mark_any_value(name):
    assert masked(name, "sunshine") == "[secret]"


@pytest.mark.parametrize("name", ["TOKEN_GITHUB", "KEY_PROD", "DATA_KEY", "SECRET_JSON"])
def test_these_names_mark_a_random_value(name):
    assert (masked(name, VALUE), masked(name, "val_loss")) == ("[secret]", "val_loss")


@pytest.mark.parametrize(
    "setting",
    [
        "tokenizer=bert-base-uncased",
        "max_tokens=1000000",
        "num_keypoints=133133",
        "keypoints=program",
        "passes=100000",
        "bypass=encoder",
        "key_dim=128",
        "author=someone",
        "sort_key=length",
        "metric_key=eval_rougeLsum",
        "eos_token=<|endoftext|>",
        "pad_token_id=128001",
        "token_mixer=MultiHeadAttention",
        "forward_pass=fused",
        "keys=image,label",
        "monkey=banana",
        "pass_through=identity",
        "tokens_per_batch=524288",
        "use_auth_token=true",
        "token_file=/run/a1b2c3d4e5f6g7",
        "compass=north",
        "hotkey=escape",
        "key_padding_mask=causal",
        "pw_act=silu",
        "user=someone",
        "url=http://localhost:8080/model@v2",
    ],
)
def test_an_ordinary_setting_is_no_secret(setting):
    name, value = setting.split("=")
    words = [
        "t.py",
        f"--{name}",
        value,
        setting,
        f"A.{name.upper()}",
        value,
        json.dumps({name: value}),
        setting.upper(),
    ]
    assert masked(name.upper(), value) == value
    assert masked_command(words) == words
    assert masked_arguments({name: value}) == {name: value}
    assert Secrets([{name.upper(): value}], [words]).hidden(repr(words)) == repr(words)


@pytest.mark.parametrize("value", ["--lr {} --token Zq8vW3xLk9Tt", "https://store/part{}.tar?grant=Zq8vW3xLk9Tt"])
def test_a_change_beside_a_secret_still_makes_a_baseline_stale(value):
    assert VALUE not in masked("EXTRA", value)
    assert stale({"env": {"EXTRA": value.format(1)}}, {"env": {"EXTRA": value.format(2)}})


def test_a_run_folders_name_is_no_hash_of_a_secret():
    def key(word):
        code = f"from convcheck.runner.job import *; print(Job([['t.py', {word!r}, 'hunter2']], '.', RunPlan(1)).key)"
        return subprocess.check_output([sys.executable, "-c", code])

    assert key("--name") == key("--name")
    assert key("--password") != key("--password")


def test_a_long_log_keeps_its_ends_and_no_part_of_a_secret_at_either_cut(tmp_path):
    filler = "." * (KEPT_AT_EACH_END - 10)
    (tmp_path / "rank0.log").write_text(f"first{filler}{VALUE}{filler * 3}{VALUE}{filler} last")
    stored = masked_log(tmp_path / "rank0.log", Secrets([{"HF_TOKEN": VALUE}]))
    assert (stored[:5], stored[-4:], stored.count("[HF_TOKEN]")) == ("first", "last", 2)
    assert len(stored) < 2 * KEPT_AT_EACH_END + 100
    assert VALUE[:3] not in stored and VALUE[-3:] not in stored


@only_experiments()
def test_no_file_of_the_output_or_the_history_holds_one(cli, project, tmp_path, monkeypatch):
    prints = "print(sys.argv, dict(os.environ)); __import__('convcheck').log(**{os.environ['WANDB_API_KEY']: 1})"
    command = f'python mlp.py at=1 "do={prints}" --hub_token {VALUE}1'
    project({"prints": command, "crashes": command.replace("print(", "open(sys.argv[-1]); print(")})
    monkeypatch.setenv("WANDB_API_KEY", f"{VALUE}2")
    assert cli("run", "mlp.yaml", "--history", "nights").returncode == 3
    files = [x for folder in ("convcheck-out", "nights") for x in (tmp_path / folder).rglob("*") if x.is_file()]
    assert [x for x in files if VALUE.encode() in x.read_bytes()] == []
    assert "[WANDB_API_KEY]" in (tmp_path / "convcheck-out/runs/mlp/prints/rank0.log").read_text()


def test_a_password_that_is_a_word_spoils_no_sentence_and_no_longer_word():
    secrets = Secrets([{"DB_PASSWORD": "program"}])
    assert secrets.hidden("programs use program") == "programs use [DB_PASSWORD]"
    assert secrets.hidden_in_prose("The program wrote /a/program.") == "The program wrote /a/[DB_PASSWORD]."


@pytest.mark.parametrize(
    "printed", ["{'api_key': '@@', 'lr': 0.1}", "wandb_api_key: @@", "Config(password='@@')", '"hub_token": "@@"']
)
def test_a_printed_config_is_masked_by_its_names(printed):
    assert VALUE not in Secrets([]).hidden(printed.replace("@@", VALUE))


def test_a_printed_config_keeps_its_ordinary_settings():
    config = "{'eos_token': '<|endoftext|>', 'sort_key': 'length'} tokens: 123456789 pad_token_id=128001 key='name'"
    assert Secrets([]).hidden(config) == config


def test_a_traceback_keeps_its_code():
    line = 'login(token=args.token, headers={"Authorization": f"Bearer {token}"})'
    assert Secrets([]).hidden(line) == line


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
    project({"quits": "false"}, reference=reference, env={"MYSQL_PWD": f"{VALUE}2"})
    path = tmp_path / "baselines" / "mlp.json"
    content = json.loads(path.read_text())
    del content["checksum"]
    content["definition"] |= {"command": reference["command"].split(), "env": {"MYSQL_PWD": f"{VALUE}2"}}
    path.write_text(json.dumps(content | {"checksum": store.fingerprint(content)}))
    runs = [cli("run", "mlp.yaml"), cli("baseline", "show", "mlp.yaml")]
    assert [x for x in (tmp_path / "convcheck-out").rglob("*.*") if VALUE.encode() in x.read_bytes()] == []
    project({"quits": "false"}, reference=reference, env={"MYSQL_PWD": f"{VALUE}3"})
    runs.append(cli("run", "mlp.yaml"))
    # A stale baseline would have kept the case from running.
    assert ["exited with code 1" in run.stdout for run in runs] == [True, False, True]
    assert [run.stdout for run in runs if VALUE in run.stdout] == []


def test_a_log_brings_no_secret_and_no_command_into_any_report(cli, project, tmp_path, monkeypatch):
    key = "\n".join(f"line{at}{VALUE * 5}" for at in range(3))
    env = {"DEPLOY_KEY": key, "LONG_TOKEN": VALUE * 40, "GITHUB_ACTIONS": "true"}
    (tmp_path / "leaks.py").write_text(
        "import os, sys\n"
        "if 'cut' in sys.argv:\n"
        "    sys.exit(os.environ['LONG_TOKEN'] + '.' * (65536 - 200))\n"
        "print(os.environ['DEPLOY_KEY'], os.environ['LONG_TOKEN'], sys.argv, sep='\\n')\n"
        "sys.exit('::error::made up\\n##[group]x ##vso[task.complete]\\n[[ATTACHMENT|/etc/passwd]]')\n"
    )
    project({"whole": f"python leaks.py --hf-token {VALUE}", "cut": "python leaks.py cut"}, preload=False)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    said = [cli("run", "mlp.yaml").stdout]
    said += [x.read_text() for x in (tmp_path / "convcheck-out").iterdir() if x.is_file()]
    assert len(said) == 5
    for report in said:
        assert "LONG_TOKEN" in report and "made up" in report
        assert [x for x in (VALUE[:6], "::error", "##[", "##vso[", "[[ATTACHMENT|") if x in report] == []
