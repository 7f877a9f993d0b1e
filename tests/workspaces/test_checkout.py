"""A synced repository arrives as a checkout."""

import os
import subprocess
import tempfile
import uuid

import pytest

from farhand import FarhandError

STATE = (
    "git status --porcelain --branch; git log --format=%H; git describe --always; git tag;"
    "git config user.name; git config user.email; git fsck --no-dangling 2>&1"
)


def sh(folder, text):
    done = subprocess.run(["sh", "-ec", text], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout).strip()


def commit(folder, *names):
    sh(
        folder,
        "".join(f"echo x >> {each}; git add {each}; git commit -qm {each};" for each in names),
    )
    return sh(folder, "git rev-parse HEAD")


def init(folder, options=""):
    folder.mkdir()
    sh(folder, f"git init -qb main {options}; git config user.name Ada; git config user.email a@b")
    return folder


def count(folder):
    return int(sh(folder, "git fsck --no-dangling; git rev-list --count HEAD"))


@pytest.fixture
def here(tmp_path):
    commit(folder := init(tmp_path / "here"), "a", "b", "c")
    return folder


def test_checkout_is_the_callers_without_hooks_and_remotes(here, sync):
    sh(here, "git tag light HEAD~2; git tag -am one v1 HEAD~; echo y > a; git stash -q")
    sh(here, "git remote add origin https://u:s3cret@example.invalid/r; mkdir -p .git/hooks")
    sh(here, "echo s3cret > .git/hooks/post-commit; git config http.extraHeader s3cret")
    sh(here, r"""echo z > a; rm b; echo new > "$(printf 'n w\377')" """)
    fingerprint = "find .git -type f | sort | xargs cksum"
    before = sh(here, fingerprint)
    there = sync()
    assert sh(here, fingerprint) == before
    assert sh(there, STATE) == sh(here, STATE)
    assert sh(there, "grep -rl s3cret .git || true; git stash list") == ""
    assert sh(there, "git commit -qam more; git log -1 --format=%an") == "Ada"


@pytest.mark.slow
def test_again_sends_only_new_commits_and_follows_branches_and_tags(here, sync):
    sh(here, "git tag gone")
    there = sync()
    sh(here, "git tag -d gone; git tag -am old old HEAD~; git checkout -qb topic")
    commit(here, "d")
    assert sh(sync(), STATE) == sh(here, STATE)
    packed = sh(there, "git count-objects -v | grep in-pack").split()[1]
    assert int(packed) == len(sh(here, "git rev-list --objects --all").splitlines())
    sh(here, "git commit -q --amend -m other; git branch -m topic/two")
    assert sh(sync(), STATE) == sh(here, STATE)


@pytest.mark.slow
def test_depth_cuts_the_history_is_remembered_and_can_grow(here, sync, caplog):
    sh(here, "git tag -am one v1 HEAD~2")
    there = sync(git_depth=2)
    assert (count(there), sh(there, "git tag")) == (2, "")
    assert "--git-depth 3" in caplog.text
    commit(here, "d")
    assert count(sync()) == 3
    commit(here, "e", "f", "g")
    assert count(sync()) == 2
    assert sh(sync(git_depth="all"), STATE) == sh(here, STATE)
    assert not (there / ".git/shallow").exists()


def test_depth_is_50_by_default(here, sync):
    sh(here, "for n in $(seq 50); do git commit -q --allow-empty -m $n; done")
    assert count(sync()) == 50


def test_depth_0_syncs_the_files_alone(sync):
    assert sorted(os.listdir(sync(git_depth=0))) == ["a", "b", "c"]


def test_own_commits_stay_until_the_caller_moves_and_then_get_a_branch(here, sync, caplog):
    own = commit(there := sync(), "own")
    sh(here, "echo y > a; git tag v1")
    assert sh(sync(), "git rev-parse HEAD") == own
    head = commit(here, "d")
    assert sh(sync(), "git rev-parse HEAD") == head
    assert sh(there, f"git rev-parse farhand/kept-{own[:12]}") == own
    assert f"farhand/kept-{own[:12]}" in caplog.text
    assert sh(there, "git status --porcelain") == "M a\n?? own"


def test_own_commits_that_the_caller_has_taken_need_no_branch(here, sync):
    commit(there := sync(), "own")
    sh(here, f"git pull -q --ff-only {there}")
    commit(here, "d")
    assert sh(sync(), f"{STATE}; git branch") == sh(here, f"{STATE}; git branch")


def test_failed_sync_leaves_the_repository_as_it_was(here, sync):
    commit(there := sync(git_depth=1), "own")
    sh(here, "git tag -am one v1; git config user.name Bo")
    sh(here, "git rm -q b; mkdir dir")
    commit(here, "a", "dir/d")
    (there / ".git/refs/heads/main.lock").touch()
    before = sh(there, f"{STATE}; git branch; git count-objects -v")
    with pytest.raises(FarhandError, match=r"main\.lock"):
        sync(git_depth="all")
    assert sh(there, f"{STATE}; git branch; git count-objects -v") == before


def test_unfinished_merge_refuses_new_commits(here, sync):
    sh(there := sync(), "git checkout -qb side HEAD~")
    commit(there, "own")
    sh(there, "git merge -q --no-commit main")
    commit(here, "d")
    with pytest.raises(FarhandError, match="a merge is under way"):
        sync()


@pytest.mark.parametrize(
    "making",
    [
        "git clone -q here other; cd other; git checkout -q --detach HEAD~; git remote rm origin",
        "git -C here worktree add -q ../other",
        "git clone -q --depth 2 file://$PWD/here other; git -C other branch --unset-upstream",
        "git clone -q -c core.autocrlf=true here other; git -C other remote rm origin",
        "cp -a here other; git -C other sparse-checkout set --no-cone a",
    ],
    ids=["detached", "linked worktree", "shallow", "autocrlf", "sparse"],
)
def test_repositories_as_people_have_them(tmp_path, sync, making):
    sh(tmp_path, making)
    sh(other := tmp_path / "other", "git config user.name Ada; git config user.email a@b")
    assert sh(there := sync(other), STATE) == sh(other, STATE)
    assert (there / "a").read_bytes() == (other / "a").read_bytes()


@pytest.mark.parametrize("options", ["", "--object-format=sha256"])
def test_no_commit_yet(tmp_path, sync, options):
    sh(fresh := init(tmp_path / "fresh", options), "echo x > a")
    assert sh(sync(fresh), "git status -sb") == "## No commits yet on main\n?? a"
    commit(fresh, "a")
    assert sh(sync(fresh), STATE) == sh(fresh, STATE)


def test_excluded_file_does_not_count_as_deleted(sync):
    there = sync(exclude="a")
    assert (sh(there, "git status --porcelain"), (there / "a").exists()) == ("", False)
    assert sh(sync(include="a"), "echo y >> a; git status --porcelain") == "M a"


def test_submodules_arrive_as_files_with_a_notice(here, sync, tmp_path, caplog):
    commit(init(tmp_path / "library"), "inner")
    sh(here, "git -c protocol.file.allow=always submodule -q add ../library lib")
    sh(here, "git commit -qm more")
    assert sh(sync(), "cat lib/inner; git status --porcelain") == "x"
    assert "without their history: 'lib'" in caplog.text


def test_subfolder_arrives_without_git_and_is_not_mixed_up_with_the_top(here, sync, caplog):
    (here / "sub").mkdir()
    commit(here, "sub/inner")
    assert os.listdir(sync(here / "sub")) == ["inner"]
    assert "'sub/' is a subfolder" in caplog.text
    with pytest.raises(FarhandError, match="holds the repository's folder 'sub/'"):
        sync()


def test_plain_job_gets_a_checkout_only_if_it_asks(fleet, here):
    sh(here, "git tag far HEAD~2; git tag -am one v1 HEAD~; echo y > a")
    assert fleet.run("ls -A", sync=here).stdout.split() == [b"a", b"b", b"c"]
    options = {"sync": here, "git_depth": "all", "idempotency_key": uuid.uuid4().hex}
    done = fleet.run(STATE, text=True, **options)
    assert done.stdout.strip() == sh(here, STATE)
    assert fleet.submit(STATE, **options).id == done.status.id
    sh(here, "git checkout -q --detach")
    done = fleet.run("git fsck; git tag; git status -s", sync=here, git_depth=2, exclude="b")
    assert (done.returncode, done.stdout) == (0, b"v1\n M a\n")


@pytest.mark.parametrize(("cwd", "pattern"), [(".", "."), (".", ".*"), ("sub", ".."), (".", "{}")])
def test_plain_job_cannot_collect_its_git_folder(fleet, here, cwd, pattern):
    with pytest.raises(FarhandError, match="could bring back"):
        fleet.submit("true", sync=here, git_depth=1, cwd=cwd, collect=["a", pattern])


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() != 0, reason="--run-as needs root")
def test_checkout_belongs_to_the_jobs_user(cluster, here):
    with tempfile.TemporaryDirectory() as data:
        os.chmod(data, 0o711)
        cluster.worker("--run-as", "nobody", "--workdir", "/", "--data", data)
        space = cluster.fleet.workspace("w", sync=here)
        commit(here, "d")
        space.sync()
        done = space.run(f"find . ! -user nobody; {STATE}", text=True)
        assert done.stdout.strip() == sh(here, STATE)
