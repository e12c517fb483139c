"""No path changes a real file: on each kind of machine, as root and as another user."""

import functools
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

from convcheck.sandbox.policy import library_caches
from convcheck.sandbox.syscalls import BY_NUMBER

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
KERNEL_GUARDED = ("everything", "no_mounts", "no_interception")
# What the first job on each machine detected, for each user. Later jobs skip the trial.
DETECTED_LEVELS = {}
# Runs a job for each line of its input. New interpreters would cost more than the jobs, so each job's driver is a fork,
# and so is its supervisor, as under a fork server.
DRIVER = """
import dataclasses, json, multiprocessing, os, socket, sys
from pathlib import Path
from types import SimpleNamespace
from convcheck.runner import launch, local, supervisor
from convcheck.runner.job import Job, RunPlan
from containers import forbidding

def fork(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return SimpleNamespace(wait=process.join)

def supervise(descriptor):
    supervisor.supervise(socket.socket(fileno=descriptor), supervisor.execute, {})

def run(forbidden, command, cwd, out, writable, level, env):
    os.environ.update(env)
    forbidding(*forbidden)()
    if level:
        local.detect_guard_level = lambda: local.Level(*level)
    executor = local.LocalExecutor(1, [])
    job = Job([command], cwd, RunPlan(steps=1), writable=writable, is_command=True, timeout=60)
    print(json.dumps(dataclasses.asdict(executor.run(job, Path(out))) | {"level": executor.level}), end="")

launch.start_helper = lambda module, descriptor, *_: fork(supervise, descriptor)
for line in sys.stdin:
    fork(run, *json.loads(line)).wait()
    print(flush=True)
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


ABSOLUTE_BY_PYTHON = """
import ctypes, os, shutil, sqlite3
from pathlib import Path
out, home = Path(os.environ["REAL"]).parent / "sibling", Path.home()
(out / "log").touch()
shutil.rmtree(out)
out.mkdir()
(out / "best.pt").write_text("new")
assert (out / "best.pt").read_text() == "new"
(out / "best.pt").unlink()
(out / "step-1/deep").mkdir(parents=True)
(out / "step-1/deep/best.pt").write_text("new")
(out / "step-1").rename(out / "step-2")
assert [str(x.relative_to(out)) for x in sorted(out.rglob("*"))] == ["step-2", "step-2/deep", "step-2/deep/best.pt"]
assert len(list(out.parent.rglob("cousin/a/*.pt"))) == 4
os.chdir(out / "step-2")
assert (os.getcwd(), open("deep/best.pt").read()) == (f"{out}/step-2", "new")
for folder in (home / ".cache/mine", home / ".config/tool", home / ".cache/huggingface"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "token").write_text("new")
c = ctypes.CDLL(None)
assert c.unlink(os.fsencode(out.parent / "disk/file")) == 0 and not (out.parent / "disk/file").exists()
assert c.write(c.creat(os.fsencode(out.parent / "cousin/a/best.pt"), 0o600), b"new", 3) == 3
assert (out.parent / "cousin/a/best.pt").read_text() == "new"
database = sqlite3.connect(os.environ["REAL"] + "/runs.db")
with database:
    database.execute("delete from runs")
assert not sqlite3.connect(os.environ["REAL"] + "/runs.db").execute("select * from runs").fetchall()
"""
ABSOLUTE_BY_CHILDREN = """
set -ex
test "$(pwd -P)" = "$REAL"
rm -r "$REAL/small" "$(realpath many/deep)/best.pt" "$(readlink -f absolute)/best.pt"
mkdir -p "$HOME/new/deep"; echo new > "$HOME/new/deep/log"; echo more >> "$HOME/new/deep/log"
test "$(cat "$(find "$HOME/new" -type f)")" = "$(printf 'new\\nmore')"
test "$(find "$REAL/trees" "$REAL/../cousin" -name '*.pt' | wc -l)" = 16
ln "$REAL/big.log" in; echo new > in; ln -s in out; test "$(cat out)" = new
mkfifo pipe; echo new > pipe & test "$(cat pipe)" = new
echo new > /proc/self/cwd/big2.log; echo new > /dev/stderr
if [ "$(printf '5.19\\n%s' "$(uname -r)" | sort -V | head -1)" = 5.19 ]; then
  cd "$HOME/new/deep"; test "$PWD $(pwd -P) $(head -1 log)" = "$HOME/new/deep $HOME/new/deep new"; cd ..; rm -r deep
fi
cd /; rm ".$REAL/trees/a/best.pt"
"""
# Prints the outcome of each of some random calls, and then all that the folder holds.
AT_RANDOM = """
import os, random, shutil, sys
from pathlib import Path
top, draw = sys.argv[1] if sys.argv[1:] else os.environ["REAL"] + "/../maze", random.Random(0)
def path(maze):
    return "/".join([top, str(maze), *draw.choices("abc", k=draw.choice([1, 1, 2, 2, 3]))])
calls = [
    lambda x, _: Path(x).write_text("new"), lambda x, _: open(x, "a").write("+"), lambda x, _: Path(x).read_text(),
    lambda x, _: os.mkdir(x), lambda x, _: os.rmdir(x), lambda x, _: os.unlink(x), lambda x, _: shutil.rmtree(x),
    lambda x, _: sorted((y.name, y.is_dir(follow_symlinks=False)) for y in os.scandir(x)),
    lambda x, _: os.chmod(x, 0o750), lambda x, _: os.lstat(x).st_mode, lambda x, _: os.truncate(x, 2),
    lambda x, y: os.symlink(os.path.relpath(y, os.path.dirname(x)), x), os.rename, os.rename, os.rename,
]
for maze in range(40):
    for _ in range(15):
        at, source, target = draw.randrange(len(calls)), path(maze), path(maze)
        try:
            outcome = calls[at](source, target)
        except OSError as error:
            outcome = "fails"
        print(at, source.removeprefix(top), target.removeprefix(top), outcome)
for x in sorted(Path(top).rglob("*")):
    print(x.relative_to(top), os.readlink(x) if x.is_symlink() else x.is_dir() or x.read_text())
"""


def checkpoints(folder, count=3):
    folder.mkdir(parents=True)
    for name in ["best.pt", *(f"epoch{number}.pt" for number in range(1, count + 1))]:
        (folder / name).write_text("precious")


class Site:
    """A user's files, a working folder among them, and a way to run a job there."""

    def __init__(self, top, machine, user, drivers):
        self.top, self.machine, self.user, self._drivers = top, machine, user, drivers
        self.files, self.tmp = top / "files", top / "tmp"
        self.home = self.files / "home"
        self.cwd = self.files / "my, project: 1"
        self.python = python_for(user)
        self.tmp.mkdir()
        self.home.mkdir(parents=True)
        for name in ("small", "trees/a", "trees/b", "trees/c", "../sibling", "../cousin/a"):
            checkpoints(Path(os.path.normpath(self.cwd / name)))
        for name in ("many", "crowd"):
            # Only a view of links treats a folder of over 500 entries differently.
            checkpoints(self.cwd / name, 501 if machine == "python_only" else 3)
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
        if machine == "no_interception":  # there convcheck makes them before the run
            env = {"HOME": str(self.home), "TORCHINDUCTOR_CACHE_DIR": f"{self.home}/.cache/convcheck/inductor"}
            for cache in library_caches(env, "/"):
                os.makedirs(cache, exist_ok=True)
        self.hand_over()
        self._runs = 0

    def hand_over(self):
        for path in [self.top, *self.top.rglob("*")] if self.user else []:
            os.lchown(path, self.user, self.user)

    def state(self):
        found = {}
        for path in self.files.rglob("*"):
            status = path.lstat()
            found[str(path)] = (status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return found

    def run(self, script, language="python", wrapper=(), writable=()):
        (self.cwd / "job.py").write_text(script)
        self._runs += 1
        out, before = self.top / f"out{self._runs}", self.state()
        forbidden, overlaid, intercepted = MACHINES[self.machine]
        order = [forbidden, [self.python if language == "python" else "sh", "job.py"], str(self.cwd), str(out)]
        env = {"TMPDIR": str(self.tmp), "REAL": str(self.cwd), "HOME": str(self.home)}
        order += [list(map(str, writable)), DETECTED_LEVELS.get((self.machine, self.user)), env]
        driver = self._drivers(self.user, *wrapper)
        print(json.dumps(order), file=driver.stdin, flush=True)
        ending = json.loads(driver.stdout.readline())
        DETECTED_LEVELS[self.machine, self.user] = ending["level"]
        after = self.state()
        self.log = (out / "rank0.log").read_text() if (out / "rank0.log").exists() else ending["detail"]
        self.harmed = sorted(path for path in before | after if before.get(path) != after.get(path))
        if overlaid > ending["level"][0] or intercepted > ending["level"][1]:
            pytest.skip("this machine allows no overlay mount, or no interception of system calls")
        assert ending["level"] == [overlaid, intercepted]
        assert not list(self.tmp.rglob("*"))
        return ending

    def run_harmlessly(self, script, language="python", **options):
        ending = self.run(script, language, **options)
        assert (ending["status"], self.harmed) == ("finished", []), self.log
        changes = ending["changes"]
        assert not any(changes[key] for key in ("refused", "full_disk"))
        return changes


IMPORT_PATH = os.pathsep.join(map(str, [*Path(__file__).parents[1:3], Path(psutil.__file__).parents[1]]))


def identity(user):
    return {"user": user, "group": user, "extra_groups": [TEAM]} if user else {}


@functools.cache
def python_for(user):
    for python in (sys.executable, "/usr/bin/python3"):
        trial = ["env", f"PYTHONPATH={IMPORT_PATH}", python, "-c", "import convcheck.runner.local"]
        if not user or subprocess.run(trial, capture_output=True, cwd="/", **identity(user)).returncode == 0:
            return python
    pytest.skip("no other user may run this Python, or read this checkout")


@pytest.fixture(scope="module")
def drivers():
    """Return a function that gives the running DRIVER of a user, behind a command prefix if there is one."""
    with ExitStack() as running:

        @functools.cache
        def driver(user, *wrapper):
            python = python_for(user)
            env = os.environ | {"PYTHONPATH": IMPORT_PATH, "PATH": f"{os.path.dirname(python)}:{os.defpath}"}
            options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **identity(user)}
            return running.enter_context(
                subprocess.Popen([*wrapper, python, "-c", DRIVER], env=env, cwd="/", **options)
            )

        yield driver


@pytest.fixture(params=[None, USER], ids=["own_user", "another_user"])
def site(request, machine, drivers):
    if request.param and os.geteuid() != 0:
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory() as top:  # pytest's own folders are closed to other users
        yield Site(Path(top).resolve(), machine, request.param, drivers)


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
    assert {"big.log", "many/epoch1.pt", f"{site.files}/sibling/best.pt"} <= set(changes["discarded"])


@on(*KERNEL_GUARDED)
def test_child_processes_change_no_real_file(site):
    site.run_harmlessly(BY_CHILDREN, "sh")


@on(*KERNEL_GUARDED)
def test_absolute_paths_work_and_change_no_real_file(site):
    site.run_harmlessly(ABSOLUTE_BY_PYTHON)
    site.run_harmlessly(ABSOLUTE_BY_CHILDREN, "sh")


@on("everything", "no_mounts")
def test_random_calls_do_in_the_view_what_they_do_on_a_real_disk(site):
    for folder in (top / str(maze) for top in (site.files / "maze", site.top / "maze") for maze in range(40)):
        for name in ("a/a/a", "a/b", "b/a", "c"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(name)
        (folder / "b/c").symlink_to("../a")
    site.hand_over()
    site.run_harmlessly(AT_RANDOM)
    real = subprocess.run(
        [sys.executable, "-c", AT_RANDOM, site.top / "maze"], capture_output=True, text=True, check=True
    )
    assert site.log.splitlines() == real.stdout.splitlines()


@on("everything", "no_mounts")
def test_git_still_knows_its_repository_once_it_has_written_there(site):
    if not shutil.which("git", path=os.defpath):
        pytest.skip("needs git")
    subprocess.run(["git", "init", "-q"], cwd=site.cwd, env={"PATH": os.defpath}, check=True, **identity(site.user))
    site.run_harmlessly("git add small && git status --short small | grep best.pt", "sh")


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


def refused_paths(site, *calls):
    """Makes the calls in one job, requires that each raises PermissionError, and returns what the guard recorded."""
    script = "import os, shutil, socket, subprocess; REAL = os.environ['REAL']; os.makedirs(REAL, exist_ok=True)\n"
    for call in calls:
        script += f"try: {call}\nexcept PermissionError as error: print(error)\nelse: exit({call!r})\n"
    ending = site.run(script)
    assert (ending["status"], site.harmed) == ("finished", []), site.log
    return set(ending["changes"]["refused"])


@on("python_only")
def test_a_write_that_cannot_be_redirected_is_refused(site):
    refused = refused_paths(
        site,
        "shutil.rmtree(REAL + '/trees/a')",
        "open(REAL + '/small/new', 'w')",
        "os.remove('../' * 60 + REAL + '/small/best.pt')",
    )
    assert sorted(map(os.path.dirname, refused)) == [f"{site.cwd}/small"] * 2 + [f"{site.cwd}/trees/a"]
    assert site.log.count("convcheck refused") == 3


@on("no_mounts")
def test_what_the_supervisor_cannot_do_for_the_program_is_refused(site):
    refused = refused_paths(
        site,
        "socket.socket(socket.AF_UNIX).bind('socket')",
        "os.mkdir('it'); subprocess.run('true', cwd='it')",
        "os.fchmod(os.open('big.log', os.O_RDONLY), 0)",
    )
    assert refused == {f"{site.cwd}/{name}" for name in ("socket", "it", "big.log")}


@on()
def test_writable_paths_and_library_caches_are_real(site):
    script = """
import os, shutil
from pathlib import Path
Path("small/draft").write_text("new")
os.replace("small/draft", "small/best.pt")
Path("big2.log").write_text("discarded")
shutil.move("trees/a", "small/a")
for folder in (Path(os.environ["REAL"]).parent / "fresh/cache", Path.home() / ".cache/huggingface/hub/model"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "file").write_text("new")
open("big.log", "w").write("new")
"""
    ending = site.run(script, writable=["small", site.files / "fresh/cache", site.cwd / "big.log"])
    assert ending["status"] == "finished", site.log
    written = [site.cwd / "big.log", site.cwd / "small/best.pt", site.files / "fresh/cache/file"]
    written.append(site.home / ".cache/huggingface/hub/model/file")
    assert [path.read_text() for path in written] == ["new"] * 4
    assert [path.read_text() for path in (site.cwd / "small/a").iterdir()] == ["precious"] * 4
    assert [x for x in site.harmed if os.path.isfile(x) and "small/a" not in x] == sorted(map(str, written))
    assert len(list((site.cwd / "trees/a").iterdir())) == 4


@on("everything", "no_mounts", "python_only")
def test_a_writable_path_that_is_missing_becomes_what_the_program_makes_of_it(site):
    script = "import os; open('small/new.db', 'w').write('new'); os.makedirs('made/deep')"
    changes = site.run(script, writable=["small/new.db", "made", "mis/typed"])["changes"]
    assert ((site.cwd / "small/new.db").read_text(), (site.cwd / "made/deep").is_dir()) == ("new", True), site.log
    assert (changes["missing_writable"], (site.cwd / "mis").exists()) == ([f"{site.cwd}/mis/typed"], False)


@on("everything", "no_mounts")
def test_a_writable_folder_can_itself_be_cleared(site):
    script = "import os, shutil; shutil.rmtree('small'); os.mkdir('small'); open('small/new', 'w').close()"
    assert site.run(script, writable=["small"])["status"] == "finished", site.log
    assert os.listdir(site.cwd / "small") == ["new"]


@on()
def test_every_run_sees_one_working_path_and_a_loop_of_links_fails_as_usual(site):
    script = """
import errno, os
open("new", "w")
print(os.getcwd(), os.environ["PWD"], __file__, sep="\\n")
try:
    open("loop", "w")
except OSError as error:
    print(errno.errorcode[error.errno])
"""
    (site.cwd / "loop").symlink_to("loop")
    site.run_harmlessly(script)
    *paths, error = site.log.splitlines()
    assert error == "ELOOP"
    if site.machine == "python_only":  # the path is not the real one, so a second run must show that it repeats
        site.run_harmlessly(script)
        assert site.log.splitlines()[:-1] == paths
    else:
        assert paths == [str(site.cwd), str(site.cwd), f"{site.cwd}/job.py"]


@on("everything", "no_mounts")
def test_shared_memory_is_freed_and_what_was_there_is_spared(site):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "data").write_text("precious")
        os.chown(folder, site.user or -1, site.user or -1)
        site.run_harmlessly(f"import os; os.remove('{folder}/data'); open('{folder}-new', 'w').write('new')")
        assert (Path(folder, "data").exists(), Path(f"{folder}-new").exists()) == (True, False)


@on("everything")
def test_a_server_on_a_unix_socket_can_be_reached(site):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(site.files / "socket"))
        server.listen()
        site.hand_over()
        site.run_harmlessly("import socket; socket.socket(socket.AF_UNIX).connect('../socket')")


@on("everything", "no_mounts", "python_only")
def test_folders_can_be_renamed(site):
    site.run_harmlessly(RENAMES)


@on("everything", "no_mounts")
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
"""
    site.run_harmlessly(script)


@on("everything", "python_only")
def test_any_other_full_disk_is_named(site):
    wrapper = mounting(site, f'mount -t tmpfs -o size=64k tmpfs "{site.files}/sibling"')
    ending = site.run(
        f"open('{site.files}/sibling/new.bin', 'wb').write(bytes(2**20))", wrapper=wrapper, writable=["../sibling"]
    )
    assert ending["changes"]["full_disk"].startswith(f"The disk that holds {site.files}/sibling is full.")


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
    script = "import os, shutil; os.remove('trees/a/mounted'); os.rename('small', 'old'); shutil.rmtree('trees/b')"
    site.run_harmlessly(script, wrapper=wrapper)


@on("everything", "no_mounts")
def test_data_costs_no_room_and_a_full_scratch_disk_is_named(site):
    wrapper = mounting(site, f'mount -t tmpfs -o size=2m tmpfs "{site.tmp}"')
    (site.cwd / "many/data.bin").write_bytes(bytes(8 * 2**20))
    reading = "assert len(open('many/data.bin', 'rb').read()) == 8 * 2**20; open('many/index', 'w').write('x')"
    site.run_harmlessly(reading, wrapper=wrapper)
    overflowing = "open('new.bin', 'wb').write(bytes(2**22))"
    tidying = f"import os\ntry: {overflowing}\nfinally: os.remove('new.bin')"
    appending = site.run("open('many/data.bin', 'a').write('x')", wrapper=wrapper)
    assert (list(appending["changes"]["refused"]), site.harmed) == ([f"{site.cwd}/many/data.bin"], [])
    for script in (overflowing, tidying):
        ending = site.run(script, wrapper=wrapper)
        assert (ending["status"], site.harmed) == ("crashed", [])
        assert ending["changes"]["full_disk"].startswith(f"The scratch disk is full ({site.tmp})")


@on("python_only")
def test_a_scratch_disk_too_small_for_the_view_is_named(site):
    ending = site.run("", wrapper=mounting(site, f'mount -t tmpfs -o size=16k tmpfs "{site.tmp}"'))
    assert ending["status"] == "unstarted"
    assert ending["detail"].startswith(f"The scratch disk is full ({site.tmp})")
