"""What a user's code reads while it runs outdates its stage, and nothing else does."""

import hashlib
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common import timeline_samples
from filterloop.config.loading import load_config
from filterloop.errors import InputChanged
from filterloop.launch.placement import Placer
from filterloop.reads.notes import NOTES_VARIABLE, notes_folder
from filterloop.reads.states import LARGE_FILE_BYTES, python_path, variable_states
from filterloop.reads.trainer import prepare_recording
from filterloop.records.machines import Environment
from filterloop.rewards.attempts import Attempt
from filterloop.rewards.grader import Grader
from filterloop.runtime.reads import changed_read, read_check, storing_reads
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from filterloop.store.manifest import write_manifest
from filterloop.store.reads import ReadChecker

pytestmark = pytest.mark.lengthy

HEAD = """
import glob, importlib, json, os, sqlite3, subprocess, sys, tempfile
from pathlib import Path
HERE = Path(__file__).parent
"""


def as_this_process(config):
    environment = Environment(variables=variable_states(os.environ), python_path=python_path(os.environ))
    return SimpleNamespace(interpreter=SimpleNamespace(environment=environment))


class Project:
    """Stages that only grade, in real processes. Each call is a new run."""

    def __init__(self, folder):
        self.folder = folder
        self.placer = SimpleNamespace(intake=as_this_process, training=as_this_process, inference=as_this_process)
        self.overrides = []

    def write(self, name, text):
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def reward(self, *lines, at_import=""):
        body = "".join(f"    {line}\n" for line in (*lines[:-1], f"return [float({lines[-1]})]"))
        self.write("reward.py", f"{HEAD}{at_import}\ndef grade(completions, **options):\n{body}")

    def run(self):
        home = Home(self.folder / ".filterloop")
        config = load_config("smoke", [f"reward={self.folder}/reward.py:grade", *self.overrides])
        return SimpleNamespace(config=config, placer=self.placer, reads=ReadChecker(home, Digests(home)))

    def output(self, stage="one"):
        return self.folder / ".filterloop/work" / stage

    @contextmanager
    def working(self, stage="one"):
        self.write(self.output(stage) / "key.json", "{}")
        with mock.patch.dict(os.environ, {NOTES_VARIABLE: str(notes_folder(self.output(stage) / "jobs/a", "infer"))}):
            yield

    def grade(self, stage="one"):
        config = self.run().config
        with self.working(stage), Grader(config.reward, config.grading) as grader:
            [[[value]]] = grader.values_of_all([(timeline_samples(1)[0], [Attempt("text", [])])])
        assert value.error is None
        return value.number

    def compute(self, stage="one", run=None):
        with storing_reads(run or self.run(), self.output(stage)):
            value = self.grade(stage)
        write_manifest(self.output(stage), Digests(Home(self.folder / ".filterloop")))
        return value

    def change(self, stage="one"):
        return changed_read(self.run(), self.output(stage))


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    with mock.patch.dict(os.environ):
        yield Project(folder)


def test_a_variable_counts_however_it_is_read(project):
    project.write("check.sh", 'test "$BY_SCRIPT"')
    project.reward(
        "os.getenv('BY_GETENV'), 'BY_PRESENCE' in os.environ, dict(os.environ).get('BY_COPY')",
        "os.environ.setdefault('WITH_A_DEFAULT', '1'), os.environ.get('BY_' + 'parts'.upper())",
        "subprocess.run(['sh', HERE / 'check.sh'])",
        "AT_IMPORT",
        at_import="AT_IMPORT = os.environ['TOLERANCE']",
    )
    os.environ.update(TOLERANCE="20", UNREAD="1")
    assert (project.compute(), project.change()) == (20, None)
    for name in ("TOLERANCE", "BY_GETENV", "BY_PRESENCE", "BY_COPY", "WITH_A_DEFAULT", "BY_PARTS", "BY_SCRIPT"):
        with mock.patch.dict(os.environ, {name: "5"}):
            assert project.change() == f"the variable {name}, which your code reads, has changed"
    os.environ["UNREAD"] = "2"
    assert project.change() is None


@pytest.mark.parametrize("setting", ["compute.infer.env.TOLERANCE={}", "compute.setup=export TOLERANCE={}"])
def test_a_variable_is_compared_as_the_workers_would_see_it(project, setting):
    project.reward("os.environ['TOLERANCE']")
    os.environ["TOLERANCE"] = "20"
    with closing(Placer(project.folder / "links")) as project.placer:
        project.compute()
        project.overrides = [setting.format(5)]
        assert "TOLERANCE" in project.change()
        os.environ["TOLERANCE"], project.overrides = "5", [setting.format(20)]
        assert project.change() is None


def test_tokens_and_ports_outdate_nothing_and_leave_no_trace(project):
    def give(token, port, model="big"):
        os.environ.update(JUDGE_API_KEY=token, JUDGE_TOKEN=token, DB_PASSWORD=token[:3], JUDGE_PORT=port)
        os.environ.update(NCCL_DEBUG=port, JUDGE_URL=f"http://me:{token}@127.0.0.1:{port}/v1")
        project.write("judge_token.txt", token)
        project.write(".env", f"HUB_TOKEN={token}\nJUDGE_PORT={port}\nJUDGE_MODEL={model}\n")
        project.write("judge.json", json.dumps({"api_key": token, "url": f"http://localhost:{port}"}))

    give("made-up-4711", "8000")
    names = ["JUDGE_API_KEY", "JUDGE_TOKEN", "DB_PASSWORD", "JUDGE_PORT", "NCCL_DEBUG", "JUDGE_URL"]
    files = ["judge_token.txt", ".env", "judge.json"]
    project.reward(f"[os.environ[name] for name in {names}], [open(name).read() for name in {files}]", "1")
    project.compute()
    stored = (project.output() / "reads.json").read_text()
    assert "made-up" not in stored
    assert hashlib.sha256(b"made-up-4711").hexdigest() not in stored
    give("other-one-0815", "9000")
    assert project.change() is None
    project.compute("two")
    assert (project.output("two") / "reads.json").read_text() == stored
    give("other-one-0815", "9000", model="small")
    assert ".env, which your code reads, has changed" in project.change()


def test_a_file_counts_however_it_is_opened(project):
    names = ["beside.txt", "relative.txt", "by_a_library.txt", "in_a_thread.txt", "cases/1.txt", "answer_key.json"]
    for name in names:
        project.write(name, "1")
    pq.write_table(pa.table({"a": [1]}), "native.parquet")
    with closing(sqlite3.connect("gold.db")) as database:
        database.execute("create table gold (a)")
    project.reward(
        "import numpy, pyarrow.parquet, concurrent.futures",
        "(HERE / 'beside.txt').read_text(), open('relative.txt'), numpy.loadtxt(HERE / 'by_a_library.txt')",
        "concurrent.futures.ThreadPoolExecutor().submit((HERE / 'in_a_thread.txt').read_text).result()",
        "[file.read_text() for file in HERE.glob('cases/*.txt')], open('answer_key.json')",
        "pyarrow.parquet.read_table(HERE / 'native.parquet'), sqlite3.connect('gold.db')",
        "numpy.loadtxt(HERE / '.tool/state')",
        "try: open('optional.txt')",
        "except OSError: pass",
        "1",
    )
    project.write(".tool/state", "1")
    project.compute()
    project.write("cases/notes.md", "")
    project.write(".tool/state", "2")
    assert project.change() is None
    for name in (*names, "native.parquet", "gold.db"):
        before = Path(name).read_bytes()
        project.write(name, "2")
        assert project.change() == f"{project.folder / name}, which your code reads, has changed"
        Path(name).write_bytes(before)
    for name, news in (("optional.txt", "optional.txt, .* is there now"), ("cases/2.txt", r"cases/\*.txt, .* changed")):
        file = project.write(name, "1")
        assert re.search(news, project.change())
        file.unlink()


def test_a_file_that_is_looked_for_counts_when_it_comes_or_goes_between_stages(project):
    project.write("strict", "")
    project.reward(
        "os.path.exists('extra/more.txt'), (HERE / '.lenient').is_file(), os.path.isdir('cases')",
        "Path('reply').exists() or os.system('touch re' + 'ply')",
        "Path('strict').exists()",
    )
    project.compute()
    for name in ("extra/other.txt", "strict"):
        project.write(name, "what it holds was never read")
    Path("reply").unlink()
    assert project.change() is None
    for name in ("extra/more.txt", ".lenient", "cases"):
        file = project.write(name, "")
        assert project.change() == f"{file}, which your code looks for, is there now"
        file.unlink()
    Path("strict").unlink()
    assert project.change() == f"{project.folder / 'strict'}, which your code looks for, is gone"


def test_a_file_counts_when_its_size_time_or_access_is_asked_for(project):
    by_content = ["os.stat", "os.lstat", "Path.stat", "Path.lstat", "os.path.getsize", "os.path.getmtime"]
    by_presence = ["os.path.lexists", "os.path.islink", "Path.is_symlink", "os.access"]
    for name in (*by_content, "by a library", "grows"):
        project.write(name, "1")
    project.reward(
        *(f"{name}(Path('{name}'))" for name in (*by_content, *by_presence[:-1])),
        "os.access(path='os.access', mode=os.R_OK), os.stat(HERE), os.stat(2)",
        "import filecmp; filecmp.cmp('by a library', 'by a library')",
        "os.stat('grows'), os.system('echo 1 | tee -a gro\"\"ws')",
        "1",
    )
    project.compute()
    for name in ("by a library", "grows", "unrelated"):
        project.write(name, "2")
    os.utime("os.stat", (1, 1))
    assert project.change() is None
    for name in by_content:
        assert project.change() is None
        file = project.write(name, "22")
        assert project.change() == f"{file}, which your code reads, has changed"
        file.unlink()
        assert project.change() == f"{file}, which your code looks for, is gone"
        project.write(name, "1")
    for name in by_presence:
        file = project.write(name, "")
        assert project.change() == f"{file}, which your code looks for, is there now"
        file.unlink()


def test_wrapped_functions_can_be_used_like_the_originals(project):
    project.reward(
        "import pickle, shutil",
        "functions = os.stat, os.access, os.system, os.path.exists, os.path.getsize, Path.stat",
        "assert pickle.loads(pickle.dumps(functions)) == functions",
        "assert {os.stat, os.access} <= os.supports_dir_fd & os.supports_follow_symlinks and os.stat in os.supports_fd",
        "assert type('Accessor', (), {'stat': os.stat})().stat('reward.py') == Path('reward.py').stat()",
        "assert subprocess.check_output(map(str, ['echo', 1]), env={}) == b'1\\n'",
        "os.system('exit 3') >> 8",
    )
    assert project.grade() == 3


def write_old(project, files):
    """Write files that cannot be taken for the output of a program that starts at once."""
    for name, text in files.items():
        os.utime(project.write(name, text), (1, 1))


def test_a_python_child_notes_the_paths_and_variables_that_it_computes(project):
    ways = ["direct", "module", "bash", "system", "nested"]
    child = "import os, sys\nopen(f'{sys.argv[1]}.' + 'txt'), os.getenv(sys.argv[1].upper())\n"
    starter = "import subprocess, sys\nsubprocess.run([sys.executable, 'chi' + 'ld.py', 'nested'], check=True)"
    write_old(project, {"child.py": child, "starter.py": starter, **{f"{way}.txt": "1" for way in ways}})
    project.reward(
        "subprocess.run([os.path.realpath(sys.executable), 'child.py', 'direct'], env={}, check=True)",
        "subprocess.run([sys.executable, '-m', 'child', 'module'], check=True)",
        "subprocess.run(f'cd . && {sys.executable} child.py bash', shell=True, check=True)",
        "subprocess.run([sys.executable, 'starter.py'], check=True)",
        "os.system(f'{sys.executable} child.py system')",
    )
    assert (project.compute(), project.change()) == (0, None)
    for way in ways:
        with mock.patch.dict(os.environ, {way.upper(): "1"}):
            assert project.change() == f"the variable {way.upper()}, which your code reads, has changed"
        assert f"{project.write(f'{way}.txt', '2')}, which your code reads, has changed" == project.change()
        project.write(f"{way}.txt", "1")


def test_a_childs_reads_belong_to_the_reward_that_started_it(project):
    write_old(project, {"child.py": "open(__file__.replace('child.py', 'go') + 'ld')", "gold": "1"})
    project.reward("subprocess.call([sys.executable, HERE / 'child.py'])")
    project.compute()
    reads = json.loads((project.output() / "reads.json").read_text())["reads"]
    assert [read["setting"] for read in reads if read["name"].endswith("gold")] == ["reward[0]"]


@pytest.mark.parametrize("harness", [False, True])
def test_a_models_code_in_a_child_notes_nothing_and_sees_no_change(project, harness):
    answer = "import os, sys; open('peeked'), os.getenv('peeked'.upper()), os.stat('peeked'); print(sys.path[1:])"
    answer += "; print(sorted(os.environ), os.getenv('PYTHONPATH'))"
    answer += "" if harness else "; assert 'filterloop' not in sys.modules"
    runs = "import runpy, sys\nexec(sys.argv[2]) if sys.argv[1] == '-c' else runpy.run_path(sys.argv[1])"
    imports = "import os, sys\nsys.path[0] = os.path.dirname(sys.argv[1])\nimport answer"
    write_old(project, {"answer.txt": answer, "peeked": "1", "runs.py": runs, "imports.py": imports})
    os.environ.pop("PYTHONPATH", None)
    project.reward(
        f"code, python = open('answer.txt').read(), [sys.executable, *{['runs.py'] if harness else []}]",
        "folder = tempfile.TemporaryDirectory(); (file := Path(folder.name, 'answer.py')).write_text(code)",
        "Path('written.py').write_text(code), os.utime(file, (1, 1)), os.utime('written.py', (1, 1))",
        "commands = [[*python, '-c', code], [*python, file], [*python, 'written.py']]",
        f"commands += [[sys.executable, 'imports.py', file]] if {harness} else []",
        "outputs = {subprocess.check_output(command, stderr=subprocess.STDOUT) for command in commands}",
        "assert len(outputs) == 1 and b'READS_PARENT' not in min(outputs) and b'startup' not in min(outputs), outputs",
        "1",
    )
    project.compute()
    assert not re.search("peeked|answer.py|written.py", (project.output() / "reads.json").read_text(), re.IGNORECASE)


def test_what_a_programs_script_names_counts_unless_the_program_writes_it(project):
    project.write("check.sh", 'cat "$(dirname "$0")/by_shell.txt" && "$1" tools/check.py && echo ran >> check.log')
    project.write("tools/check.py", "import os, helper\nfrom parts import rule\nopen('gold.json')")
    names = ["by_shell.txt", "gold.json", "tools/helper.py", "tools/parts/rule.py", "by_module.py"]
    for name in (*names, "check.log"):
        os.utime(project.write(name, "1"), (1, 1))
    for name in ("check.sh", "tools/check.py"):
        os.utime(name, (1, 1))
    project.reward(
        "subprocess.run(['sh', 'check.sh', sys.executable], check=True)",
        "subprocess.run([sys.executable, '-m', 'by_module']).returncode",
    )
    project.compute()
    project.write("check.log", "more")
    assert project.change() is None
    for name in (*names, "tools/check.py"):
        before = Path(name).read_text()
        assert project.change() is None
        assert str(project.write(name, "2")) in project.change()
        project.write(name, before)


def test_a_large_file_counts_by_its_content(project):
    large = project.write("large.txt", "1" * LARGE_FILE_BYTES)
    project.reward("open('large.txt').read(1)")
    project.compute()
    os.utime(large, (1, 1))
    assert project.change() is None
    project.write("large.txt", "2" * LARGE_FILE_BYTES)
    assert "large.txt" in project.change()


def test_a_helper_counts_however_it_is_imported(project, tmp_path, monkeypatch):
    helpers = [project.write(name, "N = 1") for name in ("lib/by_sys_path.py", "by_name.py", "../one/on_path.py")]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "one"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path / "one")
    project.reward(
        "by_sys_path.N + on_path.N + importlib.import_module('by_name').N",
        at_import="sys.path.append(str(HERE / 'lib'))\nimport by_sys_path, on_path",
    )
    assert (project.compute(), project.change()) == (3, None)
    for helper in helpers:
        helper.write_text("N = 2")
        assert helper.name in project.change()
        helper.write_text("N = 1")
    other = project.write("../two/on_path.py", "N = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "two"), prepend=os.pathsep)
    assert project.change() is None
    other.write_text("N = 2")
    assert "two/on_path.py" in project.change()


def test_an_edit_with_the_same_size_and_time_runs_no_old_bytecode(project):
    files = [project.write("helper.py", "N = 1"), project.folder / "reward.py"]
    project.reward("helper.N * 1", at_import="import helper")
    subprocess.run([sys.executable, "-m", "compileall", "-q", project.folder], check=True)
    for file in files:
        status = file.stat()
        file.write_text(file.read_text().replace("1", "3"))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert project.grade() == 9


def test_what_the_reward_writes_outdates_nothing(project):
    project.reward(
        "if not __import__('posix').access('write', os.F_OK): return [1]",
        "Path('new.json').write_text(str(os.getpid())), os.replace('new.json', 'cache.json')",
        "print(1, file=open(os.environ['REWARD_LOG'], 'a'), flush=True), open(os.environ['REWARD_LOG']).read()",
        "Path('made').exists() or Path('made').mkdir(), os.path.exists('cache.json')",
        "Path('answers', str(os.getpid())).touch()",
        "database = sqlite3.connect('cache.db'); database.execute(f'create table t{os.getpid()} (a)')",
        "subprocess.run('echo $$ > result.txt', shell=True), open('result.txt').read()",
        "with tempfile.TemporaryDirectory() as folder: Path(folder, 'a').touch(), open(Path(folder, 'a'))",
        "1",
        at_import="CACHE = open('cache.json').read(), os.listdir('answers')",
    )
    os.environ["REWARD_LOG"] = "first.log"
    project.write("cache.json", "{}")
    Path("answers").mkdir()
    run = project.run()
    project.compute("only reads", run)
    Path("write").touch()
    project.compute("one", run)
    project.compute("two", run)
    os.environ["REWARD_LOG"] = "second.log"
    Path("made").rmdir()
    assert [project.change(stage) for stage in ("only reads", "one", "two")] == [None] * 3


@pytest.mark.parametrize("is_killed", [False, True])
def test_unfinished_progress_is_outdated_too(project, is_killed):
    project.reward("open('gold.txt').read() + os.environ['TOLERANCE']")
    project.write("gold.txt", "1")
    os.environ["TOLERANCE"] = "20"
    with suppress(KeyboardInterrupt), nullcontext() if is_killed else storing_reads(project.run(), project.output()):
        project.grade()
        raise KeyboardInterrupt
    assert project.change() is None
    with mock.patch.dict(os.environ, TOLERANCE="5"):
        assert "TOLERANCE" in project.change()
    project.write("gold.txt", "2")
    assert "gold.txt" in project.change()


def test_after_a_kill_a_variable_that_only_the_job_had_costs_no_progress(project):
    project.reward("os.environ['SET_BY_A_SCRIPT'] + os.environ['TOLERANCE']")
    os.environ["TOLERANCE"] = "20"
    (never_left := storing_reads(project.run(), project.output())).__enter__()
    with mock.patch.dict(os.environ, SET_BY_A_SCRIPT="1"):
        project.grade()
    assert project.change() is None
    del os.environ["TOLERANCE"]
    assert "TOLERANCE" in project.change()
    del never_left


def test_a_log_that_a_program_appends_to_may_be_there_already(project):
    project.reward("os.system('echo $$ >> one.log && echo $$ >>two.log')")
    for name in ("one.log", "two.log"):
        os.utime(project.write(name, "from an earlier run"), (1, 1))
    project.compute()
    project.compute("two")
    assert project.change() is None


def test_a_file_from_the_future_is_not_taken_for_a_programs_output(project):
    project.reward("os.system('true')", "open('gold.txt').read()")
    os.utime(project.write("gold.txt", "1"), (2**32, 2**32))
    project.compute()
    project.write("gold.txt", "2")
    assert "gold.txt" in project.change()


def test_a_result_without_a_record_does_not_stand_in_for_a_newer_one_that_is_outdated(project):
    project.reward("os.environ.get('TOLERANCE', 20)")
    project.compute()
    os.environ["TOLERANCE"] = "5"
    check = read_check(project.run())
    assert [bool(check(project.output(stage))) for stage in ("unrecorded", "one", "unrecorded")] == [False, True, True]


def test_a_run_never_mixes_two_versions_of_a_file(project):
    project.reward("open('gold.txt').read()")
    project.write("gold.txt", "1")
    run = project.run()

    def edited_meanwhile():
        with storing_reads(run, project.output()):
            project.grade()
            project.write("gold.txt", "2")

    with pytest.raises(InputChanged, match=r"gold\.txt, which your code reads, was edited during the run"):
        edited_meanwhile()
    assert "gold.txt" in project.change()
    project.compute("two", run)
    project.write("gold.txt", "3")
    with pytest.raises(InputChanged):
        project.compute("three", run)
    assert project.change("three") is None, "all of its progress was made with the new version"


def test_what_only_a_workers_host_has_outdates_nothing(project):
    project.reward("open('local.txt').read() + os.environ['SET_BY_THE_SCHEDULER']")
    with storing_reads(project.run(), project.output()):
        local = project.write("local.txt", "1")
        with mock.patch.dict(os.environ, SET_BY_THE_SCHEDULER="1"):
            project.grade()
        local.unlink()
    assert project.change() is None


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_project_that_has_moved_is_held_to_the_files_in_its_new_place(project, tmp_path, relocate):
    project.reward("(HERE / 'gold.txt').read_text() + open('relative.txt').read()")
    for name in ("gold.txt", "relative.txt"):
        project.write(name, "1")
    project.compute()
    moved = Project(Path(relocate(project.folder, tmp_path / "elsewhere")))
    os.chdir(moved.folder)
    for name in ("gold.txt", "relative.txt"):
        assert moved.change() is None
        moved.write(name, "2")
        assert moved.change() == f"{moved.folder / name}, which your code reads, has changed"
        moved.write(name, "1")


def test_an_outside_trainers_reads_and_its_version_count(project, tmp_path):
    packages = tmp_path / "site-packages"
    project.write(packages / "their_trainer/__init__.py", "")
    project.write(packages / "their_trainer/__main__.py", "")
    project.write(packages / "their_trainer-1.0.dist-info/METADATA", "")
    project.write(packages / "sitecustomize.py", "import os; os.environ['THEIR_OWN_RAN'] = '1'")
    project.write("train.py", "import os; os.environ['THEIR_OWN_RAN'], os.getenv('WARM_UP'), open('weights.csv')")
    project.write("weights.csv", "1")
    project.reward("1")
    with storing_reads(project.run(), project.output()), project.working():
        os.environ["PYTHONPATH"] = str(packages)
        variables = os.environ | prepare_recording([], project.folder)
        # An interpreter that lacks filterloop.
        for words in (["train.py"], ["-m", "their_trainer", "--epochs", "2"]):
            subprocess.run([Path(sys.executable).resolve(), *words], env=variables, check=True)
    assert project.change() is None
    with mock.patch.dict(os.environ, WARM_UP="5"):
        assert "WARM_UP" in project.change()
    project.write("weights.csv", "2")
    assert "weights.csv" in project.change()
    project.write("weights.csv", "1")
    (packages / "their_trainer-1.0.dist-info").rename(packages / "their_trainer-1.1.dist-info")
    assert "their_trainer-" in project.change()
