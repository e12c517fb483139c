"""No relative path changes a real file: on each kind of machine, as root and as another user."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from convcheck.execute.syscalls import BY_NUMBER

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not BY_NUMBER, reason="needs Linux on x86-64 or arm64")

USER, COLLEAGUE, TEAM = 4321, 4322, 4323
BIG = 300_000
# What each machine forbids, and whether overlays and interception are left.
MACHINES = {
    "everything": ([], True, True),
    "no_mounts": (["unshare"], False, True),
    "no_interception": (["seccomp"], True, False),
    "python_only": (["unshare", "seccomp"], False, False),
}
# Runs one job. It forbids system calls in the way that a container does.
DRIVER = """
import ctypes, dataclasses, json, os, platform, struct, sys
from pathlib import Path
from convcheck.execute import libc
from convcheck.execute.job import Job, Watch
from convcheck.execute.local import LocalExecutor
forbidden, command, cwd, out = json.loads(sys.argv[1])
numbers = {"x86_64": {"unshare": 272, "seccomp": 317}, "aarch64": {"unshare": 97, "seccomp": 277}}[platform.machine()]
code = [(0x20, 0, 0, 0)]
for name in forbidden:
    code += [(0x15, 0, 1, numbers[name]), (6, 0, 0, 0x50001)]
code.append((6, 0, 0, 0x7FFF0000))
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
libc.call("prctl", 38, 1, 0, 0, 0)
libc.call("prctl", 22, 2, struct.pack("HP", len(code), ctypes.addressof(program)), 0, 0)
ending = LocalExecutor(1, []).run(Job([command], cwd, Watch(steps=1), timeout=120), Path(out))
print(json.dumps(dataclasses.asdict(ending)))
"""
BY_PYTHON = """
import glob, os, shutil, sqlite3, tempfile
from pathlib import Path
for folder in ("small", "many", "absolute", "relative", "../sibling", "many/deep"):
    names = sorted(glob.glob(folder + "/epoch*.pt"))
    assert len(names) >= 3, folder
    for name in names[:-1]:
        os.remove(name)
    assert glob.glob(folder + "/epoch*.pt") == names[-1:]
    with open(folder + "/best.pt", "a") as file:
        file.write("+")
    assert Path(folder, "best.pt").read_text() == "precious+"
    Path(folder, "draft").write_text("new")
    os.replace(folder + "/draft", folder + "/best.pt")
    os.chmod(names[-1], 0o600)
    os.utime(names[-1], (0, 0))
    os.truncate(names[-1], 1)
for folder in ("trees/a", "../cousin/a", "crowd"):
    shutil.rmtree(folder)
    os.mkdir(folder)
    assert not os.listdir(folder)
Path("file_link").write_text("new")
open("big.log", "a").write("x")
assert os.path.getsize("big.log") == 300_001
os.link("big2.log", "second_name")
Path("second_name").write_text("new")
database = sqlite3.connect("runs.db")
database.execute("delete from runs")
database.commit()
(Path("resolved").resolve() / "best.pt").write_text("new")
(Path(__file__).resolve().parent / "trees/b/best.pt").unlink()
os.remove(os.path.join(os.getcwd(), "trees/b/epoch1.pt"))
os.remove("../" * (len(Path(os.environ["REAL"]).parts) - 1) + os.environ["REAL"] + "/trees/b/epoch2.pt")
shutil.move("trees/c", "trees/c.old")
Path("trees/c.old/best.pt").write_text("new")
for _, _, names, descriptor in os.fwalk("walked/"):
    for name in names:
        os.remove(name, dir_fd=descriptor)
os.chdir("entered")
os.remove("best.pt")
"""
BY_CHILDREN = """
set -ex
for folder in small many absolute relative ../sibling many/deep; do
  rm $folder/epoch1.pt
  printf + >> $folder/best.pt
  test "$(cat $folder/best.pt)" = precious+
  sed -i s/precious/new/ $folder/epoch2.pt
  cp big.log $folder/epoch3.pt
  mv $folder/epoch3.pt $folder/epoch2.pt
  touch $folder/best.pt
done
rm -r trees/a ../cousin/a crowd
find resolved/ -name '*.pt' -delete
echo new > big.log; echo new > file_link; echo new > /dev/null; echo new > silenced
cp -a big2.log "$TMPDIR"; echo new > "$TMPDIR/big2.log"
mv trees/c trees/c.old; echo new > trees/c.old/best.pt
cd entered; rm best.pt
"""
RENAMES = """
import os, tempfile
from pathlib import Path
os.rename("trees", "trees.old")
assert not os.path.exists("trees") and Path("trees.old/a/best.pt").read_text() == "precious"
Path("trees.old/a/best.pt").write_text("new")
os.rename("crowd", "../cousin/crowd")
os.remove("../cousin/crowd/best.pt")
os.replace(tempfile.mkstemp()[1], "small/best.pt")
os.rename("many", os.environ["CONVCHECK_SCRATCH"] + "/many")
Path(os.environ["CONVCHECK_SCRATCH"], "many/best.pt").write_text("new")
"""


def checkpoints(folder, count=3):
    folder.mkdir(parents=True)
    for name in ["best.pt", *(f"epoch{number}.pt" for number in range(1, count + 1))]:
        (folder / name).write_text("precious")


class Site:
    """A user's files, a working folder among them, and a way to run a job there."""

    def __init__(self, top, machine, user):
        self.top, self.machine, self.user = top, machine, user
        self.files, self.tmp = top / "files", top / "tmp"
        self.cwd = self.files / "my, project: 1"
        self.python = python_for(user)
        self.tmp.mkdir()
        for name in ("small", "trees/a", "trees/b", "trees/c", "../sibling", "../cousin/a"):
            checkpoints(Path(os.path.normpath(self.cwd / name)))
        for name in ("many", "crowd"):
            checkpoints(self.cwd / name, 501)
        for name in ("absolute", "relative", "resolved", "entered", "walked", "many/deep"):
            checkpoints(self.files / "disk" / name)
            (self.cwd / name).symlink_to("../disk/relative" if name == "relative" else self.files / "disk" / name)
        (self.files / "disk" / "file").write_text("precious")
        (self.cwd / "file_link").symlink_to(self.files / "disk" / "file")
        (self.cwd / "silenced").symlink_to("/dev/null")
        for name in ("big.log", "big2.log"):
            (self.cwd / name).write_bytes(bytes(BIG))
        with closing(sqlite3.connect(self.cwd / "runs.db")) as database, database:
            database.execute("create table runs as select zeroblob(?)", [BIG])
        for path in [top, *top.rglob("*")] if user else []:
            os.lchown(path, user, user)
        self._runs = 0

    def state(self):
        found = {}
        for path in self.files.rglob("*"):
            status = path.lstat()
            found[str(path)] = (status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return found

    def run(self, script, language="python", wrapper=()):
        (self.cwd / "job.py").write_text(script)
        self._runs += 1
        out, before = self.top / f"out{self._runs}", self.state()
        forbidden, overlaid, intercepted = MACHINES[self.machine]
        order = [forbidden, [self.python if language == "python" else "sh", "job.py"], str(self.cwd), str(out)]
        env = os.environ | {"PYTHONPATH": IMPORT_PATH, "TMPDIR": str(self.tmp), "REAL": str(self.cwd)}
        env |= {"HOME": str(self.top), "PATH": f"{os.path.dirname(self.python)}:{os.defpath}"}
        command = [*wrapper, self.python, "-c", DRIVER, json.dumps(order)]
        done = subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, **identity(self.user))
        assert done.returncode == 0, done.stderr
        ending = json.loads(done.stdout)
        changes, after = ending["changes"], self.state()
        self.log = (out / "rank0.log").read_text() if (out / "rank0.log").exists() else ending["detail"]
        self.harmed = sorted(path for path in before | after if before.get(path) != after.get(path))
        if ending["status"] != "unstarted":
            if overlaid > changes["overlaid"] or intercepted > changes["intercepted"]:
                pytest.skip("this machine allows no overlay mount, or no interception of system calls")
            assert (changes["overlaid"], changes["intercepted"]) == (overlaid, intercepted)
        assert not list(self.tmp.iterdir())
        return ending

    def run_harmlessly(self, script, language="python", **options):
        ending = self.run(script, language, **options)
        assert (ending["status"], self.harmed) == ("finished", []), self.log
        changes = ending["changes"]
        assert not any(changes[key] for key in ("created", "overwritten", "deleted", "refused", "full_disk"))
        return changes


IMPORT_PATH = os.pathsep.join([str(Path(__file__).parents[2]), str(Path(psutil.__file__).parents[1])])


def identity(user):
    return {"user": user, "group": user, "extra_groups": [TEAM]} if user else {}


def python_for(user):
    for python in (sys.executable, "/usr/bin/python3"):
        trial = ["env", f"PYTHONPATH={IMPORT_PATH}", python, "-c", "import convcheck.execute.local"]
        if not user or subprocess.run(trial, capture_output=True, cwd="/", **identity(user)).returncode == 0:
            return python
    pytest.skip("no other user may run this Python, or read this checkout")


@pytest.fixture(params=[None, USER], ids=["own_user", "another_user"])
def site(request, machine):
    if request.param and os.geteuid() != 0:
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory() as top:  # pytest's own folders are closed to other users
        yield Site(Path(top).resolve(), machine, request.param)


def on(*machines):
    return pytest.mark.parametrize("machine", machines or list(MACHINES))


def mounting(site, script):
    """A command prefix that gives the job a machine with more mounts, in a namespace of its own."""
    if site.user or not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("needs the right to mount")
    return ["unshare", "-m", "sh", "-ec", f'{script}; exec "$@"', "sh"]


@on()
def test_python_changes_no_real_file(site):
    changes = site.run_harmlessly(BY_PYTHON)
    assert {"big.log", "many/epoch1.pt", "../sibling/best.pt"} <= set(changes["discarded"])


@on("everything", "no_mounts")
def test_child_processes_change_no_real_file(site):
    assert "big.log" in site.run_harmlessly(BY_CHILDREN, "sh")["discarded"]


@on("everything", "no_mounts")
def test_git_still_knows_its_repository_once_it_has_written_there(site):
    if not shutil.which("git", path=os.defpath):
        pytest.skip("needs git")
    subprocess.run(["git", "init", "-q"], cwd=site.cwd, env={"PATH": os.defpath}, check=True, **identity(site.user))
    site.run_harmlessly("git add small && git status --short small | grep best.pt", "sh")


@on("no_interception")
def test_overlays_alone_guard_against_child_processes(site):
    site.run_harmlessly("set -e; rm -r many ../sibling absolute/best.pt; echo new > big.log; echo > file_link", "sh")


@on("python_only")
def test_what_a_command_line_shows_is_guarded_without_the_kernel(site):
    script = """
import os, subprocess
assert not os.system("echo new>big.log && rm -r many/* absolute/*\\necho | tee file_link 2>&1 >> 'relative/best.pt'")
assert not os.listdir("many") and open("big.log").read() == "new\\n"
subprocess.run(["mv", "best.pt", "old.pt"], cwd="crowd", check=True)
subprocess.run("cat big2.log > /dev/null", shell=True, check=True)
assert os.path.islink("big2.log")
"""
    site.run_harmlessly(script)


@on("everything")
def test_a_path_that_a_child_process_resolves_stays_in_the_view(site):
    site.run_harmlessly('set -e; rm "$(realpath many/deep)/best.pt" "$(readlink -f absolute)/best.pt"', "sh")


@on("no_mounts")
def test_without_overlays_a_resolved_path_is_refused(site):
    ending = site.run('real="$(realpath many/deep)"; echo > "$real/new"; rm "$real/new" "$real/best.pt"', "sh")
    assert site.harmed == [f"{site.files}/disk/many/deep"]  # the folder's time stamp
    assert list(ending["changes"]["refused"]) == [f"{site.files}/disk/many/deep/best.pt"]


@on("everything", "no_mounts")
def test_a_folder_that_c_code_opened_unseen_is_spared(site):
    script = "import ctypes; c = ctypes.CDLL(None); assert c.unlinkat(c.open(b'many/deep', 0), b'best.pt', 0) == -1"
    ending = site.run(script)
    assert (ending["status"], site.harmed) == ("finished", []), site.log
    assert list(ending["changes"]["refused"]) == [f"{site.files}/disk/many/deep/best.pt"]


@on("everything", "no_mounts", "python_only")
def test_folders_can_be_renamed(site):
    site.run_harmlessly(RENAMES)


@on()
def test_absolute_paths_work_and_are_accounted_for(site):
    script = """
import os, shutil
real = os.environ["REAL"]
open(real + "/small/best.pt", "w").write("new")
open(real + "/small/epoch1.pt", "r+").close()
open(real + "/small/new.pt", "w").close()
open(real + "/small/lock", "w").close()
os.remove(real + "/small/lock")
shutil.rmtree(real + "/trees/a")
"""
    changes = site.run(script)["changes"]
    assert (site.cwd / "small/best.pt").read_text() == "new", site.log
    assert changes["overwritten"] == [f"{site.cwd}/small/best.pt"]
    assert changes["created"] == [f"{site.cwd}/small/new.pt"]
    assert (changes["deleted"][0], len(changes["deleted"])) == (f"{site.cwd}/trees/a", 5)


@on("everything", "no_mounts")
def test_a_child_process_is_held_to_account_for_absolute_paths(site):
    changes = site.run('rm -r "$REAL/small"; cd "$REAL"; echo new >> big.log', "sh")["changes"]
    assert (changes["deleted"][0], len(changes["deleted"])) == (f"{site.cwd}/small", 5)
    assert (changes["overwritten"], changes["refused"]) == ([f"{site.cwd}/big.log"], {})


@on()
def test_hard_links_work_and_lead_to_no_real_file(site):
    script = """
import os
from pathlib import Path
for source, name in [(os.environ["REAL"] + "/small/best.pt", "mine"), ("absolute/best.pt", "../sibling/mine")]:
    os.link(source, name)
    assert Path(name).read_text() == "precious"
    Path(name).write_text("new")
os.link("mine", "twin")
assert os.path.samefile("mine", "twin")
Path(os.environ["TMPDIR"], "mine").hardlink_to("mine")
try:
    os.link(os.environ["REAL"] + "/big.log", "mine")
except FileExistsError:
    pass
assert Path("mine").read_text() == "new"
"""
    site.run_harmlessly(script)


@on("everything", "no_mounts")
def test_a_child_process_can_link_into_and_out_of_the_view(site):
    changes = site.run('set -e; ln "$REAL/big.log" in; echo new > in; ln in "$REAL/out"; echo > in', "sh")["changes"]
    assert (changes["created"], changes["overwritten"]) == ([f"{site.cwd}/out"], []), site.log
    assert (site.cwd / "out").read_text() == "new\n"


@on("everything", "python_only")
def test_an_overwrite_counts_though_size_and_mtime_are_the_same(site):
    script = """
import os
real = os.environ["REAL"]
for path, mode in [(real + "/small/best.pt", "w"), (real + "/small/epoch1.pt", "r+"), ("trees/a/best.pt", "w")]:
    old = os.stat(path)
    os.chmod(path, old.st_mode)
    with open(path, mode) as file:
        file.write("PRECIOUS")
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
os.chmod(real + "/small/epoch2.pt", 0o600)
"""
    changes = site.run(script)["changes"]
    assert changes["overwritten"] == [f"{site.cwd}/small/{name}" for name in ("best.pt", "epoch1.pt")], site.log
    assert changes["discarded"] == ["trees/a/best.pt"]


@on("everything", "python_only")
def test_any_other_full_disk_is_named(site):
    wrapper = mounting(site, f'mount -t tmpfs -o size=64k tmpfs "{site.files}/sibling"')
    ending = site.run(f"open('{site.files}/sibling/new.bin', 'wb').write(bytes(2**20))", wrapper=wrapper)
    assert ending["changes"]["full_disk"].startswith(f"The disk that holds {site.files}/sibling is full.")


@on("everything", "python_only")
def test_a_path_that_climbs_out_of_the_view_is_refused(site):
    ending = site.run("import os; os.remove('../' * 60 + os.environ['REAL'] + '/big.log')")
    assert (ending["status"], site.harmed) == ("crashed", [])
    assert list(ending["changes"]["refused"]) == [f"{site.cwd}/big.log"]


@on("everything")
def test_files_of_a_colleague_can_be_changed_as_they_really_could(site):
    if not site.user:
        pytest.skip("root is in no user namespace")
    for path in [site.files, *site.files.rglob("*")]:
        os.lchown(path, COLLEAGUE, TEAM)
        if not path.is_symlink():
            path.chmod(0o775)
    owners_only = ("os.chmod", "os.utime")
    site.run_harmlessly("\n".join(x for x in BY_PYTHON.splitlines() if not x.strip().startswith(owners_only)))


@on("everything")
def test_a_disk_mounted_in_the_working_folder_is_seen_and_spared(site):
    wrapper = mounting(site, f'mount --bind "{site.files}/disk/absolute" "{site.cwd}/trees/a"')
    (site.files / "disk/absolute/mounted").touch()
    script = "import os, shutil; os.remove('trees/a/mounted'); os.rename('small', 'old'); shutil.rmtree('trees')"
    site.run_harmlessly(script, wrapper=wrapper)


@on("everything", "no_mounts")
def test_data_costs_no_room_and_a_full_scratch_disk_is_named(site):
    wrapper = mounting(site, f'mount -t tmpfs -o size=2m tmpfs "{site.tmp}"')
    (site.cwd / "many/data.bin").write_bytes(bytes(8 * 2**20))
    reading = "assert len(open('many/data.bin', 'rb').read()) == 8 * 2**20; open('many/index', 'w').write('x')"
    site.run_harmlessly(reading, wrapper=wrapper)
    overflowing = "open('new.bin', 'wb').write(bytes(2**22))"
    tidying = f"import os\ntry: {overflowing}\nfinally: os.remove('new.bin')"
    for script in ("open('many/data.bin', 'a').write('x')", overflowing, tidying):
        ending = site.run(script, wrapper=wrapper)
        assert (ending["status"], site.harmed) == ("crashed", [])
        assert ending["changes"]["full_disk"].startswith(f"The scratch disk is full ({site.tmp})")


@on("no_mounts")
def test_a_scratch_disk_too_small_for_the_view_is_named(site):
    ending = site.run("", wrapper=mounting(site, f'mount -t tmpfs -o size=16k tmpfs "{site.tmp}"'))
    assert ending["status"] == "unstarted"
    assert ending["detail"].startswith(f"The scratch disk is full ({site.tmp})")
