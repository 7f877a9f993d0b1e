"""Git in a synced tree treats files and branches as the caller's git does."""

import os
import shutil
import uuid

import pytest

from farhand.submission.repository import read_repository
from farhand.submission.tree import list_members
from tests.workspaces.changes_support import write
from tests.workspaces.test_checkout import commit, init, sh

ALL_CONTENT = "git cat-file --batch-all-objects --batch 2>/dev/null | tr -d '\\0'"
COMPARISONS = (
    "git diff main...HEAD; git log --format=%s main..HEAD; git log --format=%s HEAD..origin/main;"
    "git diff origin/HEAD...HEAD; git status -sb; git rev-parse '@{u}'; git fsck --no-dangling"
)


@pytest.fixture
def here(tmp_path):
    commit(folder := init(tmp_path / "here"), "a", "b")
    return folder


def clone(source, options=""):
    sh(source, "git config uploadpack.allowFilter true")
    sh(source.parent, f"git clone -q {options} file://{source} clone")
    sh(copy := source.parent / "clone", "git config user.name Ada; git config user.email a@b")
    return copy


def names(folder, **options):
    return [member.name for member in list_members(str(folder), **options)]


class TestIgnoring:
    def test_rules_outside_the_tree_hold_there_too(self, fleet, here, sync, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_CONFIG_HOME", str(write(tmp_path, {"git/ignore": "*.key\n*.log"})))
        write(here, {".git/info/exclude": ".env\n!keep.log"})
        adding = "touch .env a.key a.log keep.log mine late; git add -A; git status -s"
        done = fleet.run(adding, sync=here, git_depth=1, text=True)
        assert done.stdout.split()[1::2] == ["keep.log", "late", "mine"]
        sh(sync(), "echo mine >> .git/info/exclude")
        sh(here, "printf '\\nlate' >> .git/info/exclude")
        assert sh(sync(), adding) == "A  keep.log"

    def test_the_workers_own_settings_do_not_count(self, here, sync, tmp_path):
        write(tmp_path, {"home/.config/git/ignore": "new\n"})
        write(here, {".git/info/attributes": "a text eol=crlf\n", "a": "x\r\n"})
        status = f"touch new; XDG_CONFIG_HOME={tmp_path}/home/.config git status -s"
        assert sh(sync(), status) == "?? new"

    def test_gitignore_counts_outside_a_repository(self, tmp_path):
        files = dict.fromkeys([".env", "top/.env", "top/a", "top/out/b", "top/sub/c.o"], "")
        write(plain := tmp_path / "plain", files | {"top/.gitignore": ".env\nout/\n*.o"})
        write(init(plain / "top/inner"), {"d.o": "", "e": "", ".gitignore": "e"})
        inner = ["inner", "inner/.gitignore", "inner/d.o"]
        assert names(plain / "top") == [".gitignore", "a", *inner, "sub"]
        assert names(plain) == [".env", "top", *(f"top/{each}" for each in names(plain / "top"))]
        assert ".env" in names(plain / "top", include=[".env"])

    def test_included_file_stays_current_but_only_from_the_same_folder(self, here, sync):
        write(here, {".git/info/exclude": ".env", ".env": "1"})
        there = sync(include=".env")
        write(here, {".env": "2"})
        assert sh(sync(), "cat .env") == "2"
        sync(write(shutil.copytree(here, here.with_name("copy")), {".env": "3"}))
        assert sh(there, "cat .env") == "2"

    def test_rules_above_a_subfolder_mean_the_same_below(self, here, tmp_path):
        rules = "*.o\n/top\n/x/y/a\nx/*/b/\n**/y/c\nx/**/d\n!x/y/keep.o\nz/e\n[[:alpha:]]/y/i\n"
        files = [
            "f.o",
            "keep.o",
            "top",
            "a",
            "b/f",
            "c",
            "deep/d",
            "deep/a",
            "e",
            "g",
            "h",
            "i",
            "deep/h",
        ]
        write(here, {".gitignore": rules, "x/.gitignore": "y/g", ".git/info/exclude": "x/y/h"})
        sub = write(here / "x/y", dict.fromkeys(files, ""))
        write(alone := init(tmp_path / "alone"), dict.fromkeys(files, ""))
        (alone / ".git/info/exclude").write_bytes(read_repository(str(sub)).ignored)
        listing = "git ls-files -o --exclude-standard"
        assert sh(alone, listing) == sh(sub, listing) == "deep/a\ndeep/h\ne\nkeep.o\ntop"

    def test_ignored_folder_that_is_asked_for_keeps_its_own_rules(self, here):
        write(here, {".gitignore": "out", "out/.gitignore": ".env", "out/.env": "", "out/x": ""})
        assert names(here / "out") == [".gitignore", "x"]

    def test_folders_without_files_arrive_unless_they_are_ignored(self, fleet, here, sync):
        write(here, {".gitignore": "cache/\n*.log\nout/*\n", "logs/a.log": ""})
        sh(here, "mkdir -p empty/deep/er empty/cache out/x ./:odd cache/x")
        folders = [".", "./:odd", "./empty", "./empty/deep", "./empty/deep/er", "./logs", "./out"]
        listing = "find . -name .git -prune -o -type d -print | LC_ALL=C sort"
        assert sh(sync(), listing).split() == folders
        assert fleet.run(listing, sync=here, text=True).stdout.split() == folders

    @pytest.mark.parametrize("flag", ["--skip-worktree", "--assume-unchanged"])
    def test_edit_that_git_overlooks_is_not_committed_there(self, here, sync, flag):
        there = sync()
        sh(here, f"git update-index {flag} a; echo private > a")
        assert sh(sync(), "cat a; git add -A; git status -s") == "private"
        sh(here, f"git update-index --no{flag[1:]} a")
        sync()
        assert sh(there, "git status -s") == "M a"


class TestExcluding:
    @pytest.fixture(autouse=True)
    def secrets(self, here):
        sh(here, "mkdir keys; echo s3cret-0 > keys/old.pem; git add .; git commit -qm 0")
        sh(here, "git rm -rq keys; echo s3cret-1 > prod.key; git add .; git commit -qm 1")
        sh(here, "echo s3cret-2 > prod.key; cp a same.pem; git add .; git commit -qm 2")

    @pytest.mark.slow
    def test_it_is_remembered_and_covers_the_history(self, here, sync):
        there = sync(exclude=["prod.key", "**/*.pem"])
        sh(here, "echo s3cret-3 > prod.key; git commit -qam 3; echo s3cret-4 > new.pem")
        sync(exclude="other")
        assert "s3cret" not in sh(there, f"{ALL_CONTENT}; cat *")
        assert sh(there, "git rev-parse HEAD; git status -s") == sh(here, "git rev-parse HEAD")
        work = "echo y > a; git stash -q; git reset -q --hard; git stash pop -q; git add -A;"
        work += "git commit -qm own; git gc -q; git fsck --no-dangling; git show --format= --raw"
        assert sh(there, work).split()[4:] == ["M", "a"]
        sync(include="prod.key")
        assert sh(there, "cat prod.key; git show HEAD~3:prod.key") == "s3cret-3\ns3cret-1"
        assert sh(there, "echo y > prod.key; git status -s") == "M prod.key"
        assert "s3cret-0" not in sh(there, ALL_CONTENT)

    def test_commits_come_back_with_the_excluded_file_intact(self, fleet, here):
        space = fleet.workspace(uuid.uuid4().hex, sync=here, exclude="prod.key")
        space.run("echo y > a; git commit -qam own", check=True)
        space.apply(here, branch="back")
        assert sh(here, "git diff --name-only main back; git show back:prod.key") == "a\ns3cret-2"
        space.remove(force=True)

    def test_pattern_that_matches_nothing_is_reported_when_it_is_given(self, sync, caplog):
        sync(exclude=["prod.kye", "prod.key"])
        sync()
        assert caplog.messages == ["--exclude: no file matches 'prod.kye'"]

    def test_plain_job_gets_no_excluded_content_either(self, fleet, here):
        done = fleet.run(ALL_CONTENT, sync=here, git_depth="all", exclude=["*.key", "keys"])
        assert (b"s3cret" in done.stdout, done.stdout.count(b"\ncommitter")) == (False, 5)


class TestBranches:
    @pytest.fixture
    def feature(self, here):
        """It has merged main once, and both have gone on since."""
        copy = clone(here)
        commit(copy, "m1")
        sh(copy, "git checkout -qb feature HEAD~")
        commit(copy, "f1", "f2")
        sh(copy, "git merge -q --no-edit main; git push -qu origin feature main:refs/heads/next")
        commit(copy, "f3", "f4")
        sh(here, "git merge -q next")
        commit(here, "m2", "m3")
        sh(copy, "git fetch -q; git branch private")
        return copy

    @pytest.mark.slow
    def test_default_branch_and_upstream_reach_the_merge_base(self, fleet, here, feature, sync):
        there = sync(feature, git_depth=1)
        assert sh(there, COMPARISONS) == sh(feature, COMPARISONS)
        assert sh(there, "git remote; git branch --list private") == ""
        done = fleet.run(COMPARISONS, sync=feature, git_depth=1, text=True)
        assert done.stdout.strip() == sh(feature, COMPARISONS)
        commit(here, "m4")
        sh(feature, "git fetch -q; git branch -f main origin/main")
        assert sh(sync(feature), COMPARISONS) == sh(feature, COMPARISONS)

    def test_default_branch_that_the_workspace_has_moved_stays(self, feature, sync, caplog):
        sh(there := sync(feature), "git checkout -q main")
        own = commit(there, "own")
        sh(feature, "git branch -f main origin/main")
        assert sh(sync(feature), "git rev-parse main; git status -s") == own
        assert "it keeps its own branch main" in caplog.text

    def test_branch_that_is_too_large_stays_behind(self, cli, here):
        sh(here, "head -c 200000 /dev/urandom > large; git add .; git commit -qm large")
        sh(here, "git checkout -qb feature HEAD~")
        run = ("run", "-w", uuid.uuid4().hex, "--sync", str(here), "git", "branch")
        done = cli(*run, env={"FARHAND_MAX_SYNC": "100k"})
        assert (done.stdout, b"stay behind" in done.stderr) == (b"* feature\n", True)

    def test_version_that_is_only_staged_there_is_kept(self, here, sync):
        sh(there := sync(), "echo staged > a; git add a; echo later > a")
        commit(here, "c")
        sync()
        kept = "git show $(git branch --list 'farhand/staged-*'):a; cat a"
        assert sh(there, kept) == "staged\nlater"


class TestPartialClones:
    @pytest.mark.parametrize("options", ["blob:none", "tree:0", "blob:none --depth 2"])
    def test_history_is_fetched_and_sent(self, here, sync, options):
        commit(here, "a", "a")
        copy, history = clone(here, f"--filter={options}"), "git log -p; git fsck; git status -sb"
        assert sh(sync(copy), history) == sh(copy, history)

    def test_without_its_remote_the_checkout_is_partial_too(self, here, sync):
        commit(here, "a", "a")
        copy = clone(here, "--filter=blob:none")
        shutil.move(here, away := here.with_name("away"))
        work = "git fsck; git status -s; echo y > a; git commit -qam own; git rev-list --count HEAD"
        assert sh(sync(copy), work) == "5"
        sh(sync(copy), "git reset -q --hard HEAD~")
        shutil.move(away, here)
        sh(copy, "git checkout -q HEAD~2")
        assert sh(sync(copy), "git status -s; git show HEAD:a") == "x"

    def test_sparse_one_fetches_nothing_outside_its_folders(self, here, sync):
        sh(here, "mkdir in out; echo inside > in/f; echo outside > out/f; git add .")
        sh(here, "git commit -qm more")
        sh(copy := clone(here, "--filter=blob:none --sparse"), "git sparse-checkout add in")
        assert (
            sh(sync(copy), "git status -s; git commit -q --allow-empty -m x; cat */f") == "inside"
        )
        assert "outside" not in sh(copy, ALL_CONTENT)
        sh(copy, "git sparse-checkout add out")
        assert sh(sync(copy), "git status -s; git show HEAD:out/f") == "outside"


class TestFilters:
    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("setup", "name"), [("git-crypt init", "git-crypt"), ("git lfs install --local", "lfs")]
    )
    def test_git_there_knows_both_forms_of_a_file(self, fleet, here, sync, setup, name):
        odd = 'o [d] "d".dat'
        write(here, {".gitattributes": f"*.dat filter={name}\n", odd: "one\n", "e.dat": "two\n"})
        sh(here, f"{setup}; git add .; git commit -qm filtered; echo edited > e.dat")
        work = "git status -s; git stash -q; rm o*; git checkout -q .; cat e.dat o*; git status -s"
        there = sync()
        assert sh(there, work) == "M e.dat\ntwo\none"
        done = fleet.run(work, sync=here, git_depth=1, text=True)
        assert done.stdout.strip() == "M e.dat\ntwo\none"
        sh(there, "git stash pop -q")
        sh(here, "git commit -qam edited")
        assert sh(sync(), "touch *.dat; git status -s") == ""
        # The worker's own Git LFS stays out of it.
        own = "git config -f .git/own filter.lfs.process 'git-lfs filter-process'"
        own += (
            "; git config -f .git/own filter.lfs.required true; export GIT_CONFIG_GLOBAL=.git/own"
        )
        adding = f"{own}; echo new > n.dat; git add .; git show :n.dat"
        assert sh(there, adding) == "new"


def test_absolute_link_into_the_tree_leads_into_the_workspace(here, sync):
    (here / "link").symlink_to(here / "a")
    assert os.readlink(sync() / "link") == "a"
