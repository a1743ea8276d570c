"""A partitioned folder is the old one or the new one, at whichever step its writer is stopped."""

import itertools
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from distir.tools.exits import unwinding
from runtime.programs import MEGATRON, mlp, planned

from distir.runtime.folder import transaction
from distir.runtime.folder.files import read_folder, write_folder

STEPS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.chmod"}
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(scope="module")
def plans():
    made = [planned(mlp(), ranks, MEGATRON) for ranks in ([0, 1], [1, 2, 3])]
    assert all(plan.text(rank) for plan in made for rank in plan.ranks)
    return made


def stopped(number, step, work):
    """Whether a child that does the work got as far as a step on the file system, and there the signal."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 1, -signal.SIGKILL)
        return status != 0
    count, status = itertools.count(), 2
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(
            lambda event, _: event in STEPS and next(count) == step and signal.raise_signal(number)
        )
        with unwinding():
            work()
        status = 0
    except (KeyboardInterrupt, SystemExit):
        status = 1
    finally:
        os._exit(status)


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def can_swap(folder):
    (first := folder / "first").mkdir()
    (second := folder / "second").mkdir()
    return transaction._exchange(first, second)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("before", ["nothing", "a compilation", "a compilation and a subfolder"])
def test_a_stopped_writer_leaves_the_old_folder_or_the_new(plans, tmp_path, number, before):
    (old, new), template, folder = plans, tmp_path / "template", tmp_path / "work/ranks"
    template.mkdir()
    if before != "nothing":
        write_folder(old, template / "ranks")
        (template / "ranks/notes.txt").write_text("mine")
    if "subfolder" in before:
        (template / "ranks/logs").mkdir()
    write_folder(new, shutil.copytree(template, tmp_path / "done") / "ranks")
    states = [visible(template / "ranks"), visible(tmp_path / "done/ranks")]
    is_one_step = number != signal.SIGKILL or ("subfolder" not in before and can_swap(tmp_path))
    for step in itertools.count():
        shutil.copytree(template, folder.parent)
        if not stopped(number, step, lambda: write_folder(new, folder)):
            break
        assert not is_one_step or visible(folder) in states
        if before != "nothing" or folder.exists():
            program = read_folder(folder)
            assert program.manifest in (old.manifest, new.manifest)
            assert all(map(program.graph, program.manifest.ranks))
        write_folder(new, folder)
        assert visible(folder) == states[1] and not list(folder.parent.rglob(".*"))
        assert (folder / "logs").is_dir() == ("subfolder" in before)
        shutil.rmtree(folder.parent)
    assert step > 5


def test_a_folder_and_its_files_keep_their_identity_and_modes(plans, tmp_path):
    write_folder(plans[0], folder := tmp_path / "ranks")
    private = {folder: 0o750, folder / "rank1.pir": 0o600, folder / "manifest.json": 0o640}
    for path, mode in private.items():
        path.chmod(mode)
    inode = folder.stat().st_ino
    write_folder(plans[1], folder)
    assert {path: path.stat().st_mode & 0o777 for path in private} == private
    assert folder.stat().st_ino == inode


def test_a_file_that_another_program_writes_meanwhile_stays(plans, tmp_path, monkeypatch):
    def exchange(*paths, swap=transaction._exchange):
        is_swapped = swap(*paths)
        (folder / f"log{next(count)}").write_text("mine")
        return is_swapped

    write_folder(plans[0], folder := tmp_path / "ranks")
    count = itertools.count()
    monkeypatch.setattr(transaction, "_exchange", exchange)
    write_folder(plans[1], folder)
    assert len(list(folder.glob("log*"))) == next(count) > 0


def test_ranks_written_at_the_same_time_replace_an_older_compilation(plans, tmp_path):
    old, new = plans
    write_folder(new, tmp_path / "whole")
    for _ in range(10):
        write_folder(old, tmp_path / "ranks")
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda rank: write_folder(new, tmp_path / "ranks", [rank]), new.ranks * 2))
        assert visible(tmp_path / "ranks") == visible(tmp_path / "whole") and not list(tmp_path.rglob(".*"))
